"""`job.json`, which is all that a session needs to know besides the token, and how far a job has got."""

import json
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from plimsoll.checkpoint.run_summary import exported_from
from plimsoll.checkpoint.state import Progress, StoredSettings
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import model_name, resumed_settings
from plimsoll.config.settings import LENGTHS, Settings
from plimsoll.config.units import format_duration
from plimsoll.hub.repo import DEFAULT_PATIENCE_SECONDS
from plimsoll.kaggle.bundle import INPUTS
from plimsoll.kaggle.heartbeat import Beat
from plimsoll.plan.arithmetic import n_steps
from plimsoll.plan.schedule import RunLength
from plimsoll.plan.sessions import RemainingWork, SessionLimits, assumed_overhead, next_stop
from plimsoll.storage.files import DamageError, FileEntry, Frozen, Record, RelativePath
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Stored
from plimsoll.store.layout import PROGRESS, SETTINGS
from plimsoll.store.remote import HubStore

log = logging.getLogger(__name__)

# Few enough to forget an earlier machine, and enough to include the odd validation or save.
_STEPS_TIMED = 200

BUNDLED_MODELS: tuple[str, ...] = ("model", "warmstart_from", "ref_model", "teacher")
"""The settings whose folder, if they name one, goes with the job."""
GPUS = 2
"""Kaggle's T4s come in pairs."""
REHEARSAL_VARIABLE = "PLIMSOLL_REHEARSAL"

Command = list[str]
"""What follows `python`. It runs in the folder that holds the job's inputs."""
PLIMSOLL: Command = ["-m", "plimsoll"]


@dataclass(frozen=True)
class JobProgress:
    is_complete: bool = False
    step: int = 0
    total_steps: int | None = None
    step_seconds: float | None = None
    cadence: int | None = None
    """Steps between pushes. `None` where they go by the clock."""
    clock_seconds: float = math.inf
    """Between the pushes that go by the clock, as all saves are pushed unless there is --push-every-steps."""

    @property
    def work(self) -> RemainingWork | None:
        """What the planner needs, once it is known."""
        if self.total_steps is None or not self.step_seconds:
            return None
        return RemainingWork(self.step, self.total_steps, self.step_seconds, self.cadence or 1)

    def __str__(self) -> str:
        if self.is_complete:
            return f"complete, at step {self.step:,}" if self.step else "complete"
        if (work := self.work) is None:
            return f"step {self.step:,}" if self.step else "nothing is stored yet"
        left = format_duration(max(0, work.total_steps - work.step) * work.step_seconds)
        return f"step {work.step:,} of {work.total_steps:,}; {work.step_seconds:.3g} s a step, so {left} to train"


def before_first_step(settings: Settings) -> JobProgress:
    clock = math.inf if settings.push_every_steps else settings.save_every_sec
    return JobProgress(total_steps=_estimated_steps(settings), cadence=_cadence(settings), clock_seconds=clock)


def read_progress(store: Store[Any], given: Settings) -> JobProgress:
    """Raises if the store cannot be read, or holds another run than `given` describes."""
    for candidate in store.catalogue().candidates():
        try:
            return _at_checkpoint(store, store.stored(candidate.reference), given)
        except DamageError as error:
            log.warning("The plan skips the damaged checkpoint %s/%s: %s.", store.name, candidate.reference.path, error)
    # Whether a run with no intact checkpoint may start afresh is for the trainer to say.
    return before_first_step(given)


def _at_checkpoint(store: Store[Any], checkpoint: Stored, given: Settings) -> JobProgress:
    manifest = checkpoint.manifest
    with tempfile.TemporaryDirectory() as folder:

        def fetch(name: str) -> Path:
            store.copy(f"{checkpoint.path}/{name}", manifest.files[name], Path(folder, name))
            return Path(folder, name)

        stored = StoredSettings.read(fetch(SETTINGS)).settings
        progress = Progress.read(fetch(PROGRESS))
        seconds = _recent_step_seconds(store, checkpoint, Path(folder, "segment"))
    settings, changes = resumed_settings(_with_stored_model_name(given, stored), stored, given.nproc or GPUS)
    found = replace(before_first_step(settings), step=manifest.step, step_seconds=seconds)
    total = found.total_steps if any(change.name in LENGTHS for change in changes) else progress.total_steps
    # A session that died after its last checkpoint still owes `final/`.
    has_ended = manifest.step == total or progress.has_stalled(settings.early_stop)
    is_complete = has_ended and exported_from(store) == checkpoint.manifest_sha256
    return replace(found, total_steps=total, is_complete=is_complete)


