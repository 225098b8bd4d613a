"""Finding benchmark items in text: a run of 13 words in common is an overlap. Only hashes of the words are kept."""

import hashlib
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import BaseModel, Field

from plimsoll.corpus.recipe import SourceSpec, distinct_names
from plimsoll.data.reading.rows import BrokenRows, EveryField
from plimsoll.data.reading.source import Listing, Source, is_hub_name
from plimsoll.data.reading.splits import UndividedError
from plimsoll.data.shards.mix_manifest import BenchmarkCounts
from plimsoll.errors import InputError

log = logging.getLogger(__name__)

Hashes = npt.NDArray[np.uint64]

NGRAM = 13
"""The words in a row that text must share with a benchmark in order to overlap with it."""

_ACCENTS = re.compile("[\u0300-\u036f]")
# Chinese and Japanese put no spaces between words, so there each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[^\\W_{_UNSPACED}]+|[{_UNSPACED}]")
_MULTIPLIERS = np.frombuffer(hashlib.shake_256(b"n-gram").digest(8 * 32), dtype="<u8") | np.uint64(1)

_TEST = re.compile(r"((?<![A-Za-z])(test|TEST)|Test)(s|set|ing)?(?![a-z])")

Match = tuple[int, int]
"""The number of a benchmark, and that of one of its items."""


def words_of(text: str) -> Hashes:
    """Blind to case, accents, punctuation and spacing."""
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return np.array([zlib.crc32(word.encode()) for word in _WORD.findall(text.casefold())], dtype=np.uint64)


def ngrams(words: Hashes, n: int) -> Hashes:
    """A 64-bit hash of each run of `n` words."""
    if len(words) < n:
        return words[:0]
    hashes: Hashes = sliding_window_view(words, n) @ _MULTIPLIERS[:n]
    return hashes


class Overlaps(BaseModel):
    """By the number of the benchmark."""

    items: dict[int, set[int]] = Field(default_factory=dict)
    rows: dict[int, dict[str, int]] = Field(default_factory=dict)

    def add(self, source: str, matches: Sequence[Match]) -> None:
        """Count one row."""
        for benchmark, item in matches:
            self.items.setdefault(benchmark, set()).add(item)
        for benchmark in {benchmark for benchmark, _ in matches}:
            rows = self.rows.setdefault(benchmark, {})
            rows[source] = rows.get(source, 0) + 1


class BenchmarkIndex:
    def __init__(self, benchmarks: Sequence[SourceSpec], treatment: Literal["left out", "masked"]) -> None:
        listings = [_listing(benchmark) for benchmark in benchmarks]
        self.benchmarks: list[BenchmarkCounts] = []
        hashes, owners = [np.empty(0, np.uint64)], [np.empty((0, 2), np.int32)]
        for number, (listing, name) in enumerate(zip(listings, distinct_names(benchmarks), strict=True)):
            items = list(_items(listing))
            self.benchmarks.append(_benchmark_counts(name, items, treatment))
            hashes += items
            pairs = np.array([(number, item) for item in range(len(items))], np.int32)
            owners.append(pairs.repeat([len(item) for item in items], axis=0))
        unsorted = np.concatenate(hashes)
        order = unsorted.argsort()
        self._hashes, self._owners = unsorted[order], np.concatenate(owners)[order]

    def matches(self, text: str, lead_in: str = "") -> list[Match]:
        """`lead_in` is what comes before, where `text` continues a document."""
        hashes = ngrams(np.concatenate([words_of(lead_in)[1 - NGRAM :], words_of(text)]), NGRAM)
        nearest = self._hashes.take(self._hashes.searchsorted(hashes), mode="clip")
        shared = np.unique(hashes[nearest == hashes])
        spans = zip(self._hashes.searchsorted(shared), self._hashes.searchsorted(shared, side="right"), strict=True)
        return sorted({(number, item) for start, stop in spans for number, item in self._owners[start:stop].tolist()})

    def counts(self, overlaps: Overlaps) -> list[BenchmarkCounts]:
        return [
            benchmark.model_copy(
                update={"items_found": len(overlaps.items.get(n, ())), "rows_by_source": overlaps.rows.get(n, {})}
            )
            for n, benchmark in enumerate(self.benchmarks)
        ]


def refuse_test_split_by_name(benchmark: SourceSpec) -> None:
    _refuse_test_split(benchmark, benchmark.split, benchmark.config, _last_parts(benchmark.data))


def _listing(benchmark: SourceSpec) -> Listing:
    """A test split is refused before a row of it is read."""
    refuse_test_split_by_name(benchmark)
    source = replace(benchmark.source, is_trained_on=False)
    listing = _validation_split(source if source.fields.are_given else replace(source, fields=EveryField()))
    _refuse_test_split(benchmark, *(_last_parts(file.name) for file in listing.files))
    return listing


def _validation_split(source: Source) -> Listing:
    if source.split is None and source.may_have_splits:
        try:
            return Listing.of(replace(source, split="validation"))
        except UndividedError:
            # A folder need not be divided into splits. If it is, another split than this one has to be named.
            if is_hub_name(source.name):
                raise
    return Listing.of(source)


def _items(listing: Listing) -> Iterator[Hashes]:
    broken = BrokenRows(listing.source.skip_broken)
    for _, example in listing.examples(broken):
        yield np.unique(ngrams(words_of(example.plain_text), NGRAM))
    if broken.count:
        log.warning("%s: %d broken rows are skipped, such as %s.", listing.source.name, broken.count, broken.first)


def _benchmark_counts(name: str, items: Sequence[Hashes], treatment: Literal["left out", "masked"]) -> BenchmarkCounts:
    too_short = sum(not len(item) for item in items)
    if too_short == len(items):
        raise InputError(
            f"None of the {len(items):,} items of {name} has {NGRAM} words, so no overlap with it could be found.",
            "Check that it is the right file, and the right fields if you name any. Give text, not token ids.",
        )
    return BenchmarkCounts(
        name=name,
        sha256=hashlib.sha256(np.concatenate(items).astype("<u8").tobytes()).hexdigest(),
        treatment=treatment,
        items=len(items),
        items_too_short=too_short,
        items_found=0,
        rows_by_source={},
    )


def _last_parts(path: str) -> str:
    """A file's name, with the way to it from a folder called `test`. One that the user works in is no split."""
    file, here = Path(path).expanduser().absolute(), (Path.cwd(), Path.home())
    for folder in file.parents:
        if folder.name.lower() == "test" and not any(place.is_relative_to(folder) for place in here):
            return str(file.relative_to(folder.parent))
    return file.name


def _refuse_test_split(benchmark: SourceSpec, *names: str | None) -> None:
    for name in filter(None, names):
        if _TEST.search(name):
            raise InputError(
                f"The benchmark {benchmark.data} is or has a test split ({name}). Filtering a corpus by a test split "
                "lets the test shape the model.",
                "Give its validation or dev split.",
            )
