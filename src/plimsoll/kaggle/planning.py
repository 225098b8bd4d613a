"""The session planner's answer: a table of sessions, the next command, and a comparison of intervals between pushes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from plimsoll.config.resolve import run_folder
from plimsoll.config.settings import Settings
from plimsoll.config.units import counted, format_duration
from plimsoll.console import announce
from plimsoll.errors import InputError
from plimsoll.hub.retries import RepoMissingError
from plimsoll.kaggle.job_spec import GPUS, JobProgress, before_first_step, read_progress, stop_flags
from plimsoll.kaggle.kinds import require_room_in_a_session, with_step_size
from plimsoll.plan.sessions import IntervalCost, PlannedSession, SessionLimits, lay_out
from plimsoll.store.runs import open_store

_SESSIONS_SHOWN = 40


def find_progress(given: Settings, step_seconds: float | None) -> JobProgress:
    """From the run's Hub repo, or else its folder. `step_seconds` overrides what was measured."""
    require_room_in_a_session(given)
    progress = before_first_step(with_step_size(given, given.nproc or GPUS))
    if given.hub_repo or (given.out and run_folder(given).is_dir()):
        try:
            stored = read_progress(open_store(given.hub_repo or run_folder(given)), given)
            progress = stored if stored.step else progress
        except RepoMissingError:
            announce("Repo", f"{given.hub_repo} does not exist yet, or is hidden from this token")
    progress = replace(progress, step_seconds=step_seconds or progress.step_seconds)
    if progress.total_steps is None:
        raise InputError(
            "The run's length in steps is not known yet.", "Give --max-steps, or --tokens and a step size."
        )
    if progress.step_seconds is None:
        raise InputError("No step of this run has been timed yet.", "Give --step-seconds.")
    return progress


def print_plan(progress: JobProgress, limits: SessionLimits) -> list[str] | None:
    """Returns the flags that end the next session, if there is one."""
    announce("Run", progress)
    if (work := progress.work) is None or not (sessions := list(lay_out(work, limits))):
        return None
    _print_table(["Session", "Week", "From step", "To step", "Steps", "Time"], _session_rows(sessions))
    total, weeks = format_duration(sum(each.seconds for each in sessions)), counted(sessions[-1].week + 1, "week")
    overhead = f"with {format_duration(limits.overhead_seconds)} allowed for each one's start and end"
    announce("Plan", f"{counted(len(sessions), 'session')}: {total} of quota in {weeks}, {overhead}")
    at_risk, every = work.seconds_at_risk, counted(work.cadence, "step")
    if progress.cadence is None or progress.clock_seconds < at_risk:
        at_risk, every = progress.clock_seconds, format_duration(progress.clock_seconds)
    announce("At risk", f"{counted(round(at_risk / 60), 'minute')} of training, with a push every {every}")
    quota = limits.weekly_seconds if sessions[0].week or limits.seconds_left is None else limits.seconds_left
    first = replace(limits, session_seconds=min(limits.session_seconds, quota))
    return stop_flags(progress, first, first.session_seconds - first.margin_seconds)


def print_sweep(tradeoffs: Iterable[IntervalCost]) -> None:
    header = ["Interval", "Sessions", "Pushes", "At risk", "Overhead", "Uploading"]
    rows = (
        [
            f"{each.cadence:,}",
            f"{each.sessions:,}",
            f"{each.pushes:,}",
            format_duration(each.seconds_at_risk),
            f"{each.overhead:.1%}",
            f"{each.upload_load:.0%}",
        ]
        for each in tradeoffs
    )
    _print_table(header, rows)


def _session_rows(sessions: Sequence[PlannedSession]) -> Iterator[list[str]]:
    for number, each in enumerate(sessions, start=1):
        if number < _SESSIONS_SHOWN or number == len(sessions):
            counts = (number, each.week + 1, each.start, each.stop, each.steps)
            yield [*(f"{count:,}" for count in counts), format_duration(each.seconds)]
        elif number == _SESSIONS_SHOWN:
            yield ["..."] * 6


def _print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
    print(f"\n{table}\n")
