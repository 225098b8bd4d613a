"""Reading text that any editor may have saved, in one pass, so that it may also come from a network or an archive."""

import codecs
import functools
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from plimsoll.errors import InputError

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY_MARKS = (b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd", b"%PDF-", b"\xd0\xcf\x11\xe0")
_NOT_ASCII_RUN = re.compile(rb"[\x80-\xff]{4,}")
_SAVE_AS_UTF8 = "Save the file as UTF-8 text."


def open_text(path: Path) -> TextIO:
    """A file that fits in memory, all of which is known to be text."""
    try:
        text = decoded([path.read_bytes()], str(path)).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    if (position := first_bad_byte(text)) is not None:
        line = text.count("\n", 0, position) + 1
        raise InputError(f"{path}, line {line}: the bytes are not UTF-8 text.", _SAVE_AS_UTF8)
    return io.StringIO(text)


def plain_name(name: str) -> str:
    """A name, whatever its case and however its words are joined."""
    return "_".join(name.lower().replace("-", " ").split())


def config_text(path: Path) -> str:
    """Without what copying from a web page adds: a Markdown fence, and no-break spaces before a value."""
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", open_text(path).read())
    return re.sub(r'(?m)^[\w\- \xa0"]*[:=][ \xa0]*', lambda start: start[0].replace("\xa0", " "), text)


def decoded(blocks: Iterable[bytes], name: str) -> TextIO:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with line ends read as `\\n`.

    Damage in UTF-8 comes through as lone surrogates, so that it can be blamed on one row: see `first_bad_byte`.
    """
    raw = _Joined(_as_utf8(iter(blocks), name))
    return io.TextIOWrapper(io.BufferedReader(raw, BLOCK_BYTES), encoding="utf-8-sig", errors="surrogateescape")


def first_bad_byte(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def wide_encoding(head: bytes) -> str | None:
    """The UTF-16 or UTF-32 that a file begins in, if any."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for encoding, high_bytes in (("utf-16-le", head[1:4096:2]), ("utf-16-be", head[0:4096:2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    return None


def _as_utf8(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    head = next(blocks, b"")
    blocks = itertools.chain([head], blocks)
    if encoding := wide_encoding(head):
        yield from _from_wide(blocks, encoding, name)
    elif head.count(0) > max(4, len(head) / 100) or head.startswith(_BINARY_MARKS):
        raise InputError(f"{name} is a binary file, not text.", "Export it as UTF-8 text, JSONL or CSV.")
    else:
        yield from _from_narrow(_ending_in_ascii(blocks), name)


def _from_wide(blocks: Iterable[bytes], encoding: str, name: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in blocks:
            text = decoder.decode(block)
            line += text.count("\n")
            yield text.encode()
        decoder.decode(b"", final=True)
    except UnicodeError:
        raise InputError(f"{name}, from line {line}: the bytes are not {encoding.upper()}.", _SAVE_AS_UTF8) from None


def _from_narrow(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The first block that is not plain ASCII decides between UTF-8 and Windows-1252."""
    line, is_legacy = 1, False
    for block in blocks:
        if not block.isascii():
            valid, invalid = _utf8_evidence(block)
            # A few pairs of Windows-1252, such as the end of „groß“, are valid UTF-8 by chance.
            if not is_legacy and invalid <= 4 * valid:
                yield from itertools.chain([block], blocks)
                return
            block = _from_windows_1252(block, name, line, has_utf8=valid > invalid)
            _warn_once(name)
            is_legacy = True
        line += block.count(b"\n")
        yield block


@functools.cache
def _warn_once(name: str) -> None:
    log.warning("%s is not UTF-8, so it is read as Windows-1252.", name)


def _utf8_evidence(block: bytes) -> tuple[int, int]:
    """How many characters beyond ASCII are valid UTF-8, and how many bytes are not."""
    text = block.decode(errors="ignore")
    return len(text) - len(text.encode("ascii", errors="ignore")), len(block) - len(text.encode())


def _from_windows_1252(block: bytes, name: str, line: int, has_utf8: bool) -> bytes:
    text = block.decode("cp1252", errors="surrogateescape")
    # Western text has its accents one or two at a time. Whole words of them are Cyrillic, Greek or East Asian.
    foreign = (run.start() for run in _NOT_ASCII_RUN.finditer(block) if len(set(run[0])) >= 4)
    position = next(foreign, first_bad_byte(text))
    if position is None and not has_utf8:
        return text.encode()
    line += block.count(b"\n", 0, position or 0)
    raise InputError(f"{name}, from line {line}: the bytes are neither UTF-8 nor Windows-1252.", _SAVE_AS_UTF8)


def _ending_in_ascii(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Half a character at the end of a block would count as evidence against UTF-8."""
    tail = b""
    for block in blocks:
        block = tail + block
        cut = len(block.rstrip(bytes(range(0x80, 0x100)))) or len(block)
        tail = block[cut:]
        yield block[:cut]
    yield tail


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        target = memoryview(buffer)
        count = min(len(target), len(self._rest))
        target[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
