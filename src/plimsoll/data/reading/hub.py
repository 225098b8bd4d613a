"""The files of a data set on the Hub, read over the network as they are needed. None is kept on the disk."""

import hashlib
import io
import math
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, cast

from plimsoll.data.reading.data_files import KNOWN_FORMATS, DataFile
from plimsoll.data.reading.splits import CARD
from plimsoll.errors import InputError
from plimsoll.hub.repo import RemoteFile, Repo
from plimsoll.hub.retries import HubError, MovedError, RepoMissingError
from plimsoll.storage.files import DamageError

_LEAST_FETCH_BYTES = 1 << 19
_MOST_FETCH_BYTES = 1 << 24
_COPY_BLOCK_BYTES = 1 << 23
_RECENT_BLOCKS = 4
_RECENT_BLOCK_BYTES = 1 << 22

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


def hub_files(name: str, revision: str | None, patience: float) -> tuple[dict[str, DataFile], bytes]:
    """All but the hidden ones, by their paths, and the data set's card."""
    repo, commit = Repo(name, "dataset", patience=patience), commit_of(name, revision, patience)
    if (name, commit) not in _listings:
        _listings[name, commit] = repo.files(commit)
    listing = _listings[name, commit]
    with _explaining_damage(name):
        card = repo.read(CARD, commit, listing[CARD]) if CARD in listing else None
    paths = (path for path in listing if not any(part.startswith((".", "__")) for part in path.split("/")))
    return {path: HubFile(name, commit, path, listing[path], patience) for path in paths}, card or b""


@dataclass
class HubFile(DataFile):
    data_set: str
    commit: str
    path: str
    listed: RemoteFile
    patience: float

    def __post_init__(self) -> None:
        self.name, self.size = f"{self.data_set}/{self.path}", self.listed.size
        self.identity = (self.data_set.lower(), self.path)

    @cached_property
    def _repo(self) -> Repo:
        """Made on first use, so that a listing can be passed to another process."""
        return Repo(self.data_set, "dataset", patience=self.patience)

    def open(self) -> BinaryIO:
        if self.listed.sha256 is not None:
            return cast(BinaryIO, _Ranges(self))
        with _explaining_damage(self.data_set):
            return io.BytesIO(self._repo.read(self.path, self.commit, self.listed) or b"")

    @contextmanager
    def open_whole(self) -> Iterator[BinaryIO]:
        if self.listed.sha256 is None:
            yield self.open()
            return
        with tempfile.TemporaryFile() as temporary:
            copy = _Copy(self, temporary)
            yield cast(BinaryIO, copy)
            copy.fill(0, self.size)

    def digest(self, quickly: bool) -> str:
        return self.listed.sha256 or self.listed.blob_id

    def abandon(self) -> None:
        self._repo.abandon()

    def fetch(self, start: int, stop: int) -> bytes:
        with _explaining_damage(self.data_set):
            return self._repo.read_range(self.path, self.commit, start, stop)

    def require_hash(self, sha256: str) -> None:
        if sha256 != self.listed.sha256:
            raise HubError(f"{self.name} does not match its SHA-256.", "Run the same command again.")


class _Remote(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position


class _Ranges(_Remote):
    """Reads further ahead the longer it is read in order. A file that is read from end to end is hashed on the way."""

    def __init__(self, file: HubFile) -> None:
        super().__init__(file)
        self._start = self._in_order = self._hashed = 0
        self._block = b""
        self._digest = hashlib.sha256()
        # The start of each column in a row group is read twice, since it is measured first.
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=_RECENT_BLOCKS)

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
        for start, block in self._recent:
            if 0 <= self._position - start < len(block):
                self._start, self._block = start, block
                return
        follows_on = self._position == self._start + len(self._block)
        self._in_order = self._in_order + len(self._block) if follows_on else 0
        count = min(max(needed, self._in_order // 2, _LEAST_FETCH_BYTES), _MOST_FETCH_BYTES)
        self._block = self._file.fetch(self._position, min(self._position + count, self._file.size))
        self._start = self._position
        if len(self._block) <= _RECENT_BLOCK_BYTES:
            self._recent.append((self._start, self._block))
        if self._start <= self._hashed < self._start + len(self._block):
            self._digest.update(self._block[self._hashed - self._start :])
            self._hashed = self._start + len(self._block)
            if self._hashed == self._file.size:
                self._file.require_hash(self._digest.hexdigest())


class _Copy(_Remote):
    """Keeps what it has fetched, so that the bytes that are hashed are those that were read, in whatever order."""

    def __init__(self, file: HubFile, temporary: io.BufferedRandom) -> None:
        super().__init__(file)
        self._temporary = temporary
        self._missing = set(range(math.ceil(file.size / _COPY_BLOCK_BYTES)))

    def readinto(self, buffer: Any) -> int:
        self.fill(self._position, self._position + len(buffer))
        self._temporary.seek(self._position)
        count = self._temporary.readinto(buffer)
        self._position += count
        return count

    def fill(self, start: int, stop: int) -> None:
        wanted = range(start // _COPY_BLOCK_BYTES, math.ceil(stop / _COPY_BLOCK_BYTES))
        for number in filter(self._missing.__contains__, wanted):
            first = number * _COPY_BLOCK_BYTES
            self._store(first, self._file.fetch(first, min(first + _COPY_BLOCK_BYTES, self._file.size)))
            self._missing.remove(number)
            if not self._missing:
                self._temporary.seek(0)
                self._file.require_hash(hashlib.file_digest(self._temporary, "sha256").hexdigest())

    def _store(self, position: int, block: bytes) -> None:
        try:
            self._temporary.seek(position)
            self._temporary.write(block)
            self._temporary.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep {self._file.name} in {tempfile.gettempdir()} while it is read: {error.strerror}.",
                "Make room there, or set TMPDIR.",
            ) from None


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise HubError(f"Cannot read {name}: {error}.", "Run the same command again.") from None
