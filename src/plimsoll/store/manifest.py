"""A checkpoint's table of contents, and the check of a folder against it."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, field_validator

from plimsoll.store.files import sha256_of
from plimsoll.store.metrics import is_segment
from plimsoll.store.records import DamageError, FileEntry, Record, RelativePath

MANIFEST = "manifest.json"


class Manifest(Record):
    run_id: str
    step: int = Field(ge=0)
    generation: int = Field(default=0, ge=0)
    """That of the pointer which first named this checkpoint. It orders checkpoints where file times cannot."""
    val_loss: float | None = None
    validation_sha: str | None = None
    """Of the held-out samples. Losses on different ones cannot be compared."""
    milestone: bool = False
    """It is never pruned."""
    files: dict[RelativePath, FileEntry] = Field(default_factory=dict)
    tensors: dict[str, RelativePath] = Field(default_factory=dict)
    """The file that holds each tensor."""
    metrics: dict[RelativePath, FileEntry] = Field(default_factory=dict)
    """The segments of metrics.jsonl up to this step, in order, relative to the run's folder."""

    @field_validator("metrics")
    @classmethod
    def _only_segments(cls, metrics: dict[str, FileEntry]) -> dict[str, FileEntry]:
        """These paths are written on a pull and deleted on a prune, so they must not name anything else."""
        if not all(map(is_segment, metrics)):
            raise ValueError("not a segment of the metrics")
        return metrics

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())

    def require_whole(self) -> None:
        if not self.files or not set(self.tensors.values()) <= self.files.keys():
            raise DamageError(f"{MANIFEST} does not list all the checkpoint's files")


@dataclass(frozen=True)
class Verified:
    """A checkpoint whose every byte has just been compared with its manifest. Only `verify` makes one."""

    folder: Path
    manifest: Manifest
    manifest_sha256: str


@dataclass(frozen=True)
class VerifiedOnHub:
    """The same of a checkpoint in a Hub repo. Only `HubStore` makes one."""

    path: str
    manifest: Manifest
    manifest_sha256: str


def verify(folder: Path, manifest_sha256: str | None = None) -> Verified:
    """Hash every file of a checkpoint, or raise `DamageError`."""
    path = folder / MANIFEST
    try:
        actual = sha256_of(path)
    except OSError as error:
        raise DamageError(f"{MANIFEST} cannot be read ({error.strerror})") from None
    if manifest_sha256 not in (None, actual):
        raise DamageError(f"{MANIFEST} is not the one that the pointer names")
    manifest = Manifest.read(path)
    manifest.require_whole()
    for name, entry in manifest.files.items():
        entry.check(folder / name)
    return Verified(folder, manifest, actual)
