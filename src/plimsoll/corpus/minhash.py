"""Near duplicates: rows whose sets of five-word runs are alike, by MinHash."""

import hashlib
from importlib.metadata import version

import numpy as np

from plimsoll.corpus.words import ngrams, words_of
from plimsoll.errors import missing_extra

_SHINGLE_WORDS = 5
_PERMUTATIONS = 128
# The library makes a table of shingles by permutations.
_SHINGLES_AT_ONCE = 4096
# A false candidate costs only a comparison of signatures, and a missed one is a duplicate kept.
_WEIGHTS_OF_FALSE_AND_MISSED = (0.05, 0.95)


class MinHasher:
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
