"""Whether DPO on SmolLM2-135M learns a preference that holds on pairs which it has not seen.

The chosen reply is an Alpaca row's own, and the rejected one is another row's. Each reply is chosen once and rejected
once, so neither length nor style tells them apart: only the prompt does.

    python probes/dpo_accuracy.py alpaca.json
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

from measuring import print_table, train, write_jsonl

LONGEST_ROW, HELD_OUT = 260, 80


def swapped(rows: list[dict]) -> list[dict]:
    return [
        {"prompt": f"{row['instruction']}\n{row['input']}\n", "chosen": row["output"], "rejected": other["output"]}
        for row, other in zip(rows, [*rows[1:], rows[0]], strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("alpaca", type=Path, help="a JSON array with instruction, input and output")
    parser.add_argument("--lr", type=float, help="default: Plimsoll's")
    args = parser.parse_args()
    rows = [row for row in json.loads(args.alpaca.read_text()) if len("".join(row.values())) <= LONGEST_ROW]
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"data": rows[HELD_OUT:], "val_data": rows[:HELD_OUT]}
        files = {name: write_jsonl(Path(scratch, f"{name}.jsonl"), swapped(part)) for name, part in parts.items()}
        metrics = train(Path(scratch, "run"), model="HuggingFaceTB/SmolLM2-135M", val_every=1000, lr=args.lr, **files)
    first, last = metrics[0], metrics[-1]
    figures = [first["loss"], *(last[f"val_{name}"] for name in ("loss", "reward_accuracy", "reward_margin"))]
    print_table(
        ["Pairs", "Steps", "First loss", "Held-out loss", "Accuracy", "Margin", "Standard error by chance"],
        [[len(parts["data"]), len(metrics), *(f"{each:.4f}" for each in (*figures, 0.5 / math.sqrt(HELD_OUT)))]],
    )


if __name__ == "__main__":
    main()
