"""Watching a job's sessions from this machine, and pushing them: one, or one after another until it is complete."""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from plimsoll.config.units import format_duration
from plimsoll.console import announce
from plimsoll.errors import DivergedError, DoesNotFitError, InputError, PlimsollError
from plimsoll.hub.pace import HEARTBEAT_SECONDS
from plimsoll.kaggle.client import (
    SESSION_CAP_SECONDS,
    KaggleClient,
    KaggleError,
    KernelState,
    UnreachableError,
)
from plimsoll.kaggle.heartbeat import Beat, last_beat
from plimsoll.kaggle.job_spec import Job, JobProgress, TrainingTask
from plimsoll.kaggle.render import JobFolder, LastPush
from plimsoll.plan.sessions import assumed_overhead

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 5 * HEARTBEAT_SECONDS

# Less would go mostly to starting up.
_SHORTEST_SESSION_SECONDS = 3600.0
_PATIENCE_SECONDS = 30.0
# Unattended, an outage is something to sit out.
_UNATTENDED_PATIENCE_SECONDS = 24 * 3600.0
_LINES_SHOWN = 40
# Another session would meet the same settings, memory and data.
_HOPELESS = {error.exit_status for error in (InputError, DoesNotFitError, DivergedError)}


class SessionState(Enum):
    NEW = "no session has been pushed"
    QUEUED = "Kaggle has not given the session a machine yet"
    STARTING = "the session has a machine, and has sent no heartbeat yet"
    RUNNING = "the session is at work"
    SILENT = "Kaggle says that the session runs, but its heartbeat has stopped"
    FINISHED = "the session ended well"
    FAILED = "the session ended with an error"
    CANCELLED = "the session was cancelled"
    DEAD = "the session is gone, and sent no last heartbeat"

    @property
    def is_active(self) -> bool:
        return self in (SessionState.QUEUED, SessionState.STARTING, SessionState.RUNNING, SessionState.SILENT)


@dataclass(frozen=True)
class SessionStatus:
    state: SessionState
    progress: JobProgress
    beat: Beat | None
    """The last of this session."""
    newest_beat: Beat | None
    """The last of any session."""
    message: str
    """Kaggle's, on a failure."""

    def __str__(self) -> str:
        details = [self.state.value, self.message]
        if self.beat is not None and self.beat.exit_status:
            details.append(f"exit status {self.beat.exit_status}")
        if self.beat is not None:
            details.append(f"last heartbeat {format_duration(max(0, time.time() - self.beat.time))} ago")
        return f"{self.state.name.lower()}: {'; '.join(filter(None, details))}"


def read_status(job: Job, folder: JobFolder, kaggle: KaggleClient, patience: float) -> SessionStatus:
    """What Kaggle, the heartbeat and the job's repo say together. None of them can tell alone.

    Kaggle first, and the repo last: whatever a session did before it was seen to have ended is then seen too.
    """
    push = folder.last_push(job.kernel)
    kernel = kaggle.state(job.kernel)
    if push is not None and push.version and not (kernel and kernel.is_active):
        # Just after a push, the kernel's own status may still be that of the version before.
        kernel = kaggle.state(f"{job.kernel}/{push.version}") or kernel
    newest = last_beat(job.repo, job.name, patience)
    beat = None if newest and push and newest.started == push.earlier_session else newest
    message = kernel.message if kernel else ""
    state = session_state(kernel, beat, time.time(), (push and push.seconds) or job.session_seconds)
    return SessionStatus(state, job.progress(newest, patience), beat, newest, message)


def session_state(kernel: KernelState | None, beat: Beat | None, now: float, seconds_allowed: float) -> SessionState:
    is_fresh = beat is not None and now - beat.time < _SILENCE_SECONDS
    if kernel is None:
        # The script may have been started by hand, in a notebook.
        return (
            SessionState.NEW
            if beat is None
            else _by_exit_status(beat, SessionState.RUNNING if is_fresh else SessionState.DEAD)
        )
    if kernel.status == "QUEUED":
        return SessionState.QUEUED
    if kernel.is_active:
        return SessionState.STARTING if beat is None else SessionState.RUNNING if is_fresh else SessionState.SILENT
    if kernel.status == "CANCEL_ACKNOWLEDGED" and not _ran_out_of_time(beat, seconds_allowed):
        return SessionState.CANCELLED
    if beat is None:
        return SessionState.FINISHED if kernel.status == "COMPLETE" else SessionState.FAILED
    return _by_exit_status(beat, SessionState.DEAD)


def _ran_out_of_time(beat: Beat | None, seconds_allowed: float) -> bool:
    """Kaggle reports its time cap as a cancel. The heartbeat misses the installing before it, and its last interval."""
    return beat is not None and beat.time - beat.started >= seconds_allowed - assumed_overhead(seconds_allowed)


def _by_exit_status(beat: Beat, without: SessionState) -> SessionState:
    if beat.exit_status is None:
        return without
    return SessionState.FAILED if beat.exit_status else SessionState.FINISHED


class QuotaSpentError(KaggleError):
    """Until the week is over."""


