"""What a build has seen and how far it has come, on disk, where both are committed together or not at all."""

import sqlite3
from collections import Counter
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from plimsoll.corpus.minhash import MinHasher
from plimsoll.corpus.screen import Findings
from plimsoll.data.encoding.prompts import PromptFormat
from plimsoll.data.shards.mix_manifest import MixShard, PartName, SourceCounts
from plimsoll.storage.files import DamageError

_SCHEMA = """
    PRAGMA cache_size = -32768;
    CREATE TABLE IF NOT EXISTS seen (key BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS signatures (number INTEGER PRIMARY KEY, signature BLOB);
    CREATE TABLE IF NOT EXISTS bands (key BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS bookmark (key TEXT PRIMARY KEY, content TEXT);
"""


class Tally(BaseModel):
    """Of the source that is being read: rows and tokens, by what became of them."""

    read: int = 0
    rows: Counter[str] = Field(default_factory=Counter)
    tokens: Counter[str] = Field(default_factory=Counter)


class Bookmark(BaseModel):
    finished: list[SourceCounts] = Field(default_factory=list)
    tally: Tally = Field(default_factory=Tally)
    shards: dict[PartName, list[MixShard]] = Field(default_factory=dict)
    findings: Findings = Field(default_factory=Findings)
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

    def bookmark(self) -> Bookmark | None:
        """Where to go on from, or `None` if the journal is another build's."""
        stored = self._database.execute("SELECT key, content FROM bookmark").fetchone()
        if stored is None:
            return Bookmark()
        return Bookmark.model_validate_json(stored[1]) if stored[0] == self._key else None

    def commit(self, bookmark: Bookmark) -> None:
        self._database.execute("REPLACE INTO bookmark VALUES (?, ?)", (self._key, bookmark.model_dump_json()))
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
