"""Opening text that any editor may have saved."""

import codecs
import logging
from pathlib import Path
from typing import TextIO

from plimsoll.errors import InputError

log = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK_BYTES = 1 << 16


def open_text(path: Path) -> TextIO:
    """Open `path` in the encoding that all of it is valid in, with line ends read as `\\n`."""
    try:
        return path.open(encoding=_encoding(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None


def _encoding(path: Path) -> str:
    declared = _declared_encoding(path)
    bad_line, saw_multibyte = _scan(path, declared)
    if bad_line is None:
        return declared
    # Valid multi-byte UTF-8 beside the bad bytes means a damaged file, which Windows-1252 would garble.
    if declared == "utf-8-sig" and not saw_multibyte and _scan(path, "cp1252")[0] is None:
        log.warning("%s is not UTF-8 (line %d), so it is read as Windows-1252.", path, bad_line)
        return "cp1252"
    name = declared.removesuffix("-sig").upper()
    raise InputError(f"{path}, line {bad_line}: the bytes are not {name} text.", "Save the file as UTF-8 text.")


def _declared_encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[0::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    if head.count(0) > len(head) / 100 or head.startswith((b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd")):
        raise InputError(f"{path} is a binary or compressed file, not text.", "Unpack it, or save it as UTF-8 text.")
    return "utf-8-sig"


def _scan(path: Path, encoding: str) -> tuple[int | None, bool]:
    """The first line that does not decode, if any, and whether any non-ASCII character does."""
    bad_line, line, saw_multibyte = None, 1, False
    # Lone surrogates mark the bad bytes: no valid text decodes to them.
    errors = "surrogateescape" if encoding in ("utf-8-sig", "cp1252") else "strict"
    with path.open(encoding=encoding, errors=errors) as file:
        try:
            while block := file.read(_BLOCK_BYTES):
                if not block.isascii():
                    saw_multibyte = saw_multibyte or not block.encode(errors="ignore").isascii()
                    bad_line = bad_line or _line_of_surrogate(block, line)
                line += block.count("\n")
        except UnicodeError:
            return line, True
    return bad_line, saw_multibyte


def _line_of_surrogate(block: str, first_line: int) -> int | None:
    try:
        block.encode()
    except UnicodeEncodeError as error:
        return first_line + block.count("\n", 0, error.start)
    return None
