"""The records in a checkpoint, beside its tensors."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from plimsoll.config.settings import Batching
from plimsoll.data.sampling.steps import Cursor
from plimsoll.storage.files import Frozen, Record


class Execution(Frozen):
    """How steps are executed. It changes the rounding of a gradient, and never its value."""

    micro_tokens: int
    batching: Batching
    grad_ckpt: bool
    loss_chunk: int


class Ladder(Frozen):
    top: Execution
    """What the probe proved."""
    now: Execution
    """Below `top` after an OOM."""
    quiet_steps: int = 0
    patience: int = 0
    """Quiet steps before the next climb."""
    climbing: bool = False
    """The last move was up, so an OOM now means that it came too soon."""


class Trouble(Frozen):
    """A stretch of skipped or spiking steps."""

    first_step: int
    skip_from: int
    """Where the samples begin that may have caused it."""
    skipped: int = 0
    spiked: int = 0


class Health(Frozen):
    loss_level: float | None = None
    last_step_start: int = 0
    trouble: Trouble | None = None


class Progress(Record):
    total_steps: int
    tokenizer_sha: str
    validation_sha: str | None
    base_revision: str | None = None
    """Under LoRA, that of the frozen weights."""
    ladder: Ladder
    health: Health = Health()
    skipped_steps: int = 0
    oom_retries: int = 0
    seconds: float = 0.0
    """Training time over all starts, which is the clock of --save-every-sec."""
    save_seconds: float | None = None
    loss: float | None = None
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None


class Scaler(Record):
    """fp16's dynamic loss scale, in terms that every engine understands."""

    scale: float = 2.0**16
    steps_since_change: int = 0


class StoredSettings(Record):
    settings: dict[str, Any]


@dataclass(frozen=True)
class Records:
    settings: StoredSettings
    cursor: Cursor
    progress: Progress
    scaler: Scaler

    def write(self, folder: Path) -> None:
        for name, record in vars(self).items():
            (folder / f"{name}.json").write_bytes(record.to_bytes())

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(
            StoredSettings.read(folder / "settings.json"),
            Cursor.read(folder / "cursor.json"),
            Progress.read(folder / "progress.json"),
            Scaler.read(folder / "scaler.json"),
        )


RECORD_FILES = frozenset(f"{field.name}.json" for field in fields(Records))
