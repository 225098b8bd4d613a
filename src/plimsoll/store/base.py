"""What a run's folder and a run's Hub repo have in common. They have the same layout."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import ClassVar, Generic, Literal, TypeVar

from plimsoll.storage.files import DamageError, FileEntry
from plimsoll.store.catalogue import Catalogue, Pointer, Reference, Stored
from plimsoll.store.layout import MANIFEST, POINTER
from plimsoll.store.logs import read_events, record_event
from plimsoll.store.retention import Retention

Proof = TypeVar("Proof")
Unfitness = Literal["damaged", "abandoned"]


class Store(ABC, Generic[Proof]):
    PLACE: ClassVar[str]
    """As events.jsonl calls it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._writer_id = uuid.uuid4().hex
        self._unfit: dict[str, Unfitness] = {}
        """Checkpoints that proved damaged, or were given up. They do not count among those that are kept."""

    @abstractmethod
    def catalogue(self) -> Catalogue: ...

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """A small file of the run. `None` is a confirmed absence."""

    @abstractmethod
    def copy(self, path: str, entry: FileEntry, to: Path) -> None:
        """Raises `DamageError` unless what arrives matches `entry`."""

    @abstractmethod
    def metric_lines(self) -> Iterator[bytes]:
        """The lines of metrics.jsonl, in bounded memory."""

    @abstractmethod
    def verify(self, reference: Reference) -> Proof:
        """Compare every byte of a checkpoint with its manifest, or raise `DamageError`."""

    @abstractmethod
    def prune(self, proof: Proof, retention: Retention) -> list[Stored]:
        """Delete what the verified checkpoint makes redundant, and nothing of another run. Returns what went."""

    def verify_for_pruning(self, reference: Reference) -> Proof:
        return self.verify(reference)

    def give_up(self, paths: Iterable[str], reason: Unfitness = "abandoned") -> None:
        self._unfit = dict.fromkeys(paths, reason) | self._unfit

    def remember_unfit(self, home: Path, checkpoints: Iterable[Stored]) -> None:
        """Share with all launches, by the events of the run in `home`, which of `checkpoints` were given up.

        Or a launch that ended before its pruning would leave one of those to take the place of a good one.
        """
        events = [each for each in read_events(home, "give_up") if each.get("place") == self.PLACE]
        reasons = {(each.get("path"), each.get("manifest_sha256")): each.get("reason") for each in events}
        for each in checkpoints:
            reason = reasons.get((each.path, each.manifest_sha256))
            if each.path in self._unfit:
                if reason is None:
                    self._record(home, "give_up", each, self._unfit[each.path])
            elif reason == "abandoned" and not each.manifest.milestone:
                self.give_up([each.path])
            elif reason == "damaged":
                # Somebody may have repaired it.
                try:
                    self.verify(each.reference)
                except DamageError:
                    self.give_up([each.path], "damaged")

    def stored(self, reference: Reference) -> Stored:
        """The manifest that `reference` names, or `DamageError`."""
        content = self.read(f"{reference.path}/{MANIFEST}")
        if content is None:
            raise DamageError(f"{MANIFEST} is missing")
        stored = Stored.parse(reference.path, content)
        if stored.manifest_sha256 != reference.manifest_sha256:
            raise DamageError(f"{MANIFEST} does not match its hash in {POINTER}")
        stored.manifest.require_whole()
        return stored

    def _redundant(self, own: Collection[Stored], retention: Retention) -> list[Stored]:
        kept = retention.survivors({each.path: each.manifest for each in own if each.path not in self._unfit})
        return [each for each in own if each.path not in kept]

    def _record(self, home: Path, event: Literal["give_up", "prune"], stored: Stored, reason: str) -> None:
        facts = {"place": self.PLACE, "path": stored.path, "manifest_sha256": stored.manifest_sha256, "reason": reason}
        record_event(home, event, stored.manifest.step, **facts)

    def _pointer_to(self, stored: Stored, generation: int, previous: Reference | None) -> Pointer:
        return Pointer(
            **stored.reference.model_dump(),
            run_id=stored.manifest.run_id,
            writer_id=self._writer_id,
            generation=generation,
            previous=previous,
        )
