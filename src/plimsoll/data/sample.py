"""A sample, and what can be known of one without reading it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from plimsoll.data.rows import IGNORE

Ids = npt.NDArray[np.int32]


@dataclass(frozen=True)
class Sample:
    tokens: Ids
    labels: Ids
    """Unshifted, as in transformers: position `i` is trained to predict `labels[i + 1]`."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> Ids:
        return np.extract(self.labels[1:] != IGNORE, self.labels[1:])

    def part(self, start: int, stop: int) -> "Sample":
        """A copy, so that it does not keep the whole in memory."""
        tokens = self.tokens[start:stop].copy()
        return Sample(tokens, tokens if self.labels is self.tokens else self.labels[start:stop].copy())

    def entry(self, number: int) -> "Entry":
        return Entry(number, len(self), len(self.targets))

    def digest(self) -> bytes:
        return hashlib.sha256(self.tokens.astype("<i4").tobytes() + self.labels[1:].astype("<i4").tobytes()).digest()


class Entry(NamedTuple):
    """A sample's line in the index."""

    number: int
    length: int
    targets: int


def batch_sha(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()
