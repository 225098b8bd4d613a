"""The records in a checkpoint, beside its tensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field

from plimsoll.data.sampling.steps import Cursor
from plimsoll.memory.execution import Execution
from plimsoll.storage.files import Frozen, Record
from plimsoll.store.catalogue import Verified
from plimsoll.store.layout import CURSOR, PROGRESS, SCALER, SETTINGS

RECORD_FILES = (SETTINGS, CURSOR, PROGRESS, SCALER)
"""In the order of the fields of `Records`."""
_SCALE_GROWTH_INTERVAL = 2000


class Backoff(Frozen):
    """How far OOMs have lowered the execution, and when it is raised again."""

    top: Execution
    """What the probe proved."""
    now: Execution
    """Below `top` after an OOM."""
    quiet_steps: int = 0
    patience: int = 0
    """Steps without an OOM before the next try at a higher one."""
    climbing: bool = False
    """The last move was up, so an OOM now means that it came too soon."""
    limit_bytes: int | None = None
    world_size: int | None = None
    """What `top` was chosen for. Format 1 has neither."""


class Trouble(Frozen):
    """A stretch of skipped or spiking steps."""

    first_step: int
    skip_from: int
    """Where the samples begin that may have caused it."""
    skipped: int = 0
    overflowed: int = 0
    """Those of the skipped that fp16's loss scale explains: the loss was finite, and the scale could still fall."""
    spiked: int = 0
    ruined_step: int | None = Field(default=None, exclude_if=lambda step: step is None)
    """A launch's last, if its update left weights that are beyond use."""


class Health(Frozen):
    loss_level: float | None = None
    last_step_start: int = 0
    trouble: Trouble | None = None


class Progress(Record):
    """Format 1 had a switch for activation checkpointing, which a resume now chooses anew."""

    model_config = ConfigDict(frozen=False)

    format: Annotated[int, AfterValidator(lambda _: 2)] = 2
    total_steps: int
    tokenizer_sha: str
    validation_sha: str | None
    base_revision: str | None = None
    """Under LoRA, that of the frozen weights."""
    reference_sha: str | None = Field(default=None, exclude_if=lambda sha: sha is None)
    """Of the local files that the reference was loaded from."""
    teacher_revision: str | None = Field(default=None, exclude_if=lambda revision: revision is None)
    backoff: Backoff = Field(alias="ladder")
    health: Health = Health()
    skipped_steps: int = 0
    oom_retries: int = 0
    seconds: float = 0.0
    """Training time over all launches, which is the clock of --save-every-sec."""
    save_seconds: float | None = None
    loss: float | None = None
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    validations_since_best: int = Field(default=0, exclude_if=lambda count: count == 0)
    owes_validation: bool = Field(default=False, exclude_if=lambda owes: not owes)
    """An OOM ended the launch during this step's, so the next launch begins with it."""
    val_reward_accuracy: float | None = Field(default=None, exclude_if=lambda share: share is None)
    expert_shares: list[float] | None = Field(default=None, exclude_if=lambda shares: shares is None)
    """In a mixture, the share of the last step's tokens that each expert got, as a mean over the layers."""

    def has_stalled(self, early_stop: int) -> bool:
        """Whether --early-stop, at this value, ends the run here."""
        return 0 < early_stop <= self.validations_since_best


class Scaler(Record):
    """fp16's dynamic loss scale, in terms that every engine understands."""

    scale: float = 2.0**16
    steps_since_change: int = 0

    def after(self, applied: bool) -> "Scaler":
        """The rule of torch's GradScaler, which itself keeps the scale on the device, and waits for it."""
        if not applied:
            return Scaler(scale=self.scale / 2)
        if self.steps_since_change + 1 == _SCALE_GROWTH_INTERVAL:
            return Scaler(scale=self.scale * 2)
        return Scaler(scale=self.scale, steps_since_change=self.steps_since_change + 1)


@dataclass
class TrainState:
    """Where a run is between two steps. It is the same on every rank: all that changes it has been agreed."""

    cursor: Cursor
    progress: Progress
    val_loss: float | None = None
    """Of the weights as they are now, if they have been validated."""


class StoredSettings(Record):
    settings: dict[str, Any]


@dataclass(frozen=True)
class Records:
    settings: StoredSettings
    cursor: Cursor
    progress: Progress
    scaler: Scaler

    def write(self, folder: Path) -> None:
        for name, record in zip(RECORD_FILES, vars(self).values(), strict=True):
            (folder / name).write_bytes(record.to_bytes())

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(
            StoredSettings.read(folder / SETTINGS),
            Cursor.read(folder / CURSOR),
            Progress.read(folder / PROGRESS),
            Scaler.read(folder / SCALER),
        )


@dataclass(frozen=True)
class Checkpoint:
    """One that a run can go on from."""

    files: Verified
    records: Records
    is_named: bool = False
    """By --resume PATH, so the pointer of the run's folder does not lead to it yet."""
