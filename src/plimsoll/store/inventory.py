"""What a run's Hub repo holds, as last seen. A push looks again only at its own folders and at the pointer."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from plimsoll.hub.repo import RemoteFile, Repo
from plimsoll.storage.files import DamageError
from plimsoll.store.catalogue import Catalogue, Pointer, Stored
from plimsoll.store.layout import CHECKPOINT_PATH, MANIFEST, POINTER


class Inventory:
    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self.pointer: Pointer | None = None
        self.announced: dict[str, Stored] = {}
        """Every readable manifest, by its folder."""
        self.unfinished: set[str] = set()
        """Those that lack some of their files: an upload, or a pruning, that was cut short."""
        self._pointer_file: RemoteFile | None = None
        self._manifest_files: dict[str, RemoteFile] = {}
        self._listing: dict[str, Mapping[str, RemoteFile]] = {}

    def catalogue(self) -> Catalogue:
        whole = [each for path, each in self.announced.items() if path not in self.unfinished]
        whole.sort(key=lambda each: -each.manifest.generation)
        return Catalogue(self._repo.name, self._pointer_file is not None or bool(whole), self.pointer, whole)

    def files_at(self, revision: str) -> Mapping[str, RemoteFile]:
        if revision not in self._listing:
            self._listing = {revision: self._repo.files(revision)}
        return self._listing[revision]

    def look_at_all(self, revision: str) -> Catalogue:
        """Downloads only the records that have changed since the last look."""
        files = self.files_at(revision)
        self._note_pointer(revision, files.get(POINTER))
        folders = (path.removesuffix(f"/{MANIFEST}") for path in files if path.endswith(f"/{MANIFEST}"))
        for folder in sorted({*self.announced, *filter(CHECKPOINT_PATH.fullmatch, folders)}):
            self._note_folder(revision, folder, files)
        return self.catalogue()

    def look_at_pointer(self, revision: str) -> Pointer | None:
        self._note_pointer(revision, self._repo.find([POINTER], revision).get(POINTER))
        return self.pointer

    def look_at_folder(self, revision: str, folder: str) -> Mapping[str, RemoteFile]:
        files = self._repo.files(revision, folder)
        self._note_folder(revision, folder, files)
        return files

    def expect(self, checkpoints: Iterable[Stored]) -> None:
        """They count as unfinished until a look, or their upload, shows otherwise."""
        for each in checkpoints:
            if each.path not in self.announced:
                self.announced[each.path] = each
                self.unfinished.add(each.path)

    def forget(self, folder: str) -> None:
        self.announced.pop(folder, None)
        self._manifest_files.pop(folder, None)
        self.unfinished.discard(folder)

    def _note_pointer(self, revision: str, file: RemoteFile | None) -> None:
        if file != self._pointer_file:
            pointer = None
            with suppress(DamageError):
                if file is not None:
                    pointer = Pointer.parse(self._repo.read(POINTER, revision, file) or b"", POINTER)
            self.pointer, self._pointer_file = pointer, file

    def _note_folder(self, revision: str, folder: str, files: Mapping[str, RemoteFile]) -> None:
        path = f"{folder}/{MANIFEST}"
        if path not in files or files[path] != self._manifest_files.get(folder):
            self.forget(folder)
            with suppress(DamageError):
                if path in files:
                    self.announced[folder] = Stored.parse(folder, self._repo.read(path, revision, files[path]) or b"")
                    self._manifest_files[folder] = files[path]
        if (stored := self.announced.get(folder)) and not stored.files.keys() <= files.keys():
            self.unfinished.add(folder)
        else:
            self.unfinished.discard(folder)
