"""The files of a data set on the Hub, read over the network as they are needed. None is kept on the disk."""

import hashlib
import io
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, cast

from plimsoll.config.units import counted
from plimsoll.data.reading.data_files import KNOWN_FORMATS, DataFile, format_of
from plimsoll.data.reading.splits import CARD, choose_files
from plimsoll.errors import InputError
from plimsoll.hub.repo import RemoteFile, Repo
from plimsoll.hub.retries import HubError, MovedError, RepoMissingError
from plimsoll.storage.files import DamageError

log = logging.getLogger(__name__)

_LEAST_FETCH_BYTES = 1 << 19
_MOST_FETCH_BYTES = 1 << 24

_listings: dict[tuple[str, str], dict[str, RemoteFile]] = {}
"""By repo and commit, whose files never change. A large corpus takes a minute to list."""


def commit_of(name: str, revision: str | None, patience: float) -> str:
    try:
        return Repo(name, "dataset", revision or "main", patience=patience).head()
    except RepoMissingError:
        raise InputError(
            f"{name} is not a path here, nor a data set on the Hub that can be read.",
            f"Give {KNOWN_FORMATS} files, or check the name. A private or gated data set needs HF_TOKEN.",
        ) from None
    except MovedError:
        raise InputError(f"{name} has no revision {revision}.", "Give --data-revision a branch or a commit.") from None


def hub_files(
    name: str, config: str | None, split: str | None, revision: str | None, patience: float
) -> list[DataFile]:
    repo, commit = Repo(name, "dataset", patience=patience), commit_of(name, revision, patience)
    if (name, commit) not in _listings:
        _listings[name, commit] = repo.files(commit)
    listing = _listings[name, commit]
    with _explaining_damage(name):
        card = repo.read(CARD, commit, listing[CARD]) if CARD in listing else None
    paths = choose_files(name, listing, card or b"", config, split or "train")
    # As on the Hub itself, a data set has one format, and a stray requirements.txt is no part of it.
    [(commonest, _)] = Counter(map(format_of, paths)).most_common(1)
    if others := [path for path in paths if format_of(path) != commonest]:
        count = counted(len(others), "file")
        log.warning("%s: passing over %s not in its commonest format, such as %s.", name, count, others[0])
    return [HubFile(name, commit, path, listing[path], patience) for path in paths if format_of(path) == commonest]


@dataclass
class HubFile(DataFile):
    data_set: str
    commit: str
    path: str
    listed: RemoteFile
    patience: float

    def __post_init__(self) -> None:
        self.name, self.size = f"{self.data_set}/{self.path}", self.listed.size

    @cached_property
    def _repo(self) -> Repo:
        """Made on first use, so that a listing can be passed to another process."""
        return Repo(self.data_set, "dataset", patience=self.patience)

    def open(self) -> BinaryIO:
        if self.listed.sha256 is not None:
            return cast(BinaryIO, _Ranges(self, self.listed.sha256))
        with _explaining_damage(self.data_set):
            return io.BytesIO(self._repo.read(self.path, self.commit, self.listed) or b"")

    def digest(self, quickly: bool) -> str:
        return self.listed.sha256 or self.listed.blob_id

    def abandon(self) -> None:
        self._repo.abandon()

    def fetch(self, start: int, stop: int) -> bytes:
        with _explaining_damage(self.data_set):
            return self._repo.read_range(self.path, self.commit, start, stop)


class _Ranges(io.RawIOBase):
    """Reads further ahead the longer it is read in order. A file that is read from end to end is hashed on the way."""

    def __init__(self, file: HubFile, sha256: str) -> None:
        self._file, self._sha256 = file, sha256
        self._position = self._start = self._in_order = self._hashed = 0
        self._block = b""
        self._digest = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, first = memoryview(buffer), self._position
        stop = min(first + len(target), self._file.size)
        while self._position < stop:
            if not 0 <= self._position - self._start < len(self._block):
                self._fetch(stop - self._position)
            piece = self._block[self._position - self._start : stop - self._start]
            target[self._position - first :][: len(piece)] = piece
            self._position += len(piece)
        return self._position - first

    def _fetch(self, needed: int) -> None:
        follows_on = self._position == self._start + len(self._block)
        self._in_order = self._in_order + len(self._block) if follows_on else 0
        count = min(max(needed, self._in_order // 2, _LEAST_FETCH_BYTES), _MOST_FETCH_BYTES)
        self._block = self._file.fetch(self._position, min(self._position + count, self._file.size))
        self._start = self._position
        if self._start <= self._hashed < self._start + len(self._block):
            self._digest.update(self._block[self._hashed - self._start :])
            self._hashed = self._start + len(self._block)
            if self._hashed == self._file.size and self._digest.hexdigest() != self._sha256:
                raise HubError(f"{self._file.name} does not match its SHA-256.", "Run the same command again.")


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise HubError(f"Cannot read {name}: {error}.", "Run the same command again.") from None
