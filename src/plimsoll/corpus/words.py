"""Text as hashed words and n-grams, blind to case, accents, punctuation and spacing."""

import hashlib
import re
import unicodedata
import zlib

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

Hashes = npt.NDArray[np.uint64]

NGRAM = 13
"""The words in a row that text must share with a benchmark in order to overlap with it."""

_ACCENTS = re.compile("[\u0300-\u036f]")
# Chinese and Japanese put no spaces between words, so there each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[^\\W_{_UNSPACED}]+|[{_UNSPACED}]")
_MULTIPLIERS = np.frombuffer(hashlib.shake_256(b"n-gram").digest(8 * 32), dtype="<u8") | np.uint64(1)


def words_of(text: str) -> Hashes:
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return np.array([zlib.crc32(word.encode()) for word in _WORD.findall(text.casefold())], dtype=np.uint64)


def ngrams(words: Hashes, n: int) -> Hashes:
    """A 64-bit hash of each run of `n` words."""
    if len(words) < n:
        return words[:0]
    hashes: Hashes = sliding_window_view(words, n) @ _MULTIPLIERS[:n]
    return hashes
