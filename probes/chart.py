"""The README's chart, from what `against_trainer.py --json` wrote.

python probes/chart.py "A small Llama=A.json" SmolLM2-135M=B.json --out docs/images/speed.png
"""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from against_trainer import MATMULS, OURS


def contenders(results: dict[str, list[dict]]) -> dict[str, list[float]]:
    speeds = {name: [run["speed"] for run in runs] for name, runs in results.items() if "," not in name}

    def fastest(names: list[str]) -> list[float]:
        return max((speeds[name] for name in names), key=statistics.median)

    return {
        "Plimsoll, no tuning flags": speeds[OURS],
        "Trainer, best setting": fastest([n for n in speeds if n not in (OURS, MATMULS) and not n.startswith("trl")]),
        "TRL, best setting": fastest([name for name in speeds if name.startswith("trl")]),
        "Trainer, default": speeds["random:8"],
    }


def draw(axes: Axes, title: str, speeds: dict[str, list[float]]) -> None:
    medians = [statistics.median(each) for each in speeds.values()]
    bars = axes.barh(list(speeds), medians, color=["#0b5c8a", *["#a9b4bc"] * (len(speeds) - 1)], height=0.65)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(title=title, xlabel="real tokens per second", xticks=[], ylim=(len(speeds) - 0.5, -0.5))
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("panels", nargs="+", metavar="TITLE=FILE")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    for axes, panel in zip(
        figure.subplots(1, len(args.panels), sharey=True, squeeze=False)[0], args.panels, strict=True
    ):
        title, _, path = panel.rpartition("=")
        draw(axes, title, contenders(json.loads(Path(path).read_text())))
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
