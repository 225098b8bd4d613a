"""A run's metrics as SVG charts. No text of a user's goes through matplotlib: names and legends are the page's job."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from plimsoll.report.history import History

_MOST_BUCKETS = 600
_VALIDATED = (
    *("loss", "accuracy", "kl", "cross_entropy", "reward_accuracy", "reward_margin"),
    *("reward_chosen", "reward_rejected", "logp_chosen", "logp_rejected"),
)
_CHARTED = (
    *(prefix + name for name in _VALIDATED for prefix in ("", "val_")),
    *("lr", "grad_norm", "peak_bytes", "balance_loss", "busiest_expert", "idle_experts"),
)
_OF_A_SOURCE = "val_loss/"
_MOST_SOURCES = 24
_SUMMED = ("tokens", "seconds", "oom_retries", "skipped")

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


@dataclass(slots=True)
class Bucket:
    count: int
    step_sum: float
    value_sum: float
    low: float
    high: float

    def absorb(self, other: "Bucket") -> None:
        self.count += other.count
        self.step_sum += other.step_sum
        self.value_sum += other.value_sum
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    @property
    def step(self) -> float:
        return self.step_sum / self.count

    @property
    def mean(self) -> float:
        return self.value_sum / self.count


class Series:
    """Buckets of steps, which double in width when there are too many. Each keeps its extremes, so spikes survive."""

    def __init__(self) -> None:
        self._width = 1
        self._buckets: dict[int, Bucket] = {}
        self.last: float | None = None

    def add(self, step: int, value: float) -> None:
        # The baseline says nothing of what the run has learnt.
        self.last = value if step else None
        self._put(step // self._width, Bucket(1, step, value, value, value))
        while len(self._buckets) > _MOST_BUCKETS:
            narrow, self._buckets, self._width = self._buckets, {}, 2 * self._width
            for index, bucket in narrow.items():
                self._put(index // 2, bucket)

    @property
    def buckets(self) -> list[Bucket]:
        return [self._buckets[index] for index in sorted(self._buckets)]

    def _put(self, index: int, bucket: Bucket) -> None:
        if index in self._buckets:
            self._buckets[index].absorb(bucket)
        else:
            self._buckets[index] = bucket


@dataclass
class MetricSeries:
    series: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    last_step: int = 0


def summarise(rows: Iterable[Mapping[str, Any]]) -> MetricSeries:
    metrics = MetricSeries()
    for row in rows:
        step = metrics.last_step = row["step"]
        numbers = {name: row[name] for name in (*_CHARTED, *_SUMMED) if _is_finite(row.get(name))}
        for name in _SUMMED:
            metrics.totals[name] += numbers.get(name, 0)
        for name in _CHARTED:
            if name in numbers:
                metrics.series[name].add(step, numbers[name])
        for name, value in row.items():
            if name.startswith(_OF_A_SOURCE) and _is_finite(value):
                metrics.series[name].add(step, value)
        if numbers.get("seconds") and "tokens" in numbers:
            metrics.series["tokens_per_sec"].add(step, numbers["tokens"] / numbers["seconds"])
        for name in ("oom_retries", "skipped"):
            if numbers.get(name):
                metrics.series[name].add(step, numbers[name])
    return metrics


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass(frozen=True)
class PlottedRun:
    """A run as it is on the page."""

    name: str
    colour: str
    history: History
    metrics: MetricSeries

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
    is_optional: bool = False
    """Left out unless one of the runs has its series."""
    dashed: str | None = None
    """A second series."""
    chance: float | None = None
    """Where a model lies that has learnt nothing."""

    @property
    def lines(self) -> dict[str, str]:
        """Each series, with its style."""
        return {self.series: "solid"} | ({self.dashed: "dashed"} if self.dashed else {})


CHARTS = (
    Chart("Loss", "loss", is_wide=True, may_be_logarithmic=True),
    Chart("Token accuracy, %", "accuracy", is_wide=True, unit=0.01, is_optional=True),
    Chart("Reward accuracy, %", "reward_accuracy", unit=0.01, is_optional=True, chance=0.5),
    Chart("Reward margin", "reward_margin", is_optional=True, chance=0),
    Chart("Rewards: chosen, and rejected (dashed)", "reward_chosen", is_optional=True, dashed="reward_rejected"),
    Chart("Log-probabilities: chosen, and rejected (dashed)", "logp_chosen", is_optional=True, dashed="logp_rejected"),
    Chart("KL divergence from the teacher", "kl", may_be_logarithmic=True, is_optional=True),
    Chart("Cross-entropy", "cross_entropy", may_be_logarithmic=True, is_optional=True),
    Chart("Learning rate", "lr"),
    Chart("Gradient norm, before clipping", "grad_norm", may_be_logarithmic=True),
    Chart("Real tokens per second", "tokens_per_sec"),
    Chart("Peak memory per rank, GiB", "peak_bytes", unit=_GIB),
    Chart("Balancing loss, before its weight", "balance_loss", is_optional=True),
    Chart("The busiest expert's load, in even shares", "busiest_expert", is_optional=True),
    Chart("Experts with no token, %", "idle_experts", unit=0.01, is_optional=True),
)


def charts_of(runs: Sequence[PlottedRun]) -> list[Chart]:
    logged = {name for run in runs for name, series in run.metrics.series.items() if series.last is not None}
    sources = sorted(name for name in logged if name.startswith(_OF_A_SOURCE))[:_MOST_SOURCES]
    of_sources = [Chart(f"Validation loss: {name.removeprefix(_OF_A_SOURCE)}", name[len("val_") :]) for name in sources]
    return [chart for chart in CHARTS if not chart.is_optional or logged & chart.lines.keys()] + of_sources


def draw(chart: Chart, runs: Sequence[PlottedRun]) -> str:
    with matplotlib.rc_context(_STYLE):
        width, height = (10.4, 2.9) if chart.is_wide else (5.1, 2.0)
        figure = Figure((width, height))
        axes = figure.add_axes((0.62 / width, 0.28 / height, 1 - 0.8 / width, 1 - 0.4 / height))
        last_step = max(1, *(run.metrics.last_step for run in runs))
        for run in runs:
            _draw_run(axes, chart, run, last_step)
        if chart.chance is not None:
            axes.axhline(chart.chance / chart.unit, color=_GREY, linewidth=0.8, gid="chance-line")
        names = [prefix + name for name in chart.lines for prefix in ("", "val_")]
        _scale(axes, chart, [run.metrics.series[name] for run in runs for name in names], last_step)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    # Inside HTML, an SVG needs no prologue and no namespaces, and its groups' ids would clash with the next chart's.
    return re.sub(r'\A.*?(?=<svg)| xmlns(?::\w+)?="[^"]*"|(?<=<g) id="\w+"|\n *', " ", svg.getvalue(), flags=re.DOTALL)


def _draw_run(axes: Axes, chart: Chart, run: PlottedRun, last_step: int) -> None:
    for name, style in chart.lines.items():
        _draw_series(axes, run, name, style, chart.unit)
    if chart.series == "peak_bytes" and (probe := run.history.probe):
        axes.axhline(probe.limit_bytes / _GIB, color=_ALARM, linewidth=1, gid="limit-line")
        axes.axhline(probe.estimate_bytes / _GIB, color=run.colour, linewidth=1, linestyle=":", gid="estimate-line")
    _mark_events(axes, run, last_step, in_full=chart.series == "loss")


def _draw_series(axes: Axes, run: PlottedRun, name: str, style: str, unit: float) -> None:
    buckets = run.metrics.series[name].buckets
    steps, means = [each.step for each in buckets], [each.mean / unit for each in buckets]
    axes.plot(steps, means, color=run.colour, linestyle=style, marker="o" * (len(steps) == 1))
    if any(each.count > 1 for each in buckets):
        lows, highs = ([getattr(each, end) / unit for each in buckets] for end in ("low", "high"))
        axes.fill_between(steps, lows, highs, color=run.colour, alpha=0.25, linewidth=0.8)
    if checks := run.metrics.series[f"val_{name}"].buckets:
        points = [each.step for each in checks], [each.mean / unit for each in checks]
        marker = "o" if style == "solid" else "s"
        axes.plot(*points, marker, color=run.colour, markerfacecolor="white", markersize=4.5, clip_on=False)


def _mark_events(axes: Axes, run: PlottedRun, last_step: int, in_full: bool) -> None:
    along_the_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    for kind, colour in (("start", run.colour), ("rollback", _ALARM)):
        if steps := _thinned(run.marks(kind), last_step):
            axes.vlines(steps, 0, 1, colour, "dashed", linewidth=0.8, gid=f"{kind}-marks", **along_the_edge)
    series = run.metrics.series
    for kind, all_steps, height, marker, colour in (
        ("checkpoint", run.marks("checkpoint"), 0, "^", run.colour),
        ("oom", [each.step for each in series["oom_retries"].buckets], 1, "v", _ALARM),
        ("skipped", [each.step for each in series["skipped"].buckets], 1, "x", _GREY),
    ):
        # There can be many checkpoints and skipped steps, which would crowd a small chart.
        if (in_full or kind == "oom") and (steps := _thinned(all_steps, last_step)):
            heights = [height] * len(steps)
            axes.plot(steps, heights, marker, color=colour, markersize=4.5, gid=f"{kind}-marks", **along_the_edge)


def _thinned(steps: Sequence[float], last_step: int) -> list[float]:
    """Marks that would hide each other are drawn once."""
    return list({int(step * _MOST_MARKS / last_step): step for step in steps}.values())


def _scale(axes: Axes, chart: Chart, series: Sequence[Series], last_step: int) -> None:
    buckets = [bucket for each in series for bucket in each.buckets]
    low, high = min((each.low for each in buckets), default=0), max((each.high for each in buckets), default=0)
    if chart.may_be_logarithmic and low > 0 and high > _WIDE_RANGE * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > _VERY_WIDE_RANGE * low else (1, 2, 5)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        if chart.series.partition("/")[0] not in _VALIDATED:
            axes.set_ylim(0, max(high / chart.unit, axes.get_ylim()[1]) * 1.06)
    axes.set_xlim(0, last_step)
    axes.xaxis.set_major_locator(MaxNLocator(10 if chart.is_wide else 5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    is_count = chart.series == "tokens_per_sec"
    axes.yaxis.set_major_formatter(EngFormatter(sep="") if is_count else FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(axis="y", color=_GREY, alpha=0.2, linewidth=0.6)
