"""Plimsoll with no tuning flags against the transformers Trainer, in turns, on the same tokens, on the CPU.

Both train for one pass over the same rows of an Alpaca file: loss on the reply only, 32 samples a step, a ceiling of
1,024 tokens, fused AdamW, fp32. The clock covers the steps, and not loading, probing or saving.

    python probes/against_trainer.py alpaca.json
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from measuring import print_table, run, tokens_per_second, train

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
BATCH_SIZE, CEILING = 32, 1024
STEPS = {"A": 4, "B": 2}
DEFAULT_PEER = "random:8"


def prepare_model(workload: str, folder: Path) -> str:
    """A is a new Llama of 4 layers and width 256, and B is SmolLM2-135M."""
    if workload == "B":
        return SMOLLM2
    shape = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=49_152, tie_word_embeddings=True, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return str(folder)


def prepare_rows(alpaca: Path, count: int, path: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    with path.open("w") as file:
        for row in json.loads(alpaca.read_text())[:count]:
            prompt = tokenizer(f"{row['instruction']}\n{row['input']}\n").input_ids
            reply = [*tokenizer(row["output"]).input_ids, tokenizer.eos_token_id]
            ids, labels = prompt + reply, [-100] * len(prompt) + reply
            print(json.dumps({"input_ids": ids[:CEILING], "labels": labels[:CEILING]}), file=file)
    return path


def measure(contender: str, model: str, rows: Path, out: Path) -> float:
    if contender == "Plimsoll":
        return tokens_per_second(train(out, model=model, data=rows, batch_size=BATCH_SIZE, seq_len=CEILING))
    script = Path(__file__).with_name("peer_trainer.py")
    return float(run([sys.executable, script, model, rows, *contender.split(":"), BATCH_SIZE]).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("alpaca", type=Path, help="a JSON array with instruction, input and output")
    parser.add_argument("--workload", choices=STEPS, default="A")
    parser.add_argument("--rounds", type=int, default=3)
    tuned = ["random:1", "group_by_length:4", "batch_rebalance:2", "batch_rebalance:4"]
    parser.add_argument("--peers", nargs="+", default=[DEFAULT_PEER, *tuned], metavar="SAMPLER:MICRO_BATCH")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    speeds: dict[str, list[float]] = {contender: [] for contender in ("Plimsoll", *args.peers)}
    with tempfile.TemporaryDirectory() as scratch:
        model = prepare_model(args.workload, Path(scratch, "model"))
        rows = prepare_rows(args.alpaca, BATCH_SIZE * STEPS[args.workload], Path(scratch, "rows.jsonl"))
        for turn in range(args.rounds):
            for contender, measured in speeds.items():
                measured.append(measure(contender, model, rows, Path(scratch, f"run-{turn}")))
                print(f"round {turn + 1}, {contender}: {measured[-1]:.0f} tokens/s", flush=True)
    ours = statistics.median(speeds["Plimsoll"])
    print_table(
        ["Trainer (sampler:micro-batch)", "Tokens/s, median", "Range", "Plimsoll is faster by"],
        (
            [name, f"{(median := statistics.median(s)):,.0f}", f"{min(s):,.0f}-{max(s):,.0f}", f"{ours / median:.2f}x"]
            for name, s in speeds.items()
        ),
    )


if __name__ == "__main__":
    main()
