"""Laying a run's remaining steps on capped sessions and a weekly quota, from bare numbers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from plimsoll.config.units import counted, format_duration
from plimsoll.errors import InputError

_USUAL_OVERHEAD_SECONDS = 1200.0


@dataclass(frozen=True)
class RemainingWork:
    step: int
    """The last step that is safe on the Hub."""
    total_steps: int
    step_seconds: float
    cadence: int
    """Steps between pushes."""

    @property
    def seconds_at_risk(self) -> float:
        """The training that is lost if the machine dies just before a push."""
        return self.cadence * self.step_seconds


@dataclass(frozen=True)
class SessionLimits:
    session_seconds: float
    overhead_seconds: float
    """What a session spends on other things than steps: installing, fetching, probing, and the last push."""
    session_steps: int | None = None
    weekly_seconds: float = math.inf
    seconds_left: float | None = None
    """Of this week's quota. Default: all of it."""

    @property
    def margin_seconds(self) -> float:
        """How long before the session's end its work should be over. The machine gives no warning."""
        return self.overhead_seconds / 2


@dataclass(frozen=True)
class PlannedSession:
    week: int
    """0 is this week."""
    start: int
    stop: int
    seconds: float

    @property
    def steps(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class IntervalCost:
    cadence: int
    sessions: int
    pushes: int
    seconds_at_risk: float
    overhead: float
    """Time that goes to starting sessions and to snapshots, as a share of the training time."""
    upload_load: float
    """The share of the time that an upload is running. Above 1 pushes are skipped, and more is at risk."""


def assumed_overhead(session_seconds: float) -> float:
    """A generous guess, not a measurement. Where it is too low, the deadline ends a session a few steps early."""
    return min(_USUAL_OVERHEAD_SECONDS, session_seconds / 4)


def next_stop(work: RemainingWork, limits: SessionLimits, seconds: float) -> int:
    """The furthest that a session of `seconds` gets: the run's end, a multiple of the cadence, or nowhere."""
    # The epsilon keeps a session that fits exactly from losing a whole cadence to rounding.
    steps = math.floor((seconds - limits.overhead_seconds) / work.step_seconds + 1e-9)
    reach = work.step + min(steps, limits.session_steps or steps)
    return work.total_steps if reach >= work.total_steps else max(work.step, reach - reach % work.cadence)


def lay_out(work: RemainingWork, limits: SessionLimits) -> Iterator[PlannedSession]:
    """Every session ends on a push that the cadence asks for anyway. One that the quota cuts short is shortened."""
    require_whole_cadences(limits.session_steps, work.cadence)
    left = limits.weekly_seconds if limits.seconds_left is None else limits.seconds_left
    for week in count():
        while (stop := next_stop(work, limits, min(left, limits.session_seconds))) > work.step:
            seconds = limits.overhead_seconds + (stop - work.step) * work.step_seconds
            yield PlannedSession(week, work.step, stop, seconds)
            work, left = replace(work, step=stop), left - seconds
        if work.step >= work.total_steps:
            return
        left = limits.weekly_seconds
        _require_progress(work, limits)


def sweep(
    work: RemainingWork, limits: SessionLimits, cadences: Iterable[int], snapshot_seconds: float, push_seconds: float
) -> Iterator[IntervalCost]:
    """What each cadence would cost. Those that do not fit in a session are left out."""
    for cadence in cadences:
        candidate = replace(work, cadence=cadence)
        steps = limits.session_steps and limits.session_steps - limits.session_steps % cadence
        if steps == 0 or work.step >= work.total_steps:
            continue
        try:
            sessions = sum(1 for _ in lay_out(candidate, replace(limits, session_steps=steps)))
        except InputError:
            continue
        pushes = math.ceil(work.total_steps / cadence) - work.step // cadence
        lost = sessions * limits.overhead_seconds + pushes * snapshot_seconds
        training, interval = (work.total_steps - work.step) * work.step_seconds, candidate.seconds_at_risk
        yield IntervalCost(cadence, sessions, pushes, interval, lost / training, push_seconds / interval)


def require_whole_cadences(session_steps: int | None, cadence: int) -> None:
    if session_steps and session_steps % cadence:
        raise InputError(
            f"Sessions of {counted(session_steps, 'step')} are not a multiple of the {cadence:,} between pushes.",
            f"Use --session-steps {max(1, round(session_steps / cadence)) * cadence}, or another --push-every-steps.",
        )


def _require_progress(work: RemainingWork, limits: SessionLimits) -> None:
    seconds = min(limits.session_seconds, limits.weekly_seconds)
    if next_stop(work, limits, seconds) == work.step:
        raise InputError(
            f"A session of {format_duration(seconds)}, of which {format_duration(limits.overhead_seconds)} is "
            f"overhead, cannot hold {counted(work.cadence, 'step')} of {work.step_seconds:.3g} s.",
            "Lower --push-every-steps, or allow longer sessions.",
        )
