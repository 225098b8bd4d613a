"""Filling a mix's shards. Each row's fate is decided here, one row after another, so no number of cores changes it."""

import logging
import time
from contextlib import closing
from typing import NamedTuple

from plimsoll.corpus.journal import Bookmark, Journal, Tally
from plimsoll.corpus.minhash import MinHasher
from plimsoll.corpus.prepare import Batch, Prepared, batches
from plimsoll.corpus.recipe import Ingredient
from plimsoll.corpus.workers import Workers
from plimsoll.corpus.writer import PartWriter
from plimsoll.data.encoding.prompts import PromptFormat
from plimsoll.data.reading.rows import BrokenRows, Example, RowError
from plimsoll.data.reading.source import Listing
from plimsoll.data.shards.mix_manifest import PARTS, Amount, PartName, SourceCounts
from plimsoll.errors import InputError
from plimsoll.storage.contents import Progress

log = logging.getLogger(__name__)

SECONDS_BETWEEN_COMMITS = 10.0
_FATES = (*PARTS, "duplicates", "near_duplicates", "contaminated")

Outcome = Prepared | RowError | None


class Supply(NamedTuple):
    """A source of the recipe, with its files found."""

    ingredient: Ingredient
    name: str
    quota: int | None
    listing: Listing


class Filler:
    def __init__(
        self,
        workers: Workers[Batch, list[Outcome]],
        writers: dict[PartName, PartWriter],
        journal: Journal,
        bookmark: Bookmark,
        minhasher: MinHasher | None,
        progress: Progress,
    ) -> None:
        self._workers, self._writers, self._journal, self._bookmark = workers, writers, journal, bookmark
        self._minhasher, self._progress = minhasher, progress
        self._committed_at = time.monotonic()
        self._kinds_seen: set[tuple[str, type]] = set()

    def add_source(self, supply: Supply) -> None:
        """Read on from the bookmark, until the source has given its quota or has ended."""
        tally, ingredient = self._bookmark.tally, supply.ingredient
        unreadable = self._read(supply)
        if not tally.read:
            raise InputError(f"The source {supply.name} has no rows.", "Check that it is the right data.")
        counts = SourceCounts(
            name=supply.name,
            origin=ingredient.origin,
            revision=supply.listing.source.revision,
            license=ingredient.license,
            weight=ingredient.weight,
            quota=supply.quota,
            empty_rows=tally.rows["empty"],
            broken_rows=unreadable + tally.rows["broken"],
            **{fate: Amount(rows=tally.rows[fate], tokens=tally.tokens[fate]) for fate in _FATES},
        )
        self._bookmark.finished.append(counts)
        self._bookmark.tally = Tally()

    def sync(self) -> None:
        self._bookmark.shards = {part: writer.sync() for part, writer in self._writers.items()}

    def _read(self, supply: Supply) -> int:
        """Gives the number of rows that the reader has skipped."""
        tally, unreadable = self._bookmark.tally, 0
        # The reader runs ahead, so its count is taken from the batches, and is kept apart from the encoder's.
        by_reader, by_encoder = (BrokenRows(supply.ingredient.skip_broken_rows) for _ in range(2))
        with closing(self._workers.map(batches(supply.listing, by_reader, skip=tally.read))) as results:
            for batch, outcomes in results:
                is_full = self._place_all(supply, batch, outcomes, by_encoder)
                unreadable = batch.broken_so_far
                self._progress(f"Tokens from {supply.name}", tally.tokens["train"], supply.quota)
                if is_full:
                    break
                self._commit_if_due()
        if first := (unreadable and by_reader.first) or by_encoder.first:
            log.warning("%s: broken rows are skipped, such as %s.", supply.name, first)
        return unreadable

    def _place_all(self, supply: Supply, batch: Batch, outcomes: list[Outcome], broken: BrokenRows) -> bool:
        """Tells whether the quota is met."""
        tally = self._bookmark.tally
        for origin, example, outcome in zip(batch.origins, batch.examples, outcomes, strict=True):
            tally.read += 1
            if outcome is None:
                tally.rows["empty"] += 1
            elif isinstance(outcome, RowError):
                broken.add(origin, outcome)
                tally.rows["broken"] += 1
            else:
                fate = self._place(supply.name, example, outcome)
                tally.rows[fate] += 1
                tally.tokens[fate] += outcome.length
                if supply.quota is not None and tally.tokens["train"] >= supply.quota:
                    return True
        return False

    def _place(self, name: str, example: Example, prepared: Prepared) -> str:
        journal, bookmark = self._journal, self._bookmark
        if not journal.is_new(prepared.key):
            return "duplicates"
        if self._minhasher and prepared.signature and not journal.is_unlike_all(prepared.signature, self._minhasher):
            return "near_duplicates"
        if prepared.matches:
            bookmark.findings.add(name, prepared.matches)
            return "contaminated"
        part: PartName = "val" if prepared.held_out else "train"
        self._writers[part].add(name, prepared)
        if prepared.highest_id > bookmark.highest_id:
            bookmark.highest_id = prepared.highest_id
        if (name, type(example)) not in self._kinds_seen:
            self._kinds_seen.add((name, type(example)))
            bookmark.formats.append(PromptFormat.of(example))
        return part

    def _commit_if_due(self) -> None:
        if time.monotonic() - self._committed_at >= SECONDS_BETWEEN_COMMITS:
            self.sync()
            self._journal.commit(self._bookmark)
            self._committed_at = time.monotonic()
