"""Loss against tokens and against time, for AdamW and Muon at several rates, on real text.

    python probes/optimizers.py text.txt --chart curves.png

Any further `--name value` pairs are settings of `plimsoll train`.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from measuring import print_table, train

RUN = {"preset": "tiny", "seq_len": 128, "batch_size": 16, "max_steps": 400, "val_frac": 0.02, "val_every": 40}


def draw(best: dict[str, list[dict]], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, field in zip(figure.subplots(1, 2, sharey=True), ("tokens", "seconds"), strict=True):
        for name, metrics in best.items():
            totals = itertools.accumulate(row[field] for row in metrics)
            points = [(total, row["val_loss"]) for total, row in zip(totals, metrics, strict=True) if "val_loss" in row]
            axes.plot(*zip(*points, strict=True), marker=".", label=name)
        axes.set(xlabel=field, ylabel="validation loss" * (field == "tokens"))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rates", nargs="+", type=float, default=[5e-4, 1e-3, 2e-3, 4e-3])
    parser.add_argument("--chart", type=Path, help="of each optimizer at its best rate")
    args, rest = parser.parse_known_args()
    settings = RUN | {name.lstrip("-").replace("-", "_"): v for name, v in zip(rest[::2], rest[1::2], strict=True)}

    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for rate, optim in itertools.product(args.rates, ("adamw", "muon")):
            runs[optim, rate] = train(
                Path(scratch, f"{optim}-{rate}"), data=args.text, optim=optim, lr=rate, **settings
            )
    rows = (
        [*key, f"{m[-1]['val_loss']:.3f}", f"{sum(row['seconds'] for row in m):.0f}"] for key, m in sorted(runs.items())
    )
    print_table(["Optimizer", "Rate", "Last validation loss", "Seconds"], rows)
    if args.chart:
        best = {key[0]: key for key in sorted(runs, key=lambda key: -runs[key][-1]["val_loss"])}
        draw({f"{optim}, --lr {rate:g}": runs[optim, rate] for optim, rate in sorted(best.values())}, args.chart)


if __name__ == "__main__":
    main()
