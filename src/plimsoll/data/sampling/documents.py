"""The documents of a corpus, and which of them are held out. Copies are told by a 64-bit key: a hash of the tokens.

Memory grows with what is held out, and not with the corpus.
"""

import hashlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from plimsoll.data.sampling.steps import Permutation
from plimsoll.data.shards.corpus import Corpus, Ids, Numbers
from plimsoll.data.shards.writer import int32_bytes
from plimsoll.errors import InputError

LONGEST_DOCUMENT = 1 << 20
"""In tokens. A text that is longer than any book is a collection, and too much to hold out whole."""

_SLAB = 1 << 16
# Drawn beyond those that are wanted, in case some have to be passed over.
_SPARE = 64

_LINE = np.dtype([("number", "<i8"), ("start", "<i8"), ("length", "<i8"), ("key", "<u8"), ("rows", "<i8")])
Documents = npt.NDArray[Any]
"""A `Document` in each line, in the order of the corpus."""


class Document(NamedTuple):
    number: int
    """Of its first row."""
    start: int
    length: int
    key: int
    rows: int


class HeldOut(NamedTuple):
    spans: Documents
    ends: int = 0
    """How many of them are only the end of a document."""


def key_of(tokens: Ids) -> int:
    return int.from_bytes(hashlib.sha256(int32_bytes(tokens)).digest()[:8])


def documents_of(
    corpus: Corpus, eos: int | None = None, joins_rounds: bool = False, by_prompt: bool = False
) -> Iterator[Document]:
    """Each row is one. But a long text is stored in pieces, and given `eos`, it goes on up to that which ends so.

    With `joins_rounds` the samples of a chat are one too, whose key is that of the first. With `by_prompt`, those
    that have one prompt are copies.
    """
    digest, first, rows, start, stop, is_open = hashlib.sha256(), 0, 0, 0, 0, True
    for row in corpus.scan():
        is_round = joins_rounds and row.is_round
        if not (is_open or is_round):
            yield Document(first, start, stop - start, int.from_bytes(digest.digest()[:8]), rows)
            digest, first, rows, start = hashlib.sha256(), first + rows, 0, stop
        if not (is_round and rows):
            digest.update(int32_bytes(row.prompt if by_prompt else row.tokens))
        rows, stop = rows + 1, stop + len(row.tokens)
        is_open = eos is not None and row.is_plain and row.tokens[-1] != eos
    if rows:
        yield Document(first, start, stop - start, int.from_bytes(digest.digest()[:8]), rows)


def held_out_order(size: int) -> Permutation:
    """No seed is involved, so runs on one file are comparable."""
    return Permutation(size, "held out")


def copies_in(training: Corpus, validation: Corpus, eos: int | None) -> Documents | None:
    """The documents of `training` that `validation` has too. `None` if neither has one that the other lacks."""
    keys = {document.key for document in documents_of(validation, eos)}
    has_others = False

    def copies() -> Iterator[Document]:
        nonlocal has_others
        for document in documents_of(training, eos):
            if document.key in keys:
                yield document
            else:
                has_others = True

    found = np.fromiter(copies(), _LINE)
    return found if has_others or len(np.unique(found["key"])) < len(keys) else None


def only_copies(name: str) -> InputError:
    return InputError(
        f"Every row of {name} is in the validation data too, so none is left to train on.",
        "Give --val-data that has other rows, or use --val-frac. If --data and --val-data are swapped, swap them back.",
    )


def choose(corpus: Corpus, share: float, eos: int | None, by_prompt: bool = False) -> HeldOut:
    """Whole documents with their copies. Packed text gives the ends of those that cannot be held out whole."""
    table = _on_disk(documents_of(corpus, eos, joins_rounds=True, by_prompt=by_prompt))
    longest = LONGEST_DOCUMENT if corpus.packed else corpus.tokens
    keys = _drawn_keys(table, share, longest, corpus.tokens)
    whole = _select(table, lambda slab: _find(slab["key"], keys) >= 0)
    if not corpus.packed:
        return HeldOut(whole)
    ends = _select(table, lambda slab: slab["length"] > longest)
    if not len(whole) + len(ends):
        ends = np.array(table)
    lengths = np.minimum(np.maximum(2, np.round(share * ends["length"])), ends["length"]).astype(np.int64)
    ends["start"] += ends["length"] - lengths
    ends["length"] = lengths
    return HeldOut(np.sort(np.concatenate([whole, ends]), order="number"), len(ends))


def _drawn_keys(table: Documents, share: float, longest: int, tokens: int) -> npt.NDArray[np.uint64]:
    """Sorted. A document that is over half of the data, with its copies, is never drawn."""
    room = max(1, round(share * len(table)))
    drawn = table[held_out_order(len(table)).array_at(np.arange(min(room + _SPARE, len(table))))]
    keys, first = np.unique(drawn["key"], return_index=True)
    copies, lengths = np.zeros(len(keys), np.int64), drawn["length"][first]
    for slab in _slabs(table):
        found = _find(slab["key"], keys)
        np.add.at(copies, found[found >= 0], 1)
    is_fit = (lengths <= longest) & (2 * copies * lengths <= tokens)
    candidates, taken = [each for each in np.argsort(first).tolist() if is_fit[each]], []
    for each in candidates:
        # Whatever brings the count nearer to what is wanted.
        if copies[each] <= 2 * room:
            taken.append(each)
            room -= copies[each]
    return keys[sorted(taken) or sorted(candidates, key=lambda each: copies[each])[:1]]


def _on_disk(documents: Iterator[Document]) -> Documents:
    try:
        with tempfile.TemporaryFile() as file:
            while len(slab := np.fromiter(itertools.islice(documents, _SLAB), _LINE)):
                file.write(slab.tobytes())
            file.flush()
            return np.memmap(file, _LINE, "r")
    except OSError as error:
        raise InputError(
            f"Cannot list the documents for --val-frac in a temporary file: {error}.",
            "Free some space, or set TMPDIR to a folder that has some.",
        ) from None


def _slabs(table: Documents) -> Iterator[Documents]:
    return (table[start : start + _SLAB] for start in range(0, len(table), _SLAB))


def _select(table: Documents, where: Callable[[Documents], npt.NDArray[np.bool_]]) -> Documents:
    return np.concatenate([slab[where(slab)] for slab in _slabs(table)])


def _find(keys: npt.NDArray[np.uint64], among: npt.NDArray[np.uint64]) -> Numbers:
    """The place of each in `among`, which is sorted, or -1."""
    places = among.searchsorted(keys)
    return np.where(among.searchsorted(keys, side="right") > places, places, -1)
