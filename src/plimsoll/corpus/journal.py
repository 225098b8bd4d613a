"""What a build has seen, exactly and by MinHash, and how far it has come. Both are committed together or not at all."""

import hashlib
import sqlite3
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from plimsoll.corpus.overlap import Overlaps, ngrams, words_of
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.shards.mix_manifest import MixShard, SourceCounts, SplitName
from plimsoll.errors import missing_extra
from plimsoll.storage.files import DamageError

_SHINGLE_WORDS = 5
_PERMUTATIONS = 128
# The library makes a table of shingles by permutations.
_SHINGLES_AT_ONCE = 4096
# A false candidate costs only a comparison of signatures, and a missed one is a duplicate kept.
_WEIGHTS_OF_FALSE_AND_MISSED = (0.05, 0.95)

_SCHEMA = """
    PRAGMA cache_size = -32768;
    CREATE TABLE IF NOT EXISTS seen (key BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS signatures (number INTEGER PRIMARY KEY, signature BLOB);
    CREATE TABLE IF NOT EXISTS bands (key BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS bookmark (key TEXT PRIMARY KEY, content TEXT);
"""


class MinHasher:
    """Near duplicates are rows whose sets of five-word runs are alike."""

    def __init__(self, threshold: float) -> None:
        try:
            from datasketch import MinHash, MinHashLSH
        except ImportError:
            raise missing_extra("Removing near duplicates", "datasketch", "minhash") from None
        self.version = version("datasketch")
        """Its hashes differ from release to release."""
        self._threshold = threshold
        self._empty = MinHash(_PERMUTATIONS, hashfunc=int)
        # Only its choice of bands is used: its index would grow in memory.
        self._bands = MinHashLSH(threshold, _PERMUTATIONS, _WEIGHTS_OF_FALSE_AND_MISSED).hashranges

    def signature(self, text: str) -> bytes | None:
        """`None` for a text without words."""
        words = words_of(text)
        if not len(words):
            return None
        shingles, sketch = ngrams(words, min(_SHINGLE_WORDS, len(words))) >> np.uint64(32), self._empty.copy()
        for start in range(0, len(shingles), _SHINGLES_AT_ONCE):
            sketch.update_batch(shingles[start : start + _SHINGLES_AT_ONCE].tolist())
        return bytes(sketch.hashvalues.astype("<u4"))

    def band_keys(self, signature: bytes) -> list[bytes]:
        """Signatures that are alike have, all but certainly, one of these in common."""
        bands = (bytes([start]) + signature[4 * start : 4 * stop] for start, stop in self._bands)
        return [hashlib.blake2b(band, digest_size=8).digest() for band in bands]

    def are_alike(self, first: bytes, second: bytes) -> bool:
        return bool(np.mean(np.frombuffer(first, "<u4") == np.frombuffer(second, "<u4")) >= self._threshold)


class SourceProgress(BaseModel):
    """Of the source that is being read: rows and tokens, by what became of them."""

    read: int = 0
    last_fate: str = ""
    rows: Counter[str] = Field(default_factory=Counter)
    tokens: Counter[str] = Field(default_factory=Counter)


class BuildState(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    finished: list[SourceCounts] = Field(default_factory=list)
    current: SourceProgress = Field(default_factory=SourceProgress, alias="tally")
    shards: dict[SplitName, list[MixShard]] = Field(default_factory=dict)
    findings: Overlaps = Field(default_factory=Overlaps)
    highest_id: int = 0
    formats: list[PromptFormat] = Field(default_factory=list)
    """Of the first rows of their kind that were kept."""


class Journal:
    def __init__(self, path: Path, key: str) -> None:
        """`key` covers all that decides the build, the release of Plimsoll included, and so this file's format."""
        self._key = key
        self._database = sqlite3.connect(path)
        try:
            self._database.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            self._database.close()
            # An operational error is the disk's, not the file's.
            raise error if isinstance(error, sqlite3.OperationalError) else DamageError(f"{path}: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def state(self) -> BuildState | None:
        """Where to go on from, or `None` if the journal is another build's."""
        stored = self._database.execute("SELECT key, content FROM bookmark").fetchone()
        if stored is None:
            return BuildState()
        return BuildState.model_validate_json(stored[1]) if stored[0] == self._key else None

    def commit(self, state: BuildState) -> None:
        self._database.execute("REPLACE INTO bookmark VALUES (?, ?)", (self._key, state.model_dump_json()))
        self._database.commit()

    def is_new(self, key: bytes) -> bool:
        """From now on it is not."""
        return self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount == 1

    def is_unlike_all(self, signature: bytes, minhasher: MinHasher) -> bool:
        """If it is, later signatures are compared with it too."""
        keys = minhasher.band_keys(signature)
        sharing_a_band = f"SELECT number FROM bands WHERE key IN ({','.join('?' * len(keys))})"
        candidates = self._database.execute(
            f"SELECT signature FROM signatures WHERE number IN ({sharing_a_band})", keys
        )
        if any(minhasher.are_alike(signature, other) for (other,) in candidates.fetchall()):
            return False
        number = self._database.execute("INSERT INTO signatures (signature) VALUES (?)", (signature,)).lastrowid
        self._database.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", [(key, number) for key in keys])
        return True
