"""A file's bytes in blocks, decompressed if they begin as a compressed stream does."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO

from plimsoll.config.text import BLOCK_BYTES
from plimsoll.errors import InputError, first_line

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_ZSTD_MARKS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
# zstd returns all that its input yields at once, so a small input is what bounds the memory.
_ZSTD_INPUT_BYTES = 1 << 13


def is_compressed(head: bytes) -> bool:
    return head.startswith((*_ZSTD_MARKS, *_OPENERS))


def unpacked(file: BinaryIO, name: str) -> Iterator[bytes]:
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    opener = next((opener for mark, opener in _OPENERS.items() if head.startswith(mark)), None)
    try:
        yield from _from_zstd(file) if head.startswith(_ZSTD_MARKS) else _blocks(opener(file) if opener else file)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"Cannot read {name}: {first_line(error).rstrip('.')}.", "It looks damaged or cut off: copy it again."
        ) from None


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
