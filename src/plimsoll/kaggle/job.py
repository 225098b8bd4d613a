"""`job.json`: all that a session needs to know, besides the token."""

import time
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from plimsoll.config.parsing import parse_settings
from plimsoll.kaggle.heartbeat import Beat
from plimsoll.kaggle.progress import Progress, read_progress
from plimsoll.plan.sessions import Limits, assumed_overhead, next_stop
from plimsoll.storage.files import FileEntry, Frozen, Record, RelativePath
from plimsoll.store.remote import HubStore

GPUS = 2
"""Kaggle's T4s come in pairs."""
REHEARSAL_VARIABLE = "PLIMSOLL_REHEARSAL"

Command = list[str]
"""What follows `python`. It runs in the folder that holds the job's inputs."""
PLIMSOLL: Command = ["-m", "plimsoll"]


@dataclass(frozen=True)
class Venue:
    """The session, as its task sees it."""

    gpus: int
    limits: Limits
    seconds_left: float
    """Until the task should have stopped."""


class Commands(Frozen):
    """Work for one session. It is complete once every command has exited with 0."""

    kind: Literal["commands"] = "commands"
    commands: list[Command]
    rendered: float = Field(default_factory=time.time)
    """Each render is a new job, since what the same commands read on the Hub may have changed."""

    def progress(self, repo: str, has_succeeded: bool, patience: float) -> Progress:
        return Progress(is_complete=has_succeeded)

    def plan(self, progress: Progress, venue: Venue) -> list[Command]:
        return self.commands


class Training(Frozen):
    """A run, which each session takes as far as it can."""

    kind: Literal["training"] = "training"
    command: Command
    settings: dict[str, Any]

    def progress(self, repo: str, has_succeeded: bool, patience: float) -> Progress:
        return read_progress(HubStore(repo, patience), parse_settings(self.settings))

    def plan(self, progress: Progress, venue: Venue) -> list[Command]:
        ranks = ["--nproc", str(min(venue.gpus, self.settings.get("nproc") or venue.gpus))] if venue.gpus else []
        return [[*self.command, *ranks, *stop_flags(progress, venue.limits, venue.seconds_left)]]


class Job(Record):
    id: str
    """A hash of everything else, the code included."""
    kernel: str
    repo: str
    uses_gpus: bool
    session_seconds: float
    session_steps: int | None
    token_dataset: str | None
    code: str
    """Where the code came from, for the log."""
    inputs: dict[RelativePath, FileEntry]
    task: Commands | Training = Field(discriminator="kind")
    rehearsal: list[Command]
    """What a rehearsal runs in the task's place."""

    @property
    def name(self) -> str:
        return self.kernel.partition("/")[2]

    def limits(self, seconds_allowed: float) -> Limits:
        seconds = min(self.session_seconds, seconds_allowed)
        return Limits(seconds, assumed_overhead(self.session_seconds), self.session_steps)

    def progress(self, beat: Beat | None, patience: float) -> Progress:
        has_succeeded = beat is not None and beat.job_id == self.id and beat.exit_status == 0
        return self.task.progress(self.repo, has_succeeded, patience)


def stop_flags(progress: Progress, limits: Limits, seconds_left: float) -> list[str]:
    """The plan's stop, and a deadline for when the plan is wrong or no step has been timed yet."""
    steps = limits.session_steps
    if (work := progress.work) is not None:
        stop = next_stop(work, limits, limits.session_seconds)
        steps = stop - work.step if work.step < stop < work.total_steps else None
    return [*(["--stop-after-steps", str(steps)] if steps else []), "--max-time", f"{max(1, seconds_left):.0f}s"]
