"""A data file, wherever it lies, and the formats that its name can stand for."""

import codecs
import hashlib
import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from plimsoll.config.settings import UTF8
from plimsoll.data.reading.unpack import COMPRESSED_SUFFIXES, unpacked
from plimsoll.errors import InputError
from plimsoll.storage.files import sha256_of

Format = Literal["json", "table", "parquet", "arrow", "text"]

_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "json": (".jsonl", ".json", ".ndjson", ".jsonlines"),
    "table": (".csv", ".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".md", ".markdown", ".rst"),
}
_FORMATS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
KNOWN_FORMATS = "JSONL, JSON, CSV, TSV, Parquet, Arrow, plain text or Markdown"
_SAMPLED_BYTES = 1 << 14


def suffix_of(path: str) -> str:
    """The file's extension, less that of a compression, and less the `.txt` that Notepad adds to any name."""
    name = PurePosixPath(path.lower())
    inner = PurePosixPath(name.stem).suffix
    return inner if name.suffix in COMPRESSED_SUFFIXES or (name.suffix == ".txt" and inner in _FORMATS) else name.suffix


def format_of(path: str) -> Format | None:
    return _FORMATS.get(suffix_of(path))


class DataFile(ABC):
    name: str
    size: int

    @abstractmethod
    def open(self) -> BinaryIO:
        """For reading at any position."""

    @abstractmethod
    def digest(self, quickly: bool) -> str:
        """A hash of the content. `quickly` allows one that does not cover every byte."""

    def abandon(self) -> None:  # noqa: B027 (only a file that is far away keeps a reader waiting)
        """From any thread: make a read that is waiting give up."""


@dataclass
class LocalFile(DataFile):
    path: Path

    def __post_init__(self) -> None:
        self.name, self.size = str(self.path), self.path.stat().st_size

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
