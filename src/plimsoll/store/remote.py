"""A run's checkpoints in a Hub repo: announce, upload, verify, point, read back, prune."""

import logging
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plimsoll.errors import CheckpointError
from plimsoll.hub.repo import RemoteFile, Repo
from plimsoll.hub.retries import HubError, StorageFullError
from plimsoll.hub.upload import Outgoing, VerifyBy, inspect, upload_verified
from plimsoll.storage.files import DamageError, FileEntry
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Catalogue, Pointer, Reference, Stored, Verified, VerifiedOnHub, unused_path
from plimsoll.store.inventory import Inventory
from plimsoll.store.layout import CHECKPOINT_PATH, EVENTS, MANIFEST, POINTER
from plimsoll.store.logs import events_in
from plimsoll.store.retention import Retention

log = logging.getLogger(__name__)

COMMITS_PER_PUSH = 4
"""To announce, upload, point and prune."""
_POINTER_TRIES = 3
_WEIGHTS = re.compile(r".*\.safetensors|.*model.*\.bin")


class SecondWriterError(CheckpointError):
    """Another process has moved the pointer. Not a `HubError`: waiting will not help."""


class HubStore(Store[VerifiedOnHub]):
    PLACE = "hub"

    def __init__(self, name: str, patience: float, method: VerifyBy = "download", public: bool = False) -> None:
        super().__init__(name)
        self.repo = Repo(name, patience=patience, public=public)
        self.method = method
        self.inventory = Inventory(self.repo)
        self._is_full = False
        self._inherited: Pointer | None = None

    def catalogue(self) -> Catalogue:
        def look(head: str) -> Catalogue:
            catalogue, files = self.inventory.look_at_all(head), self.inventory.files_at(head)
            # A pointer that is only damaged has checkpoints beside it. Any other `latest.json` is somebody's own.
            is_a_run = catalogue.pointer is not None or any(map(CHECKPOINT_PATH.match, files))
            return catalogue if is_a_run else replace(catalogue, holds_a_run=False)

        return self.repo.at_head(look)

    def top_level(self) -> set[str]:
        return {path for path in self.repo.at_head(self.inventory.files_at) if "/" not in path}

    def holds_a_model(self) -> bool:
        """At its top, where transformers looks."""
        return any(map(_WEIGHTS.fullmatch, self.top_level()))

    def starts(self) -> list[dict[str, Any]]:
        """The `start` lines of the launches that have pushed here."""
        return list(events_in((self.read(EVENTS) or b"").splitlines(), "start"))

    def read(self, path: str) -> bytes | None:
        return self.repo.at_head(lambda head: self.repo.read(path, head))

    def copy(self, path: str, entry: FileEntry, to: Path) -> None:
        # By the branch's name: the hash tells whether it is the right file, and a purge may end any revision.
        self.repo.download(path, self.repo.branch, to, entry)

    def metric_lines(self) -> Iterator[bytes]:
        candidates = self.catalogue().candidates()
        segments = self.stored(candidates[0].reference).manifest.metrics if candidates else {}
        with tempfile.NamedTemporaryFile() as scratch:
            for path, entry in segments.items():
                self.copy(path, entry, Path(scratch.name))
                with Path(scratch.name).open("rb") as lines:
                    yield from lines

    def verify(self, reference: Reference, method: VerifyBy = "download") -> VerifiedOnHub:
        stored = self.stored(reference)
        _, damage = inspect(self.repo, stored.files, method)
        if damage:
            raise DamageError(next(iter(damage.values())))
        return VerifiedOnHub(stored.path, stored.manifest, stored.manifest_sha256)

    def verify_for_pruning(self, reference: Reference) -> VerifiedOnHub:
        """Over its quota the Hub may refuse downloads, and then pruning is the way out."""
        if not self._is_full:
            with suppress(StorageFullError):
                return self.verify(reference)
            log.info("%s refuses downloads, so large files are checked by the Hub's hashes of them.", self.name)
            self._is_full = True
        return self.verify(reference, "metadata")

    def take_over(self) -> Catalogue:
        """Become the run's writer. From now on, a pointer that is neither today's nor ours is a second writer's."""
        catalogue = self.catalogue()
        self._inherited = catalogue.pointer
        self.give_up(catalogue.abandoned())
        return catalogue

    def push(
        self,
        checkpoint: Verified,
        home: Path,
        generation: int,
        extras: Mapping[str, bytes],
        earlier: Sequence[Verified] = (),
    ) -> VerifiedOnHub:
        """Make a checkpoint of the run in `home` the one that the pointer names. Until then the old one stands.

        `earlier` ones go along in the same commits.
        """
        checkpoints = [*earlier, checkpoint]
        places = self.repo.at_head(lambda head: self._announce(checkpoints, head))
        stored, paths = places[-1], [each.path for each in places]
        files = _sources(checkpoints, paths, home)
        passed = upload_verified(self.repo, f"Upload step {stored.manifest.step}", files, verify_by=self.method)
        for path in paths:
            self._unfit.pop(path, None)
        self._move_pointer(places, passed, generation, extras)
        return VerifiedOnHub(stored.path, stored.manifest, stored.manifest_sha256)

    def prune(self, proof: VerifiedOnHub, retention: Retention, home: Path | None = None) -> list[Stored]:
        """`home` is the run's folder, whose events get a line for each."""
        # Memory may say that nothing goes. What does go is decided on a whole listing.
        if self.inventory.announced and not self._doomed(proof, retention):
            return []
        self.catalogue()
        doomed = self._doomed(proof, retention)
        gone = {each.path for each in doomed}
        kept = [each.manifest.metrics for path, each in self.inventory.announced.items() if path not in gone]
        files = {path: entry for each in doomed for path, entry in (each.files | each.manifest.metrics).items()}
        files = {path: files[path] for path in set(files).difference(*kept)}
        # What is there under one of these names with other content is somebody's own.
        unchanged, _ = inspect(self.repo, files, "metadata")
        manifests = {f"{each.path}/{MANIFEST}": each.manifest_sha256 for each in doomed}
        hashes = [*(entry.sha256 for entry in files.values()), *manifests.values()]
        self.destroy({*unchanged, *manifests}, hashes, f"Prune to step {proof.manifest.step}")
        for each in doomed:
            self.inventory.forget(each.path)
            reason = self._unfit.pop(each.path, "superseded")
            if home is not None:
                self._record(home, "prune", each, reason)
        return doomed

    def destroy(self, paths: Collection[str], hashes: Collection[str], message: str) -> None:
        """Delete `paths`, and free the storage of all `hashes` that no other file has, on any branch or tag."""
        if not hashes:
            return

        def live_hashes(head: str) -> set[str | None]:
            here = {file.sha256 for path, file in self.inventory.files_at(head).items() if path not in paths}
            return here | {file.sha256 for other in self.repo.other_heads() for file in self.repo.files(other).values()}

        # The blobs go first: were the manifests gone, nothing would tell the next attempt whose they are.
        self.repo.purge(set(hashes) - self.repo.at_head(live_hashes))

        def delete(head: str) -> None:
            if present := paths and self.repo.find(paths, head):
                self.repo.commit(message, delete=present, parent=head)

        self.repo.at_head(delete)

    def _doomed(self, proof: VerifiedOnHub, retention: Retention) -> list[Stored]:
        pointer, unfinished = self.inventory.pointer, self.inventory.unfinished
        if pointer is None or pointer.manifest_sha256 != proof.manifest_sha256:
            raise self._second_writer(pointer)
        own = [each for each in self.inventory.announced.values() if each.manifest.run_id == proof.manifest.run_id]
        # What is newer than the pointer may be on its way up. A milestone is kept even if it has lost files.
        own = [each for each in own if each.manifest.generation <= pointer.generation or each.path in self._unfit]
        self.give_up((each.path for each in own if each.path in unfinished and not each.manifest.milestone), "damaged")
        return [each for each in self._redundant(own, retention) if each.path != proof.path]

    def _announce(self, checkpoints: Sequence[Verified], head: str) -> list[Stored]:
        """The manifests go first. That reserves the folders, and names the blobs of an upload that is cut short."""
        self._own_pointer(head)
        places: list[Stored] = []
        manifests: dict[str, Path] = {}
        for each in checkpoints:
            path = self._place_of(each, head, reserved=[place.path for place in places])
            places.append(Stored(path, each.manifest, each.manifest_sha256))
            if path not in self.inventory.announced:
                manifests[f"{path}/{MANIFEST}"] = each.folder / MANIFEST
        # Ahead of the commit, which may land even if it fails: the next pruning has to know of them.
        self.inventory.expect(places)
        if manifests:
            self.repo.commit(f"Announce step {checkpoints[-1].manifest.step}", manifests, parent=head)
        return places

    def _place_of(self, checkpoint: Verified, head: str, reserved: Collection[str]) -> str:
        """The folder that has its manifest already, or else a new one."""

        def is_its_own(stored: Stored | None) -> bool:
            return stored is not None and stored.manifest_sha256 == checkpoint.manifest_sha256

        def is_taken(path: str) -> bool:
            has_files = path in reserved or bool(self.inventory.look_at_folder(head, path))
            return has_files and not is_its_own(self.inventory.announced.get(path))

        known = next((path for path, each in self.inventory.announced.items() if is_its_own(each)), None)
        return known if known and not is_taken(known) else unused_path(checkpoint.manifest.step, is_taken)

    def _move_pointer(
        self, pushed: Sequence[Stored], passed: Mapping[str, RemoteFile], generation: int, extras: Mapping[str, bytes]
    ) -> None:
        stored, paths = pushed[-1], {each.path for each in pushed}

        def swap(head: str) -> bool:
            """True once the pointer reads back as it should."""
            old = self._own_pointer(head)
            if self.repo.find(passed.keys(), head) != passed:
                raise HubError(f"{self.name}/{stored.path} changed after it was verified.", "Run the command again.")
            self.inventory.unfinished -= paths
            if old and old.reference == stored.reference:
                self.give_up(self.inventory.catalogue().abandoned())
                return True
            previous = None
            if old:
                announced = self.inventory.announced.values()
                later = [each for each in announced if each.manifest.generation > old.generation]
                # Those were uploaded, but no pointer ever named them.
                self.give_up(each.path for each in later if each.path not in paths)
                previous = None if old.path in self._unfit else old.reference
            pointer = self._pointer_to(stored, max(generation, old.generation + 1 if old else 1), previous)
            self.repo.commit(f"Point to step {pointer.step}", {**extras, POINTER: pointer.to_bytes()}, parent=head)
            return False

        if not any(self.repo.at_head(swap) for _ in range(_POINTER_TRIES + 1)):
            raise HubError(
                f"{self.name}/{POINTER} does not read back as it was written.",
                "Check that the repo's .gitignore does not exclude it, and run the same command again.",
            )

    def _own_pointer(self, head: str) -> Pointer | None:
        pointer = self.inventory.look_at_pointer(head)
        if pointer is not None and pointer != self._inherited and pointer.writer_id != self._writer_id:
            raise self._second_writer(pointer)
        return pointer

    def _second_writer(self, pointer: Pointer | None) -> SecondWriterError:
        moved = f"to step {pointer.step:,}" if pointer else "away"
        return SecondWriterError(
            f"Another process is writing to {self.name}: it has moved {POINTER} {moved}.",
            "Let that one go on. Or stop it, and run this command again to continue from the newer checkpoint.",
        )


def _sources(checkpoints: Sequence[Verified], paths: Sequence[str], home: Path) -> Outgoing:
    sources: dict[str, tuple[Path, FileEntry]] = {}
    for checkpoint, path in zip(checkpoints, paths, strict=True):
        manifest = FileEntry(size=(checkpoint.folder / MANIFEST).stat().st_size, sha256=checkpoint.manifest_sha256)
        entries = checkpoint.manifest.files | {MANIFEST: manifest}
        sources |= {f"{path}/{name}": (checkpoint.folder / name, entry) for name, entry in entries.items()}
    for name, entry in {name: entry for each in checkpoints for name, entry in each.manifest.metrics.items()}.items():
        # Lost history is no reason to withhold good weights.
        with suppress(DamageError):
            entry.check(home / name)
            sources[name] = (home / name, entry)
    return sources
