"""A shuffle that is computed, not stored: any position costs the same, and no library's generator is involved."""

import hashlib
from functools import cached_property

import numpy as np
import numpy.typing as npt

ALGORITHM = "feistel8-splitmix64-v1"
_ROUNDS = 8
# With only a few bits a side, a Feistel network reaches few of the possible orders.
_MIN_HALF_BITS = 4

Positions = npt.NDArray[np.uint64]


class Permutation:
    """A bijection of `range(size)`: a Feistel network over a power of four, walked until it lands within `size`."""

    def __init__(self, size: int, key: str) -> None:
        self.size = size
        self._half_bits = np.uint64(max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2))
        self._round_keys = np.frombuffer(hashlib.shake_256(key.encode()).digest(8 * _ROUNDS), dtype="<u8")

    def at(self, positions: npt.ArrayLike) -> list[int]:
        values = self._advance(np.asarray(positions, dtype=np.uint64))
        while (outside := values >= self.size).any():
            values[outside] = self._advance(values[outside])
        return [int(value) for value in values]

    def _advance(self, values: Positions) -> Positions:
        # A size of a few takes a hundred turns through the smallest network, so that one is looked up.
        return self._table[values] if self._half_bits == _MIN_HALF_BITS else self._encrypt(values)

    @cached_property
    def _table(self) -> Positions:
        return self._encrypt(np.arange(4**_MIN_HALF_BITS, dtype=np.uint64))

    def _encrypt(self, values: Positions) -> Positions:
        mask = (np.uint64(1) << self._half_bits) - np.uint64(1)
        left, right = values >> self._half_bits, values & mask
        for key in self._round_keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        encrypted: Positions = (left << self._half_bits) | right
        return encrypted


def epoch_order(size: int, seed: int, epoch: int) -> Permutation:
    return Permutation(size, f"{seed}/{epoch}")


def order_sha(size: int, seed: int) -> str:
    first = epoch_order(size, seed, 0).at(range(min(size, 64)))
    return hashlib.sha256(f"{ALGORITHM} {seed} {size} {first}".encode()).hexdigest()


def _mix(values: Positions) -> Positions:
    """The finaliser of SplitMix64, by which every input bit reaches every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
