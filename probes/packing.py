"""The speed of packed pretraining with its documents apart, beside --cross-document, on one core.

    python probes/packing.py [--steps 4] [--repeats 3] [--medians 12 150 1500]

The runs take turns, and a step is charged the processor time of all threads, so other work counts little.
"""

import argparse
import io
import json
import random
import statistics
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import torch

import plimsoll
from measuring import print_table
from plimsoll.training import trainer

RUN = {"layers": 2, "hidden": 192, "heads": 3, "tokenizer": "bytes", "seq_len": 1024, "batch_size": 4}


def write_documents(median: int) -> str:
    generator, lines, tokens = random.Random(0), [], 0
    while tokens < 100_000:
        length = max(2, round(median * generator.lognormvariate(0, 1)))
        lines.append(json.dumps({"text": "".join(generator.choices("abcdefgh", k=length))}) + "\n")
        tokens += length
    Path(f"{median}.jsonl").write_text("".join(lines))
    return f"{median}.jsonl"


def tokens_per_second(data: str, steps: int, cross_document: bool) -> float:
    """After the first step."""
    ends = []
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(trainer, "hooks", [lambda at, *_: at == "updated" and ends.append(time.process_time())]),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        plimsoll.train(**RUN, data=data, max_steps=steps + 1, cross_document=cross_document, out=out, cache_dir="cache")
    return steps * RUN["seq_len"] * RUN["batch_size"] / (ends[-1] - ends[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--medians", type=int, nargs="+", default=[12, 150, 1500], help="of the documents' tokens")
    args = parser.parse_args()
    torch.set_num_threads(1)
    table = []
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for median in args.medians:
            data = write_documents(median)
            pairs = [[tokens_per_second(data, args.steps, each) for each in (True, False)] for _ in range(args.repeats)]
            plain, apart = map(statistics.median, zip(*pairs, strict=True))
            ratios = [second / first for first, second in pairs]
            ratio = f"{apart / plain:.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            table.append((f"{median:,}", f"{plain:,.0f}", f"{apart:,.0f}", ratio))
    print_table(["Median document", "`--cross-document`, tokens/s", "Apart, tokens/s", "Ratio"], table)


if __name__ == "__main__":
    main()
