"""What `plimsoll plan` estimates for some published shapes on common cards. Nothing here is measured.

python probes/memory_goals.py
"""

import io
import json
import tempfile
from contextlib import chdir, redirect_stdout

from transformers import AutoConfig

from measuring import print_table
from plimsoll.cli.main import main as plimsoll

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# The type, the five fields above, the vocabulary, and whether the head is tied.
SHAPES = {
    "Llama-3.1-8B": ("llama", (32, 4096, 14336, 32, 8), 128_256, False),
    "Llama-2-7B": ("llama", (32, 4096, 11008, 32, 32), 32_000, False),
    "Qwen2.5-7B": ("qwen2", (28, 3584, 18944, 28, 4), 152_064, False),
    "Qwen2.5-1.5B": ("qwen2", (28, 1536, 8960, 12, 2), 151_936, True),
}
QLORA = "--lora-rank 16 --load-in-4bit"
JOBS = [
    ("Llama-3.1-8B", f"{QLORA} --gpu T4 --seq-len 45000"),
    ("Llama-3.1-8B", f"{QLORA} --gpu H100 --host-memory 128GB --seq-len 350000"),
    ("Llama-2-7B", "--optim adamw_bf16 --gpu H100"),
    ("Qwen2.5-7B", "--optim adamw_bf16 --gpu H100"),
    ("Llama-2-7B", "--gpu H100 --host-memory 128GB"),
    ("Qwen2.5-1.5B", "--gpu T4 --gpus 2"),
]


def planned(model: str, flags: str) -> list[str]:
    with redirect_stdout(io.StringIO()) as printed:
        plimsoll(["plan", "--json", "--model", model, *flags.split()])
    answer = json.loads(printed.getvalue())
    plan = answer["execution"]["recomputation"]
    taken = [
        answer["engine"],
        *(f"{name.replace('_', ' ')} {value:,}" for name, value in plan.items() if value and value is not True),
    ]
    taken += ["optimizer on the host"] * answer["offload"]
    sizes = [f"{answer[key] / 2**30:.1f}" for key in ("estimate_bytes", "host_estimate_bytes")]
    return [
        model,
        f"`{flags}`",
        ", ".join(taken) if answer["fits"] else "None fits",
        *sizes,
        f"{answer['longest_sample']:,}",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name, (kind, sizes, vocabulary, is_tied) in SHAPES.items():
            fields = dict(zip(_FIELDS, sizes, strict=True)) | {"vocab_size": vocabulary, "tie_word_embeddings": is_tied}
            AutoConfig.for_model(kind, dtype="bfloat16", **fields).save_pretrained(name)
        rows = [planned(*job) for job in JOBS]
    print_table(["Shape", "Flags", "Execution", "A card, GiB", "The host, GiB", "Longest sample"], rows)


if __name__ == "__main__":
    main()
