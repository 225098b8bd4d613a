"""A data file, wherever it lies: the format that its name stands for, and its bytes, decompressed."""

import bz2
import codecs
import gzip
import hashlib
import itertools
import lzma
import re
import stat
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, BinaryIO, Literal

from plimsoll.config.given_rows import file_of_rows, names_rows
from plimsoll.config.settings import UTF8
from plimsoll.config.text import BLOCK_BYTES
from plimsoll.data.reading.expansion import Stretch, modest
from plimsoll.errors import InputError, first_line
from plimsoll.storage.files import sha256_of

Format = Literal["json", "table", "parquet", "arrow", "excel", "text"]

_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "json": (".jsonl", ".json", ".ndjson", ".jsonlines"),
    "table": (".csv", ".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "excel": (".xlsx", ".xlsm"),
    "text": (".txt", ".text", ".md", ".markdown", ".rst"),
}
_FORMATS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
KNOWN_FORMATS = "JSONL, JSON, CSV, TSV, Excel (.xlsx), Parquet, Arrow, plain text or Markdown"
_SAMPLED_BYTES = 1 << 14

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_ZSTD_MARKS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
# zstd returns all that its input yields at once, so a small input is what bounds the memory.
_ZSTD_INPUT_BYTES = 1 << 10


def suffix_of(path: str) -> str:
    """The file's extension, less that of a compression, and less the `.txt` that Notepad adds to any name."""
    name = PurePosixPath(path.lower())
    inner = PurePosixPath(name.stem).suffix
    return inner if name.suffix in COMPRESSED_SUFFIXES or (name.suffix == ".txt" and inner in _FORMATS) else name.suffix


def stem_of(path: str) -> str:
    """Less the extension that `suffix_of` gives, and all after it."""
    suffix = suffix_of(path)
    return re.sub(rf"{re.escape(suffix)}(\.\w+)?$", "", path, count=1, flags=re.IGNORECASE) if suffix else path


def format_of(path: str) -> Format | None:
    return "json" if names_rows(path) else _FORMATS.get(suffix_of(path))


class DataFile(ABC):
    name: str
    size: int
    identity: Hashable
    """Equal for all the names of one file."""
    is_link: bool = False

    @abstractmethod
    def open(self) -> BinaryIO:
        """For reading at any position."""

    def open_whole(self) -> AbstractContextManager[BinaryIO]:
        """For reading all its rows, out of order. What has a known hash is checked against it by the end."""
        return self.open()

    @abstractmethod
    def digest(self, quickly: bool) -> str:
        """A hash of the content. `quickly` allows one that does not cover every byte."""

    def abandon(self) -> None:  # noqa: B027 (only a file that is far away keeps a reader waiting)
        """From any thread: make a read that is waiting give up."""


@dataclass
class LocalFile(DataFile):
    path: Path

    def __post_init__(self) -> None:
        try:
            status = self.path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.", "Mend the link, or remove it.") from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{self.path} is a pipe or a device, which cannot be read twice.", "Save it as a file.")
        self.name, self.size, self.is_link = str(self.path), status.st_size, self.path.is_symlink()
        # Some network file systems number no files.
        self.identity = (status.st_dev, status.st_ino or self.path.resolve())

    def open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.", "Check its permissions.") from None

    def digest(self, quickly: bool) -> str:
        with self.open() as file:
            if not quickly:
                return sha256_of(self.path)
            head = file.read(_SAMPLED_BYTES)
            file.seek(max(0, self.size - _SAMPLED_BYTES))
            return hashlib.sha256(b"%d %b%b" % (self.size, head, file.read(_SAMPLED_BYTES))).hexdigest()


def given_rows(name: str, cache: Path | None) -> DataFile:
    """The file that holds rows from Python, under their own name."""
    if cache is None or not (path := file_of_rows(name, cache)).is_file():
        raise InputError(
            f"{name} stands for rows that were given in Python, and this machine's cache does not have them.",
            f"Give the same rows again, as `{name.partition('@')[0]}`.",
        )
    file = LocalFile(path)
    file.name = name
    return file


def each_once(files: Iterable[DataFile]) -> list[DataFile]:
    """Each where it first comes, and under its own name if that is among them."""
    found: dict[Hashable, DataFile] = {}
    for file in files:
        if found.setdefault(file.identity, file).is_link and not file.is_link:
            found[file.identity] = file
    return list(found.values())


def encoding_of_old_run(file: DataFile, content: BinaryIO) -> str:
    """What a file was read as before there was --encoding. Only a run that was stored then is read by this.

    A wrong answer cannot change that run unnoticed: a resume compares the hash of its samples with the checkpoint's.
    """
    # A file that is all ASCII is read to its end, which is too dear over a network.
    blocks = itertools.islice(unpacked(content, file.name), None if isinstance(file, LocalFile) else 64)
    head = next(blocks, b"")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return "utf-32" if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else "utf-16"
    for encoding, high_bytes in (("utf-16-le", head[1:4096:2]), ("utf-16-be", head[0:4096:2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    block = next((each for each in itertools.chain([head], blocks) if not each.isascii()), b"")
    text = codecs.getincrementaldecoder(UTF8)("surrogateescape").decode(block)
    invalid = sum("\udc80" <= each <= "\udcff" for each in text)
    return "cp1252" if invalid > 4 * (sum(not each.isascii() for each in text) - invalid) else UTF8


def is_compressed(head: bytes) -> bool:
    return head.startswith((*_ZSTD_MARKS, *_OPENERS))


def unpacked(file: BinaryIO, name: str) -> Iterator[bytes]:
    """In blocks, and decompressed if they begin as a compressed stream does."""
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    opener = next((opener for mark, opener in _OPENERS.items() if head.startswith(mark)), None)
    try:
        blocks = _from_zstd(file) if head.startswith(_ZSTD_MARKS) else _blocks(opener(file) if opener else file)
        yield from modest(_measured(blocks, file, name)) if is_compressed(head) else blocks
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"Cannot read {name}: {first_line(error).rstrip('.')}.", "It looks damaged or cut off: copy it again."
        ) from None


def _measured(blocks: Iterable[bytes], file: BinaryIO, name: str) -> Iterator[Stretch[bytes]]:
    line, position = 1, 0
    for block in blocks:
        before, position = position, file.tell()
        yield Stretch(block, f"{name}, line {line}", position - before, len(block))
        line += block.count(b"\n")


def _blocks(file: IO[bytes], size: int = BLOCK_BYTES) -> Iterator[bytes]:
    return iter(lambda: file.read(size), b"")


def _from_zstd(file: BinaryIO) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a file that is cut off for a whole one."""
    import zstandard

    # `zstd --long` asks for a larger window than the default allows.
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = None
    for block in _blocks(file, _ZSTD_INPUT_BYTES):
        while block:
            frame = frame or decompressor.decompressobj()
            try:
                content = frame.decompress(block)
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from None
            if content:
                yield content
            block, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it ends inside a zstd frame")
