"""The probe's estimate over the real peak of full-length steps, for three model families and two optimizers.

On a CPU both are the whole process's resident memory, and the last column leaves out what the runtime holds before any
model is loaded. On a GPU they are reserved bytes.

    python probes/memory_accuracy.py
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from measuring import print_table, train

VOCABULARY, SEQ_LEN, SAMPLES, STEPS = 16_384, 512, 4, 2
_LLAMA_LIKE = {
    "num_hidden_layers": 4,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "llama": _LLAMA_LIKE,
    "gemma2": _LLAMA_LIKE | {"head_dim": 64, "sliding_window": 128},
    "gpt2": {"n_layer": 4, "n_embd": 384, "n_head": 6},
}


def write_rows(path: Path) -> Path:
    generator = random.Random(0)
    rows = ({"input_ids": generator.choices(range(VOCABULARY), k=SEQ_LEN)} for _ in range(SAMPLES * STEPS))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measure(model: Path, data: Path, optimizer: str, execution: dict[str, object]) -> list[str]:
    out = model.with_name(f"{model.name}-{optimizer}")
    run = {"model": model, "tokenizer": "bytes", "data": data, "seq_len": SEQ_LEN, "batch_size": SAMPLES}
    metrics = train(out, optim=optimizer, micro_tokens=2 * SEQ_LEN, memory_limit="6GiB", **run | execution)
    verdict = json.loads((out / "probe.json").read_text())
    estimate, runtime = verdict["estimate_bytes"], verdict["parts"]["runtime"]
    peak = max(row["peak_bytes"] for row in metrics)
    sizes = [f"{size / 2**20:,.1f}" for size in (estimate, peak)]
    return [model.name, optimizer, *sizes, f"{estimate / peak:.4f}", f"{(estimate - runtime) / (peak - runtime):.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="ddp")
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    args = parser.parse_args()
    optimizers = ("adamw", "muon") if args.engine == "ddp" else ("adamw",)

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        data = write_rows(Path(scratch, "rows.jsonl"))
        for family in args.families:
            torch.manual_seed(0)
            config = AutoConfig.for_model(family, vocab_size=VOCABULARY, **FAMILIES[family])
            AutoModelForCausalLM.from_config(config).save_pretrained(model := Path(scratch, family))
            rows += [measure(model, data, name, {"engine": args.engine, "nproc": args.nproc}) for name in optimizers]
    print_table(["Family", "Optimizer", "Estimate, MiB", "Peak, MiB", "Estimate / peak", "Without the runtime"], rows)


if __name__ == "__main__":
    main()
