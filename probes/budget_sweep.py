"""Speed against the micro-batch budget, to find where a larger one stops being faster.

    python probes/budget_sweep.py --data alpaca.json --layers 4 --hidden 256 --max-steps 3

Any further `--name value` pairs are settings of `plimsoll train`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from measuring import print_table, tokens_per_second, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budgets", nargs="+", type=int, default=[256, 512, 1024, 2048, 4096, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    args, rest = parser.parse_known_args()
    settings = dict(zip((name.lstrip("-") for name in rest[::2]), rest[1::2], strict=True))

    speeds: dict[int, list[float]] = {budget: [] for budget in args.budgets}
    for _ in range(args.rounds):
        for budget, measured in speeds.items():
            with tempfile.TemporaryDirectory() as scratch:
                measured.append(tokens_per_second(train(Path(scratch, "run"), micro_tokens=budget, **settings)))
    medians = {budget: statistics.median(measured) for budget, measured in speeds.items()}
    rows = ([budget, f"{speed:,.0f}", f"{speed / max(medians.values()):.2f}"] for budget, speed in medians.items())
    print_table(["Budget", "Tokens/s, median", "Share of the best"], rows)


if __name__ == "__main__":
    main()