class Driver:
    def __init__(self, folder: JobFolder, sleep: Callable[[float], None] = time.sleep) -> None:
        self._folder, self._sleep = folder, sleep
        self._job = folder.job()
        self._kaggle = KaggleClient()
        self._said: dict[str, str] = {}

    def status(self) -> SessionStatus:
        return read_status(self._job, self._folder, self._kaggle, _PATIENCE_SECONDS)

    def log_tail(self, status: SessionStatus) -> str:
        """A session that failed before its first heartbeat has only Kaggle's log."""
        text = status.beat.log if status.beat else ""
        if status.beat is None and status.state is SessionState.FAILED:
            try:
                text = self._kaggle.log(self._job.kernel)
            except KaggleError as error:
                text = error.cause
        return "".join(f"\n  {line}" for line in text.splitlines()[-_LINES_SHOWN:])

    def push(self, status: SessionStatus) -> None:
        job = self._job
        if status.progress.is_complete:
            announce("Complete", f"{job.repo} has all of the job, so nothing is pushed")
            return
        if status.state.is_active:
            raise InputError(
                f"A session of {job.kernel} is {status.state.name.lower()}, and a second would write to the same repo.",
                f"Wait for it to end, or cancel it at {self._address}.",
            )
        self._require_token_dataset()
        # A push's timeout has to be lower than the cap.
        seconds = min(self._seconds_allowed(status.progress), job.session_seconds, SESSION_CAP_SECONDS - 1)
        earlier = status.newest_beat.started if status.newest_beat else None
        note = LastPush(kernel=job.kernel, version=None, earlier_session=earlier, seconds=seconds)
        with tempfile.TemporaryDirectory() as staging:
            self._folder.stage(Path(staging), seconds)
            try:
                version = self._kaggle.push(Path(staging), seconds)
            except UnreachableError:
                self._folder.note(note)
                raise
        self._folder.note(note.model_copy(update={"version": version}))
        announce("Pushed", f"{self._address}, for at most {format_duration(seconds)}")

    def run(self, until_done: bool) -> None:
        """Follow the session that is under way, or else push one. Leaving this stops no session."""
        before: JobProgress | None = None
        has_watched = False
        while True:
            try:
                status = read_status(self._job, self._folder, self._kaggle, _UNATTENDED_PATIENCE_SECONDS)
                self._say("Session", f"{status.state.name.lower()}: {status.state.value}")
                self._say("Job", f"{self._job.repo}: {status.progress}")
                if status.state.is_active:
                    has_watched = True
                elif status.progress.is_complete:
                    return
                else:
                    if has_watched:
                        self._require_good_end(status, before, until_done)
                        if not until_done:
                            return
                    before, has_watched = None, False
                    self.push(status)
                    before, has_watched = status.progress, True
            except QuotaSpentError as error:
                self._say("Waiting", error.cause)
            except UnreachableError as error:
                log.warning("%s. Trying again in %.0f s.", error.cause.rstrip("."), HEARTBEAT_SECONDS)
            self._sleep(HEARTBEAT_SECONDS)

    @property
    def _address(self) -> str:
        return f"https://www.kaggle.com/code/{self._job.kernel}"

    def _say(self, topic: str, text: str) -> None:
        if self._said.get(topic) != text:
            announce(topic, text)
        self._said[topic] = text

    def _require_good_end(self, status: SessionStatus, before: JobProgress | None, until_done: bool) -> None:
        """A session that died after some progress is what checkpoints are for. Only our own push has a `before`."""
        is_hopeless = status.state is SessionState.CANCELLED or (status.beat and status.beat.exit_status in _HOPELESS)
        if before is not None and status.progress.step <= before.step:
            counts_steps = isinstance(self._job.task, TrainingTask)
            outcome = "The session made no progress" if counts_steps else "The session ended before its job was done"
        elif is_hopeless or not (until_done or status.state is SessionState.FINISHED):
            outcome = "The session did not end well"
        else:
            return
        raise PlimsollError(
            f"{outcome}, so no other is pushed. It is {status}.{self.log_tail(status)}",
            "Correct the cause, render again if the job changes, and run the same command. What is on the Hub is kept.",
        )

    def _require_token_dataset(self) -> None:
        """Kaggle would drop a dataset that it does not know, and start the session all the same."""
        dataset = self._job.token_dataset
        if dataset is not None and (state := self._kaggle.dataset_status(dataset)) != "ready":
            raise InputError(
                f"The session takes its token from the Kaggle dataset {dataset}, which is {state or 'missing'}.",
                f"Run `plimsoll kaggle token --token-dataset {dataset.partition('/')[2]}`.",
            )

    def _seconds_allowed(self, progress: JobProgress) -> float:
        if not self._job.uses_gpus or (quota := self._kaggle.gpu_quota()) is None:
            return math.inf
        limits, work = self._job.limits(math.inf), progress.work
        needed = _SHORTEST_SESSION_SECONDS
        if work is not None:
            rest = limits.overhead_seconds + (work.total_steps - work.step) * work.step_seconds
            needed = min(rest, max(needed, limits.overhead_seconds + work.seconds_at_risk))
        needed = min(needed, limits.session_seconds)
        if quota.seconds_left >= needed:
            return quota.seconds_left
        wanted = f"A session needs {format_duration(needed)} of GPU quota"
        if quota.weekly_seconds < needed:
            raise KaggleError(
                f"{wanted}, and this account has {format_duration(quota.weekly_seconds)} a week.",
                "Verify your phone number with Kaggle, or render with a shorter --session-time.",
            )
        renewal = f" It renews at {quota.renews:%Y-%m-%d %H:%M} UTC." if quota.renews else ""
        raise QuotaSpentError(
            f"{wanted}, and {format_duration(quota.seconds_left)} is left.{renewal}",
            "`plimsoll kaggle run` waits for it.",
        )