def _with_stored_model_name(given: Settings, stored: Mapping[str, Any]) -> Settings:
    """Only a session has the folder of a bundled model. Anywhere else, its name has to do."""
    for setting in BUNDLED_MODELS:
        model, earlier = getattr(given, setting) or "", stored.get(setting) or ""
        if model.startswith(f"{INPUTS}/") and model_name(model) == model_name(earlier):
            given = given.model_copy(update={setting: earlier})
    return given


def _recent_step_seconds(store: Store[Any], checkpoint: Stored, scratch: Path) -> float | None:
    seconds: list[float] = []
    # Lost metrics are no reason to pass over good weights.
    with suppress(DamageError):
        for path, entry in reversed(checkpoint.manifest.metrics.items()):
            if len(seconds) < _STEPS_TIMED:
                store.copy(path, entry, scratch)
                seconds[:0] = [json.loads(line)["seconds"] for line in scratch.read_bytes().splitlines()]
    return statistics.fmean(seconds[-_STEPS_TIMED:]) if seconds else None


def _estimated_steps(settings: Settings) -> int | None:
    """Exact for packed text. Only the trainer, which has the data, can count epochs."""
    step_tokens = settings.batch_tokens or (settings.batch_size or 0) * settings.seq_len
    length = RunLength(settings.max_steps, settings.tokens if step_tokens else None)
    return length.in_steps(lambda tokens: n_steps(tokens, step_tokens), of_epochs=None)


def _cadence(settings: Settings) -> int | None:
    return settings.push_every_steps or settings.save_every_steps


@dataclass(frozen=True)
class SessionResources:
    """The session, as its task sees it."""

    gpus: int
    limits: SessionLimits
    seconds_left: float
    """Until the task should have stopped."""


class CommandTask(Frozen):
    """Work for one session. It is complete once every command has exited with 0."""

    kind: Literal["commands"] = "commands"
    commands: list[Command]
    rendered: float = Field(default_factory=time.time)
    """Each render is a new job, since what the same commands read on the Hub may have changed."""

    def progress(self, repo: str, has_succeeded: bool, patience: float) -> JobProgress:
        return JobProgress(is_complete=has_succeeded)

    def plan(self, progress: JobProgress, resources: SessionResources) -> list[Command]:
        return self.commands


class TrainingTask(Frozen):
    """A run, which each session takes as far as it can."""

    kind: Literal["training"] = "training"
    command: Command
    settings: dict[str, Any]

    def progress(self, repo: str, has_succeeded: bool, patience: float) -> JobProgress:
        return read_progress(HubStore(repo, patience), parse_settings(self.settings))

    def plan(self, progress: JobProgress, resources: SessionResources) -> list[Command]:
        ranks = (
            ["--nproc", str(min(resources.gpus, self.settings.get("nproc") or resources.gpus))]
            if resources.gpus
            else []
        )
        return [[*self.command, *ranks, *stop_flags(progress, resources.limits, resources.seconds_left)]]


class Job(Record):
    id: str
    """A hash of everything else, the code included."""
    kernel: str
    repo: str
    public: bool = False
    """Whether the repo may be public."""
    uses_gpus: bool
    session_seconds: float
    session_steps: int | None
    token_dataset: str | None
    code: str
    """Where the code came from, for the log."""
    inputs: dict[RelativePath, FileEntry]
    task: CommandTask | TrainingTask = Field(discriminator="kind")
    rehearsal: list[Command]
    """What a rehearsal runs in the task's place."""

    @property
    def name(self) -> str:
        return self.kernel.partition("/")[2]

    def limits(self, seconds_allowed: float) -> SessionLimits:
        seconds = min(self.session_seconds, seconds_allowed)
        return SessionLimits(seconds, assumed_overhead(self.session_seconds), self.session_steps)

    def progress(self, beat: Beat | None, patience: float = DEFAULT_PATIENCE_SECONDS) -> JobProgress:
        has_succeeded = beat is not None and beat.job_id == self.id and beat.exit_status == 0
        return self.task.progress(self.repo, has_succeeded, patience)


def stop_flags(progress: JobProgress, limits: SessionLimits, seconds_left: float) -> list[str]:
    """The plan's stop, and a deadline for when the plan is wrong or no step has been timed yet."""
    steps = limits.session_steps
    if (work := progress.work) is not None:
        stop = next_stop(work, limits, limits.session_seconds)
        steps = stop - work.step if work.step < stop < work.total_steps else None
    return [*(["--stop-after-steps", str(steps)] if steps else []), "--max-time", f"{max(1, seconds_left):.0f}s"]
