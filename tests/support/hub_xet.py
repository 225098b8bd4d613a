"""Xet, the Hub's default transport, as far as hf_xet needs it for an upload.

A client sends chunks, packed into *xorbs*, and then a *shard* that says which chunks make up each file. It remembers
what it has sent, and names those chunks in later shards without sending them again.
"""

import io
import struct

import pyarrow

from support.hub_state import Refusal

_RECORD_BYTES = 48
_BOOKEND = b"\xff" * 32
_HAS_VERIFICATION = 1 << 31
_BYTE_GROUPED = 2


class Cas:
    """The content-addressed store behind all repos."""

    def __init__(self):
        self.xorbs, self.files = {}, {}

    def add_xorb(self, name, body):
        self.xorbs[name] = list(_chunks(io.BytesIO(body)))

    def add_shard(self, body):
        records = (body[start : start + _RECORD_BYTES] for start in range(_RECORD_BYTES, len(body), _RECORD_BYTES))
        while not (header := next(records)).startswith(_BOOKEND):
            flags, count = struct.unpack_from("<II", header, 32)
            content = b"".join([self._term(next(records)) for _ in range(count)])
            for _ in range(count if flags & _HAS_VERIFICATION else 0):
                next(records)
            self.files[_name(next(records))] = content

    def _term(self, record):
        start, stop = struct.unpack_from("<II", record, 40)
        if _name(record) not in self.xorbs:
            raise Refusal(400, "The shard names a xorb that does not exist")
        return b"".join(self.xorbs[_name(record)][start:stop])


def _name(record):
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", record))


def _chunks(xorb):
    while (header := xorb.read(8)) and not header.startswith(b"XETBLOB"):
        packed, scheme, size = int.from_bytes(header[1:4], "little"), header[4], int.from_bytes(header[5:], "little")
        chunk = xorb.read(packed)
        if scheme:
            chunk = pyarrow.decompress(chunk, size, "lz4", asbytes=True)
        yield _ungrouped(chunk) if scheme == _BYTE_GROUPED else chunk


def _ungrouped(grouped):
    """Floats compress better with their first bytes together, then their second, and so on."""
    chunk, groups = bytearray(len(grouped)), io.BytesIO(grouped)
    for offset in range(4):
        chunk[offset::4] = groups.read(len(chunk[offset::4]))
    return bytes(chunk)
