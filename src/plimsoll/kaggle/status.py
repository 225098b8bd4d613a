"""What Kaggle, the heartbeat and the job's repo say together. None of them can tell alone."""

import time
from dataclasses import dataclass
from enum import Enum

from plimsoll.config.units import format_duration
from plimsoll.kaggle.client import Kaggle, KernelState
from plimsoll.kaggle.folder import JobFolder
from plimsoll.kaggle.heartbeat import INTERVAL_SECONDS, Beat, last_beat
from plimsoll.kaggle.job import Job
from plimsoll.kaggle.progress import Progress
from plimsoll.plan.sessions import assumed_overhead

_SILENCE_SECONDS = 5 * INTERVAL_SECONDS


class State(Enum):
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
        return self in (State.QUEUED, State.STARTING, State.RUNNING, State.SILENT)


@dataclass(frozen=True)
class Status:
    state: State
    progress: Progress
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


def look(job: Job, folder: JobFolder, kaggle: Kaggle, patience: float) -> Status:
    """Kaggle first, and the repo last: whatever a session did before it was seen to have ended is then seen too."""
    push = folder.last_push(job.kernel)
    kernel = kaggle.state(job.kernel)
    if push is not None and push.version and not (kernel and kernel.is_active):
        # Just after a push, the kernel's own status may still be that of the version before.
        kernel = kaggle.state(f"{job.kernel}/{push.version}") or kernel
    newest = last_beat(job.repo, job.name, patience)
    beat = None if newest and push and newest.started == push.earlier_session else newest
    message = kernel.message if kernel else ""
    state = judge(kernel, beat, time.time(), (push and push.seconds) or job.session_seconds)
    return Status(state, job.progress(newest, patience), beat, newest, message)


def judge(kernel: KernelState | None, beat: Beat | None, now: float, seconds_allowed: float) -> State:
    is_fresh = beat is not None and now - beat.time < _SILENCE_SECONDS
    if kernel is None:
        # The script may have been started by hand, in a notebook.
        return State.NEW if beat is None else _by_last_words(beat, State.RUNNING if is_fresh else State.DEAD)
    if kernel.status == "QUEUED":
        return State.QUEUED
    if kernel.is_active:
        return State.STARTING if beat is None else State.RUNNING if is_fresh else State.SILENT
    if kernel.status == "CANCEL_ACKNOWLEDGED" and not _ran_out_of_time(beat, seconds_allowed):
        return State.CANCELLED
    if beat is None:
        return State.FINISHED if kernel.status == "COMPLETE" else State.FAILED
    return _by_last_words(beat, State.DEAD)


def _ran_out_of_time(beat: Beat | None, seconds_allowed: float) -> bool:
    """Kaggle reports its time cap as a cancel. The heartbeat misses the installing before it, and its last interval."""
    return beat is not None and beat.time - beat.started >= seconds_allowed - assumed_overhead(seconds_allowed)


def _by_last_words(beat: Beat, without: State) -> State:
    if beat.exit_status is None:
        return without
    return State.FAILED if beat.exit_status else State.FINISHED
