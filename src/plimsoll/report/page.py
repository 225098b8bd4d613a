"""The page: a summary, the charts, the doctor's findings and the settings."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from plimsoll.config.settings import ABOUT
from plimsoll.config.units import format_duration, format_size
from plimsoll.console import printable
from plimsoll.errors import InputError
from plimsoll.plan.doctor.case import show
from plimsoll.plan.doctor.diagnosis import remedy
from plimsoll.report.charts import COLOURS, PlottedRun, charts_of, draw, summarise
from plimsoll.report.history import Event, History
from plimsoll.storage.contents import BLANK_SEAL, sealed
from plimsoll.storage.ownership import is_users, replace_file
from plimsoll.store.layout import REPORT
from plimsoll.version import __version__

_FOOTER = b"<footer>Plimsoll "
_MOST_REPLIES = 20


def write_report(runs: Sequence[str | Path], out: Path | None = None, is_asked_for: bool = True) -> Path:
    """Each run is a folder or a Hub repo. Returns where the page is.

    If it `is_asked_for`, the user can name another place, so a file that never was a report is not even moved.
    """
    folder = Path(runs[0]).expanduser()
    if out is None:
        out = folder / REPORT if len(runs) == 1 and folder.is_dir() else Path(REPORT)
    if out.is_dir() and is_asked_for:
        out /= REPORT
    try:
        if is_asked_for and is_users(out) and not (out.is_file() and _FOOTER in out.read_bytes()):
            raise InputError(f"{out} is not a page to replace: Plimsoll did not write it.", "Give another --out.")
        page = _render([_read(where, colour) for where, colour in zip(runs, itertools.cycle(COLOURS))])
        # A folder's name need not be valid Unicode.
        replace_file(out, sealed(f"{page}\n<!-- seal: {BLANK_SEAL} -->\n".encode(errors="replace")))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.", "Give another --out.") from None
    return out


def _read(where: str | Path, colour: str) -> PlottedRun:
    history = History.read(where)
    metrics = summarise(history.metrics())
    if not metrics.last_step:
        raise InputError(
            f"{where} has no metrics to draw.", "Give the --out or the --hub-repo of a run that has taken a step."
        )
    return PlottedRun(str(where), colour, history, metrics)


def _render(runs: Sequence[PlottedRun]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        runs=runs,
        summaries=[_summary(run) | _of_objective(run, runs) for run in runs],
        has_unlike_losses=len({_loss_of(run) for run in runs}) > 1,
        charts=[(chart, Markup(draw(chart, runs))) for chart in charts_of(runs)],
        diagnoses=[None if run.history.start.settings is None else run.history.diagnose() for run in runs],
        samples=[_samples(run) for run in runs],
        printable=printable,
        settings=_settings(runs),
        remedy=remedy,
        version=__version__,
    )


def _summary(run: PlottedRun) -> dict[str, str]:
    metrics, totals, planned = run.metrics, run.metrics.totals, run.history.start.total_steps
    loss, val_loss = (metrics.series[name].last for name in ("loss", "val_loss"))
    peak = max((each.high for each in metrics.series["peak_bytes"].buckets), default=None)
    return {
        "Steps": f"{metrics.last_step:,}" + (f" of {planned:,}" if planned and planned != metrics.last_step else ""),
        "Loss": "" if loss is None else f"{loss:.4f}",
        "Validation": "" if val_loss is None else f"{val_loss:.4f}",
        "Tokens": f"{totals['tokens']:,.0f}",
        "Time": format_duration(totals["seconds"]),
        "Tokens/s": f"{totals['tokens'] / totals['seconds']:,.0f}" if totals["seconds"] else "",
        "Peak memory": "" if peak is None else format_size(peak),
        "OOM retries": f"{totals['oom_retries']:,.0f}",
        "Resumes": f"{len(run.marks('start')):,}",
        "Checkpoints": f"{len(set(run.marks('checkpoint'))):,}",
    }


def _objective(run: PlottedRun) -> str:
    return str((run.history.start.settings or {}).get("objective") or "lm")


def _loss_of(run: PlottedRun) -> tuple[str, ...]:
    """All that defines it."""
    settings = run.history.start.settings or {}
    own = (name for name, about in ABOUT.items() if about.group == "Objective" and name != "objective")
    return _objective(run), *(str(settings.get(name) or "") for name in own)


def _of_objective(run: PlottedRun, runs: Sequence[PlottedRun]) -> dict[str, str]:
    """The columns that any of the runs has something to put in."""
    columns = {"Objective": _objective(run)} if any(_objective(each) != "lm" for each in runs) else {}
    if any(each.metrics.series["val_reward_accuracy"].last is not None for each in runs):
        accuracy = run.metrics.series["val_reward_accuracy"].last
        columns["Held-out accuracy"] = "" if accuracy is None else f"{accuracy:.1%}"
    return columns


def _samples(run: PlottedRun) -> dict[str, list[Event]]:
    """Each prompt's replies, from the first to the last. Of a step that was done again, the later one counts."""
    found: dict[str, dict[int, Event]] = {}
    for each in run.history.events:
        if each.event == "sample" and each.step <= run.metrics.last_step:
            found.setdefault(each.prompt, {})[each.step] = each
    return {prompt: _some_of([by_step[step] for step in sorted(by_step)]) for prompt, by_step in found.items()}


def _some_of(replies: list[Event]) -> list[Event]:
    return [*replies[: -1 : math.ceil(len(replies) / _MOST_REPLIES)], replies[-1]]


def _settings(runs: Sequence[PlottedRun]) -> dict[str, list[str]]:
    """Each setting's value in each run."""
    facts = {"parameters", "world_size", "precision", "gpu", "engine"}
    starts = [run.history.start for run in runs]
    stored = [(each.settings or {}) | each.model_dump(include=facts, exclude_none=True) for each in starts]
    names = dict.fromkeys(name for each in stored for name, value in each.items() if value not in (None, []))
    return {name: ["" if each.get(name) is None else show(each[name]) for each in stored] for name in names}
