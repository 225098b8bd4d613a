"""The seconds to step 1 under --batch-tokens, beside --batch-size, for a run and for ten times it.

    python probes/batch_tokens.py [--rows 30000] [--tokens 5e7] [--repeats 3]

Each figure is the best of the repeats. It leaves out Python's imports and tokenizing, which is cached.
"""

import argparse
import io
import json
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import plimsoll
from measuring import print_table
from plimsoll.training import trainer

RUN = {"layers": 1, "hidden": 32, "heads": 2, "tokenizer": "bytes", "seq_len": 96, "cache_dir": "cache"}
SIZES = ({"batch_size": 4}, {"batch_tokens": 100})


def write_rows(count: int) -> str:
    rows = ({"prompt": f"Fruit {n}?", "completion": f" plum {n}"} for n in range(1, count + 1))
    Path(f"{count}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"{count}.jsonl"


def seconds_to_step_1(settings: dict) -> float:
    times = [time.perf_counter()]
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(trainer, "hooks", [lambda *_: times.append(time.perf_counter())]),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        plimsoll.train(**RUN, **settings, out=out, stop_after_steps=1)
    return times[1] - times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--tokens", type=float, default=5e7)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for more_rows, more_tokens in [(1, 1), (1, 10), (10, 10)]:
            rows, tokens = more_rows * args.rows, int(more_tokens * args.tokens)
            run = {"data": write_rows(rows), "tokens": tokens}
            best = [min(seconds_to_step_1(run | size) for _ in range(args.repeats)) for size in SIZES]
            table.append((f"{rows:,}", f"{tokens:,}", *(f"{seconds:.2f} s" for seconds in best)))
    print_table(["Rows", "`--tokens`", "`--batch-size 4`", "`--batch-tokens 100`"], table)


if __name__ == "__main__":
    main()
