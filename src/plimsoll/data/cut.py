"""How a step is executed: dealt to the ranks, and cut into micro-batches. Neither changes its gradient."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from plimsoll.config.settings import Batching
from plimsoll.data.sample import Entry


@dataclass(frozen=True)
class Cost:
    """The multiplications that a sample takes."""

    per_token: int
    per_target: int
    per_pair_of_tokens: int

    def __call__(self, entry: Entry) -> int:
        attention = self.per_pair_of_tokens * entry.length**2 // 2
        return self.per_token * entry.length + self.per_target * entry.targets + attention


def deal(entries: Sequence[Entry], world_size: int, cost: Cost) -> list[list[Entry]]:
    """Each rank's share. The dearest sample left goes to the rank with the least work; every rank computes the same."""
    shares: list[list[Entry]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for entry in sorted(entries, key=cost, reverse=True):
        load, rank = loads[0]
        shares[rank].append(entry)
        heapq.heapreplace(loads, (load + cost(entry), rank))
    return shares


def cut(entries: Sequence[Entry], budget: int, batching: Batching) -> list[list[Entry]]:
    """Micro-batches of at most `budget` positions, each with its longest sample first. A longer sample goes alone."""
    pieces: list[list[Entry]] = []
    with_room: list[tuple[int, int]] = []
    for entry in sorted(entries, key=lambda entry: entry.length, reverse=True):
        # A heap on the room left. When padding, only the newest piece has any: it holds the most similar lengths.
        if with_room and -with_room[0][0] >= _positions_for(entry, pieces[with_room[0][1]], batching):
            room, index = heapq.heappop(with_room)
            room = -room
        else:
            room, index = budget, len(pieces)
            pieces.append([])
            with_room = with_room if batching == "flat" else []
        pieces[index].append(entry)
        heapq.heappush(with_room, (_positions_for(entry, pieces[index], batching) - room, index))
    return pieces


def positions(piece: Sequence[Entry], batching: Batching) -> int:
    """The positions that a micro-batch computes, padding included."""
    return sum(_positions_for(entry, piece, batching) for entry in piece)


def _positions_for(entry: Entry, piece: Sequence[Entry], batching: Batching) -> int:
    return entry.length if batching == "flat" else piece[0].length
