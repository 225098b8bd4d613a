"""A run's checkpoints in a Hub repo: announce, upload, verify, point, read back, prune."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plimsoll.errors import CheckpointError
from plimsoll.hub.repo import RemoteFile, Repo
from plimsoll.hub.retries import HubError
from plimsoll.hub.upload import Outgoing, VerifyBy, inspect, upload_verified
from plimsoll.storage.files import DamageError, FileEntry
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Catalogue, Pointer, Reference, Stored, Verified, VerifiedOnHub, unused_path
from plimsoll.store.layout import CHECKPOINT_PATH, MANIFEST, POINTER
from plimsoll.store.retention import Retention

COMMITS_PER_PUSH = 4
"""To announce, upload, point and prune."""
_POINTER_TRIES = 3


@dataclass(frozen=True)
class RepoSnapshot:
    revision: str
    files: Mapping[str, RemoteFile]
    catalogue: Catalogue
    unfinished: Sequence[Stored]
    """Manifests that lack some of their files: an upload, or a pruning, that was cut short."""

    @property
    def announced(self) -> list[Stored]:
        return [*self.catalogue.checkpoints, *self.unfinished]

    def has_folder(self, path: str) -> bool:
        return any(name.startswith(f"{path}/") for name in self.files)


class SecondWriterError(CheckpointError):
    """Another process has moved the pointer. Not a `HubError`: waiting will not help."""


class HubStore(Store[VerifiedOnHub]):
    def __init__(self, name: str, patience: float, method: VerifyBy = "download", public: bool = False) -> None:
        super().__init__(name)
        self.repo = Repo(name, patience=patience, public=public)
        self.method = method
        self._records: dict[RemoteFile, bytes] = {}
        self._inherited: Pointer | None = None

    def snapshot(self) -> RepoSnapshot:
        return self.repo.at_head(self._snapshot_at)

    def catalogue(self) -> Catalogue:
        return self.snapshot().catalogue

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

    def verify(self, reference: Reference) -> VerifiedOnHub:
        stored = self.stored(reference)
        _, damage = inspect(self.repo, _files_of(stored), self.method)
        if damage:
            raise DamageError(next(iter(damage.values())))
        return VerifiedOnHub(stored.path, stored.manifest, stored.manifest_sha256)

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
        places = self.repo.at_head(lambda head: self._announce(checkpoints, self._own_snapshot(head)))
        stored, paths = places[-1], [each.path for each in places]
        files = _sources(checkpoints, paths, home)
        passed = upload_verified(self.repo, f"Upload step {stored.manifest.step}", files, verify_by=self.method)
        self._unfit.difference_update(paths)
        self._move_pointer(places, passed, generation, extras)
        return VerifiedOnHub(stored.path, stored.manifest, stored.manifest_sha256)

    def prune(self, proof: VerifiedOnHub, retention: Retention) -> list[Stored]:
        snapshot = self.snapshot()
        pointer = snapshot.catalogue.pointer
        if pointer is None or pointer.manifest_sha256 != proof.manifest_sha256:
            raise self._second_writer(pointer)
        own = [each for each in snapshot.announced if each.manifest.run_id == proof.manifest.run_id]
        # What is newer than the pointer may be on its way up. A milestone is kept even if it has lost files.
        own = [each for each in own if each.manifest.generation <= pointer.generation or each.path in self._unfit]
        self.give_up(each.path for each in own if each in snapshot.unfinished and not each.manifest.milestone)
        doomed = [each for each in self._redundant(own, retention) if each.path != proof.path]
        needed = {name for each in snapshot.announced if each not in doomed for name in each.manifest.metrics}
        files = {path: entry for each in doomed for path, entry in (_files_of(each) | each.manifest.metrics).items()}
        hashes = {path: entry.sha256 for path, entry in files.items() if path not in needed}
        hashes |= {f"{each.path}/{MANIFEST}": each.manifest_sha256 for each in doomed}
        self.destroy(hashes.keys(), hashes.values(), f"Prune to step {pointer.step}")
        self._unfit -= {each.path for each in doomed}
        return doomed

    def destroy(self, paths: Collection[str], hashes: Collection[str], message: str) -> None:
        """Delete `paths`, and free the storage of all `hashes` that no other file has, on any branch or tag."""
        if not hashes:
            return

        def live_hashes(head: str) -> set[str | None]:
            here = {file.sha256 for path, file in self.repo.files(head).items() if path not in paths}
            return here | {file.sha256 for other in self.repo.other_heads() for file in self.repo.files(other).values()}

        # The blobs go first: were the manifests gone, nothing would tell the next attempt whose they are.
        self.repo.purge(set(hashes) - self.repo.at_head(live_hashes))

        def delete(head: str) -> None:
            if present := paths and self.repo.find(paths, head):
                self.repo.commit(message, delete=present, parent=head)

        self.repo.at_head(delete)

    def _announce(self, checkpoints: Sequence[Verified], snapshot: RepoSnapshot) -> list[Stored]:
        """The manifests go first. That reserves the folders, and names the blobs of an upload that is cut short."""
        places = {each.manifest_sha256: each for each in reversed(snapshot.announced)}
        manifests: dict[str, Path] = {}

        def is_taken(path: str) -> bool:
            return snapshot.has_folder(path) or f"{path}/{MANIFEST}" in manifests

        for each in checkpoints:
            if each.manifest_sha256 not in places:
                path = unused_path(each.manifest.step, is_taken)
                places[each.manifest_sha256] = Stored(path, each.manifest, each.manifest_sha256)
                manifests[f"{path}/{MANIFEST}"] = each.folder / MANIFEST
        if manifests:
            self.repo.commit(f"Announce step {checkpoints[-1].manifest.step}", manifests, parent=snapshot.revision)
        return [places[each.manifest_sha256] for each in checkpoints]

    def _move_pointer(
        self, pushed: Sequence[Stored], passed: Mapping[str, RemoteFile], generation: int, extras: Mapping[str, bytes]
    ) -> None:
        stored, paths = pushed[-1], {each.path for each in pushed}

        def swap(head: str) -> bool:
            """True once the pointer reads back as it should."""
            snapshot = self._own_snapshot(head)
            if any(snapshot.files.get(path) != file for path, file in passed.items()):
                raise HubError(f"{self.name}/{stored.path} changed after it was verified.", "Run the command again.")
            old = snapshot.catalogue.pointer
            if old and old.reference == stored.reference:
                self.give_up(snapshot.catalogue.abandoned())
                return True
            previous = None
            if old:
                later = [each for each in snapshot.announced if each.manifest.generation > old.generation]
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

    def _snapshot_at(self, revision: str) -> RepoSnapshot:
        """Downloads only the records that have changed since the last."""
        files = self.repo.files(revision)
        self._records = {file: self._records[file] for file in files.values() if file in self._records}
        pointer, announced = None, []
        for path, file in files.items():
            folder, _, name = path.rpartition("/")
            with suppress(DamageError):
                if path == POINTER:
                    pointer = Pointer.parse(self._record(path, revision, file), POINTER)
                elif name == MANIFEST and CHECKPOINT_PATH.fullmatch(folder):
                    announced.append(Stored.parse(folder, self._record(path, revision, file)))
        announced.sort(key=lambda each: -each.manifest.generation)
        whole = [each for each in announced if all(f"{each.path}/{name}" in files for name in each.manifest.files)]
        catalogue = Catalogue(self.name, POINTER in files or bool(whole), pointer, whole)
        return RepoSnapshot(revision, files, catalogue, [each for each in announced if each not in whole])

    def _record(self, path: str, revision: str, file: RemoteFile) -> bytes:
        if file not in self._records:
            self._records[file] = self.repo.read(path, revision, file) or b""
        return self._records[file]

    def _own_snapshot(self, head: str) -> RepoSnapshot:
        snapshot = self._snapshot_at(head)
        pointer = snapshot.catalogue.pointer
        if pointer is not None and pointer != self._inherited and pointer.writer_id != self._writer_id:
            raise self._second_writer(pointer)
        return snapshot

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


def _files_of(stored: Stored) -> dict[str, FileEntry]:
    return {f"{stored.path}/{name}": entry for name, entry in stored.manifest.files.items()}
