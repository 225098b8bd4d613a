"""What a store says that it holds: the manifests, the pointer, and the order in which a resume tries checkpoints."""

import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import Field, NonNegativeInt, field_validator
from safetensors import SafetensorError, safe_open

from plimsoll.errors import CheckpointError
from plimsoll.storage.files import DamageError, FileEntry, Frozen, Record, RelativePath, Sha256, sha256_of
from plimsoll.store.layout import CHECKPOINTS, MANIFEST, POINTER, SEGMENT_PATH, slice_key

log = logging.getLogger(__name__)

T = TypeVar("T")


class Slicing(Frozen):
    """How a tensor is spread over files. Many have the same one, which keeps a manifest small on any ranks."""

    shape: tuple[NonNegativeInt, ...]
    slices: tuple[tuple[NonNegativeInt, NonNegativeInt, RelativePath], ...]
    """The start, the stop and the file of each, in order. They count elements in row-major order."""

    @property
    def is_exact(self) -> bool:
        """Each element is in one slice."""
        starts, stops = [start for start, _, _ in self.slices], [stop for _, stop, _ in self.slices]
        return bool(stops) and [*starts, math.prod(self.shape)] == [0, *stops] and stops == sorted(stops)


class Manifest(Record):
    """Format 1 had no slices."""

    format: int = Field(default=2, ge=1)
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
    tensors: dict[str, RelativePath | NonNegativeInt] = Field(default_factory=dict)
    """The file that holds each tensor whole, or else its place in `slicings`."""
    slicings: tuple[Slicing, ...] = ()
    metrics: dict[RelativePath, FileEntry] = Field(default_factory=dict)
    """The segments of metrics.jsonl up to this step, in order, relative to the run's folder."""

    @field_validator("metrics")
    @classmethod
    def _only_segments(cls, metrics: dict[str, FileEntry]) -> dict[str, FileEntry]:
        """These paths are written on a pull and deleted on a prune, so they must not name anything else."""
        if not all(map(SEGMENT_PATH.fullmatch, metrics)):
            raise ValueError("not a segment of the metrics")
        return metrics

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())

    def files_of(self, tensors: Iterable[str]) -> set[str]:
        places = {self.tensors[name] for name in tensors}
        slicings = [self.slicings[place] for place in places if isinstance(place, int)]
        whole = {place for place in places if isinstance(place, str)}
        return whole | {file for slicing in slicings for _, _, file in slicing.slices}

    def require_whole(self) -> None:
        exact = {number for number, slicing in enumerate(self.slicings) if slicing.is_exact}
        for name, place in self.tensors.items():
            if isinstance(place, int) and place not in exact:
                raise DamageError(f"the slices of {name} overlap, leave a gap, or do not make up its shape")
        if not self.files or not self.files_of(self.tensors) <= self.files.keys():
            raise DamageError(f"{MANIFEST} does not list all the checkpoint's files")

    def check_slices(self, folder: Path, tensors: Iterable[str]) -> None:
        """The files' headers must have each slice of these tensors at its length, and all of one in one dtype."""
        sliced = {name: self.slicings[place] for name in tensors if isinstance(place := self.tensors[name], int)}
        try:
            opened = {file: safe_open(folder / file, framework="numpy") for file in self.files_of(sliced)}
            for name, slicing in sliced.items():
                found = [opened[file].get_slice(slice_key(name, start)) for start, _, file in slicing.slices]
                lengths = [[stop - start] for start, stop, _ in slicing.slices]
                if [each.get_shape() for each in found] != lengths or len({each.get_dtype() for each in found}) > 1:
                    raise DamageError(f"the slices of {name} are not as {MANIFEST} has them")
        except SafetensorError as error:
            raise DamageError(f"a slice cannot be read ({error})") from None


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


def verify(folder: Path, manifest_sha256: str | None = None, read_back: Collection[str] = ()) -> Verified:
    """Hash every file of a checkpoint but those that their writers have just `read_back`, or raise `DamageError`."""
    path = folder / MANIFEST
    try:
        actual = sha256_of(path)
    except OSError as error:
        raise DamageError(f"{MANIFEST} cannot be read ({error.strerror})") from None
    if manifest_sha256 not in (None, actual):
        raise DamageError(f"{MANIFEST} does not match its hash in {POINTER}")
    manifest = Manifest.read(path)
    manifest.require_whole()
    for name, entry in manifest.files.items():
        if name not in read_back:
            entry.check(folder / name)
    manifest.check_slices(folder, manifest.tensors)
    return Verified(folder, manifest, actual)


class Reference(Frozen):
    step: int = Field(ge=0)
    path: RelativePath
    manifest_sha256: Sha256


class Pointer(Reference, Record):
    """`latest.json`: the one place that says which checkpoint a run continues from."""

    run_id: str
    writer_id: str
    generation: int = Field(ge=1)
    """Only ever rises, also when a rollback lowers the step."""
    previous: Reference | None

    @property
    def reference(self) -> Reference:
        return Reference(step=self.step, path=self.path, manifest_sha256=self.manifest_sha256)


