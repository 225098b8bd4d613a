"""Turning bytes into text, in the encoding that the user has named. Nothing is guessed."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from plimsoll.config.settings import UTF8
from plimsoll.errors import InputError

BLOCK_BYTES = 1 << 16
_NAME_THE_ENCODING = (
    "Save it as UTF-8, or give --encoding NAME, such as cp1252, cp1250, cp1254 or utf-16. The flag applies to the data "
    "as well as to a config, so check the accents with `plimsoll preview`."
)
_CHECK_THE_ENCODING = (
    "Correct --encoding, or convert the files to UTF-8, which needs no flag. It applies to all the data."
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_BINARY_MARKS = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"%PDF-", b"\xd0\xcf\x11\xe0")


class EncodingError(InputError):
    """Bytes are not text in the encoding that they were read in."""


def decode(content: bytes, name: str, encoding: str = UTF8) -> str:
    """Less a byte-order mark, and with line ends as they are."""
    return "".join(_pieces(unless_utf_8([content], name, encoding), name, encoding, "strict", 0)).removeprefix("\ufeff")


def text_stream(
    blocks: Iterable[bytes], name: str, encoding: str = UTF8, errors: str = "strict", start: int = 0
) -> TextIO:
    """Read in one pass, so that it may come from a pipe, a network or an archive. Line ends are read as `\\n`.

    `start` is how many bytes of the file come before `blocks`.
    """
    # By way of UTF-8, since a TextIOWrapper that decoded the blocks itself could not say where it had failed.
    raw = _Joined(piece.encode(errors="surrogatepass") for piece in _pieces(blocks, name, encoding, errors, start))
    return io.TextIOWrapper(io.BufferedReader(raw, BLOCK_BYTES), encoding="utf-8-sig", errors="surrogatepass")


def unless_utf_8(blocks: Iterable[bytes], name: str, encoding: str) -> Iterator[bytes]:
    """Most encodings decode UTF-8 without an error, into nonsense. Their own text is next to never valid UTF-8."""
    blocks, decoder = iter(blocks), codecs.getincrementaldecoder(UTF8)()
    is_wide = encoding.startswith(("utf-16-", "utf-32-"))
    for block in () if encoding.startswith(UTF8) else blocks:
        try:
            text = decoder.decode(block)
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text or block.startswith(codecs.BOM_UTF8):
            yield block
            break
        if not text.isascii() or (is_wide and "\n" in text):
            raise EncodingError(f"{name} is UTF-8 text, which {encoding.upper()} would garble.", _CHECK_THE_ENCODING)
        yield block
    yield from blocks


def _pieces(blocks: Iterable[bytes], name: str, encoding: str, errors: str, start: int) -> Iterator[str]:
    decoder, line, offset = codecs.getincrementaldecoder(encoding)(errors), 1, start
    for block in itertools.chain(filter(None, blocks), [b""]):
        if not offset and block.startswith(_BINARY_MARKS):
            raise InputError(f"{name} is a binary file, not text.", "Export it as UTF-8 text, JSONL or CSV.")
        is_marked = block.startswith(codecs.BOM_UTF8 if encoding.startswith("utf-") else _BYTE_ORDER_MARKS)
        if not offset and is_marked and not encoding.startswith(UTF8):
            # It would be decoded, into nonsense.
            raise _not_text(name, 1, 0, encoding, ": it begins with the byte-order mark of UTF-8 or UTF-16")
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            # The error's bytes end where the block does. UTF-16 that lacks its mark fails at no particular one.
            good = len(block) - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
            line += _lines_within(block[: max(0, good)], decoder)
            raise _not_text(name, line, offset + good, encoding) from None
        # UTF-16 with no mark is valid UTF-8, in which up to every other character is a NUL. Text may have a stray one.
        if not offset and text.count("\0") > min(len(text) / 4, max(4, len(text) / 100)):
            line += text.count("\n", 0, text.index("\0"))
            raise _not_text(name, line, block.find(0), encoding, ": it is full of NUL bytes")
        line, offset = line + text.count("\n"), offset + len(block)
        yield text


def _lines_within(content: bytes, decoder: codecs.IncrementalDecoder) -> int:
    try:
        return decoder.decode(content).count("\n")
    except UnicodeError:
        return 0


def _not_text(name: str, line: int, offset: int, encoding: str, why: str = "") -> EncodingError:
    cause = f"{name}, line {line}, byte {offset + 1}: this is not {encoding.upper()} text{why}."
    return EncodingError(cause, _NAME_THE_ENCODING if encoding == UTF8 else _CHECK_THE_ENCODING)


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
