"""The limit on how much content a few bytes of a file may stand for, be it by compression or by repeating a value."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from plimsoll.errors import InputError

T = TypeVar("T")

# Text shrinks to a third or a tenth, and rows that a template has filled in to about a hundredth.
MOST_TIMES = 500
FREE_BYTES = 64 << 20
"""So much may come from any number of bytes."""


class Stretch(NamedTuple, Generic[T]):
    content: T
    place: object
    stored: int
    expanded: int


def require_modest(place: object, stored: int, expanded: int) -> None:
    if expanded > max(FREE_BYTES, MOST_TIMES * stored):
        raise InputError(
            f"{place}: from here the file expands to more than {MOST_TIMES} times its size.",
            "Check that it is the right file. If it is, save it as JSONL, CSV or text, without compression.",
        )


def modest(stretches: Iterable[Stretch[T]]) -> Iterator[T]:
    """Their contents. What expands too much is held back until the bytes after it make up for that, or is refused.

    So a refusal does not wait for any of it to be tokenized.
    """
    held: list[Stretch[T]] = []
    stored = expanded = 0
    for stretch in stretches:
        held.append(stretch)
        stored, expanded = stored + stretch.stored, expanded + stretch.expanded
        require_modest(held[0].place, stored, expanded)
        if expanded <= MOST_TIMES * stored:
            yield from (each.content for each in held)
            held, stored, expanded = [], 0, 0
    yield from (each.content for each in held)