def unused_path(step: int, is_taken: Callable[[str], bool]) -> str:
    """A redone step gets a new folder: the old one may be all that the pointer has."""
    suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
    return next(path for suffix in suffixes if not is_taken(path := f"{CHECKPOINTS}/step-{step:08d}{suffix}"))


@dataclass(frozen=True)
class Stored:
    """A checkpoint whose manifest can be read. That says nothing of its other files."""

    path: str
    manifest: Manifest
    manifest_sha256: str

    @classmethod
    def parse(cls, path: str, manifest: bytes) -> Self:
        return cls(path, Manifest.parse(manifest, MANIFEST), hashlib.sha256(manifest).hexdigest())

    @property
    def reference(self) -> Reference:
        return Reference(step=self.manifest.step, path=self.path, manifest_sha256=self.manifest_sha256)

    @property
    def files(self) -> dict[str, FileEntry]:
        """By their paths in the run."""
        return {f"{self.path}/{name}": entry for name, entry in self.manifest.files.items()}


@dataclass(frozen=True)
class Candidate:
    where: str
    reference: Reference
    generation: int


@dataclass(frozen=True)
class Catalogue:
    where: str
    holds_a_run: bool
    """False only for a confirmed absence: no pointer, and no folder that was ever a finished checkpoint."""
    pointer: Pointer | None
    """`None` also if it is damaged."""
    checkpoints: Sequence[Stored]
    """Newest first."""

    @property
    def generation(self) -> int:
        """The highest that has been used."""
        used = [each.manifest.generation for each in self.checkpoints]
        return max([*used, self.pointer.generation if self.pointer else 0])

    def run_id(self) -> str | None:
        """Whose store this is: the pointer's word, unless its own checkpoint says otherwise."""
        if self.pointer is not None:
            named = self.find(self.pointer.manifest_sha256)
            return named.manifest.run_id if named else self.pointer.run_id
        run_ids = {each.manifest.run_id for each in self.checkpoints}
        if len(run_ids) > 1:
            raise CheckpointError(
                f"{self.where} has checkpoints of {len(run_ids)} runs, and no readable {POINTER} to choose by.",
                "Give the checkpoint to continue from to --resume, with a new --out.",
            )
        return next(iter(run_ids), None)

    def find(self, manifest_sha256: str) -> Stored | None:
        return next((each for each in self.checkpoints if each.manifest_sha256 == manifest_sha256), None)

    def of_run(self, run_id: str | None) -> list[Stored]:
        return [each for each in self.checkpoints if each.manifest.run_id == run_id]

    def abandoned(self) -> list[str]:
        """Those that the pointer has gone back behind, after a divergence or by --resume, but for milestones."""
        if self.pointer is None:
            return []
        step, generation = self.pointer.step, self.pointer.generation
        older = [each for each in self.checkpoints if each.manifest.generation < generation]
        return [each.path for each in older if each.manifest.step > step and not each.manifest.milestone]

    def candidates(self) -> list[Candidate]:
        """Best first. Nothing beyond the pointer's step is one: it was never verified, or was given up."""
        own, pointer = self.of_run(self.run_id()), self.pointer
        if pointer is None:
            if self.holds_a_run:
                log.warning(
                    "%s/%s is missing or damaged, so the newest intact checkpoint is used.", self.where, POINTER
                )
            return [Candidate(self.where, each.reference, each.manifest.generation) for each in own]
        generations = {each.path: min(each.manifest.generation, pointer.generation) for each in own}
        generations[pointer.path] = pointer.generation
        # The pointer's hashes go before those of the files that are there now.
        references = {each.path: each for each in (pointer, pointer.previous) if each and each.path in generations}
        for each in own:
            if each.manifest.step <= pointer.step:
                references.setdefault(each.path, each.reference)
        return [Candidate(self.where, reference, generations[path]) for path, reference in references.items()]


class GoneError(DamageError):
    """The checkpoint's whole folder is not there."""


class NoneIntactError(CheckpointError):
    """There is a run, and each of its checkpoints is damaged or gone."""


def first_intact(candidates: Iterable[Candidate], obtain: Callable[[Candidate], T], where: str) -> T:
    """What `obtain` gives for the first candidate in which it finds no damage."""
    damage = []
    for candidate in candidates:
        try:
            return obtain(candidate)
        except DamageError as error:
            name = f"{candidate.where}/{candidate.reference.path}"
            damage.append(f"\n  {name}: {error}")
            state = "gone" if isinstance(error, GoneError) else "damaged"
            log.warning("The checkpoint %s is %s: %s. Trying the one before it.", name, state, error)
    raise NoneIntactError(
        f"{where} holds a run, but no checkpoint of it is intact.{''.join(damage)}",
        "Restore a copy of a checkpoint and give it to --resume, or start a new run elsewhere. "
        "If the run was kept on the Hub, give its --hub-repo.",
    )
