"""A run's repo at one revision: its files, its pointer and its checkpoints."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from plimsoll.store.catalogue import CHECKPOINT_PATH, Catalogue, Stored
from plimsoll.store.hub.repo import RemoteFile, Repo
from plimsoll.store.manifest import MANIFEST
from plimsoll.store.pointer import POINTER, Pointer
from plimsoll.store.records import DamageError


@dataclass(frozen=True)
class Snapshot:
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


class Snapshots:
    """Takes snapshots, and downloads only the records that have changed since the last."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._records: dict[RemoteFile, bytes] = {}

    def at(self, revision: str) -> Snapshot:
        files = self._repo.files(revision)
        self._records = {file: self._records[file] for file in files.values() if file in self._records}
        pointer, announced = None, []
        for path, file in files.items():
            folder, _, name = path.rpartition("/")
            with suppress(DamageError):
                if path == POINTER:
                    pointer = Pointer.parse(self._read(path, revision, file), POINTER)
                elif name == MANIFEST and CHECKPOINT_PATH.fullmatch(folder):
                    announced.append(Stored.parse(folder, self._read(path, revision, file)))
        announced.sort(key=lambda each: -each.manifest.generation)
        whole = [each for each in announced if all(f"{each.path}/{name}" in files for name in each.manifest.files)]
        catalogue = Catalogue(self._repo.name, POINTER in files or bool(whole), pointer, whole)
        return Snapshot(revision, files, catalogue, [each for each in announced if each not in whole])

    def _read(self, path: str, revision: str, file: RemoteFile) -> bytes:
        if file not in self._records:
            self._records[file] = self._repo.read(path, revision, file) or b""
        return self._records[file]
