"""The charts, as SVG. None of a user's text goes through matplotlib: names and legends are the page's business."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from plimsoll.report.history import History
from plimsoll.report.series import Metrics, Series

# They can be told apart with any kind of colour vision, on a light page and on a dark one.
COLOURS = ("#2a7fd4", "#e07b00", "#009e73", "#cc79a7", "#8c6bd6", "#d55e00", "#56b4e9", "#8a8a3c")
_GREY, _ALARM = "#808791", "#d93636"
_MOST_MARKS = 150
_WIDE_RANGE, _VERY_WIDE_RANGE = 4, 50
_GIB = 2**30
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "plimsoll",
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "lines.linewidth": 1.3,
}


@dataclass(frozen=True)
class Drawn:
    """A run as it is on the page."""

    name: str
    colour: str
    history: History
    metrics: Metrics

    def marks(self, kind: str) -> list[int]:
        """Events beyond the last step are from work that was lost or rolled back."""
        return [step for step in self.history.steps_of(kind) if 0 < step <= self.metrics.last_step]


@dataclass(frozen=True)
class Chart:
    title: str
    series: str
    is_wide: bool = False
    may_be_logarithmic: bool = False
    unit: float = 1


CHARTS = (
    Chart("Loss", "loss", is_wide=True, may_be_logarithmic=True),
    Chart("Learning rate", "lr"),
    Chart("Gradient norm, before clipping", "grad_norm", may_be_logarithmic=True),
    Chart("Real tokens per second", "tokens_per_sec"),
    Chart("Peak memory per rank, GiB", "peak_bytes", unit=_GIB),
)


def draw(chart: Chart, runs: Sequence[Drawn]) -> str:
    with matplotlib.rc_context(_STYLE):
        width, height = (10.4, 2.9) if chart.is_wide else (5.1, 2.0)
        figure = Figure((width, height))
        axes = figure.add_axes((0.62 / width, 0.28 / height, 1 - 0.8 / width, 1 - 0.4 / height))
        last_step = max(1, *(run.metrics.last_step for run in runs))
        for run in runs:
            _draw_run(axes, chart, run, last_step)
        _scale(axes, chart, [run.metrics.series[chart.series] for run in runs], last_step)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    # Inside HTML, an SVG needs no prologue and no namespaces, and its groups' ids would clash with the next chart's.
    return re.sub(r'\A.*?(?=<svg)| xmlns(?::\w+)?="[^"]*"|(?<=<g) id="\w+"|\n *', " ", svg.getvalue(), flags=re.DOTALL)


def _draw_run(axes: Axes, chart: Chart, run: Drawn, last_step: int) -> None:
    stretches = run.metrics.series[chart.series].stretches
    steps = [each.step for each in stretches]
    axes.plot(steps, [each.mean / chart.unit for each in stretches], color=run.colour, marker="o" * (len(steps) == 1))
    if any(each.count > 1 for each in stretches):
        lows, highs = ([getattr(each, end) / chart.unit for each in stretches] for end in ("low", "high"))
        axes.fill_between(steps, lows, highs, color=run.colour, alpha=0.25, linewidth=0.8)
    if chart.series == "loss" and (checks := run.metrics.series["val_loss"].stretches):
        points = [each.step for each in checks], [each.mean for each in checks]
        axes.plot(*points, "o", color=run.colour, markerfacecolor="white", markersize=4.5, clip_on=False)
    if chart.series == "peak_bytes" and (probe := run.history.probe):
        axes.axhline(probe.limit_bytes / _GIB, color=_ALARM, linewidth=1, gid="limit-line")
        axes.axhline(probe.estimate_bytes / _GIB, color=run.colour, linewidth=1, linestyle=":", gid="estimate-line")
    _mark_events(axes, run, last_step, in_full=chart.is_wide)


def _mark_events(axes: Axes, run: Drawn, last_step: int, in_full: bool) -> None:
    along_the_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    for kind, colour in (("start", run.colour), ("rollback", _ALARM)):
        if steps := _thinned(run.marks(kind), last_step):
            axes.vlines(steps, 0, 1, colour, "dashed", linewidth=0.8, gid=f"{kind}-marks", **along_the_edge)
    series = run.metrics.series
    for kind, all_steps, height, marker, colour in (
        ("checkpoint", run.marks("checkpoint"), 0, "^", run.colour),
        ("oom", [each.step for each in series["oom_retries"].stretches], 1, "v", _ALARM),
        ("skipped", [each.step for each in series["skipped"].stretches], 1, "x", _GREY),
    ):
        # There can be many checkpoints and skipped steps, which would crowd a small chart.
        if (in_full or kind == "oom") and (steps := _thinned(all_steps, last_step)):
            heights = [height] * len(steps)
            axes.plot(steps, heights, marker, color=colour, markersize=4.5, gid=f"{kind}-marks", **along_the_edge)


def _thinned(steps: Sequence[float], last_step: int) -> list[float]:
    """Marks that would hide each other are drawn once."""
    return list({int(step * _MOST_MARKS / last_step): step for step in steps}.values())


def _scale(axes: Axes, chart: Chart, series: Sequence[Series], last_step: int) -> None:
    stretches = [stretch for each in series for stretch in each.stretches]
    low, high = min((each.low for each in stretches), default=0), max((each.high for each in stretches), default=0)
    if chart.may_be_logarithmic and low > 0 and high > _WIDE_RANGE * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > _VERY_WIDE_RANGE * low else (1, 2, 5)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        if chart.series != "loss":
            axes.set_ylim(0, max(high / chart.unit, axes.get_ylim()[1]) * 1.06)
    axes.set_xlim(0, last_step)
    axes.xaxis.set_major_locator(MaxNLocator(10 if chart.is_wide else 5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    is_count = chart.series == "tokens_per_sec"
    axes.yaxis.set_major_formatter(EngFormatter(sep="") if is_count else FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(axis="y", color=_GREY, alpha=0.2, linewidth=0.6)
