"""Keeping what a run validates on out of what it trains on, from its first launch to its last."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from plimsoll.checkpoint.state import Records
from plimsoll.config.settings import PREFERENCES, Settings
from plimsoll.config.units import counted
from plimsoll.data.reading.data_files import format_of
from plimsoll.data.reading.source import Listing
from plimsoll.data.sampling.bookmark import StreamPosition
from plimsoll.data.sampling.documents import LONGEST_DOCUMENT, choose, copies_in, documents_of, only_copies
from plimsoll.data.sampling.holdout import hold_out, hold_out_rows, hold_out_samples, without
from plimsoll.data.sampling.pools import Pool, Pools, PoolSpec
from plimsoll.data.shards.corpus import Corpus
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.training.retokenizing import is_from_before

log = logging.getLogger(__name__)

_NOTHING_HELD_OUT = "validating on the training rows, so nothing is held out"
_BYTES_PER_TOKEN = 4
_MOST_FOR_WHOLE_PROMPTS = 0.25


@dataclass(frozen=True)
class Split:
    training: Corpus
    validation: Corpus | None = None
    words: str = ""
    leaks: bool = False
    """Only a run of `split_version` 1 does."""

    @classmethod
    def of(cls, training: Corpus, validation: Corpus, remark: str = "") -> Self:
        return cls(training, validation, _words(validation, remark))


@dataclass(frozen=True)
class CorpusSplitter:
    settings: Settings
    ranks: Ranks
    stored: Records | None
    eos: int | None
    """What ends a document that is stored in pieces. With `None`, each row is one."""

    def split(self, corpus: Corpus, validation: Corpus | None, name: str) -> Split:
        if self.settings.val_frac:
            return self._by_share(corpus, self.settings.val_frac)
        if validation is None:
            return Split(corpus)
        # A mix has no row twice, so only truncation can put a copy of its own val/ into it.
        if corpus.packed and not self.settings.val_data:
            return Split.of(corpus, validation)
        return self._against(corpus, validation, name)

    def require_as_stored(self, split: Split) -> None:
        stored = self.stored
        if stored is None or not _has_new_validation(stored, split.validation):
            return
        has_val_data = self.settings.val_data or stored.settings.settings.get("val_data")
        if is_from_before(stored, self.settings):
            return
        if has_val_data and (split.leaks or split.training.fingerprint != stored.cursor.dataset_files_sha):
            raise _another_split()

    def _by_share(self, corpus: Corpus, share: float) -> Split:
        if self.settings.split_version == 1:
            return Split.of(*(hold_out_samples if corpus.packed else hold_out_rows)(corpus, share))
        if self.settings.objective in PREFERENCES:
            return self._by_prompt(corpus, share)
        spans, ends = self.ranks.once_per_node(lambda: choose(corpus, share, self.eos))
        training, validation = hold_out(corpus, spans, share)
        if not corpus.packed:
            return Split.of(training, validation)
        parts = {counted(len(spans) - ends, "whole document"): len(spans) - ends}
        parts[f"the end of {counted(ends, 'document')} too long to hold out whole"] = ends
        held = " and ".join(words for words, count in parts.items() if count)
        return Split.of(training, validation, f": {held}, {validation.tokens / corpus.tokens:.1%} of the tokens")

    def _by_prompt(self, corpus: Corpus, share: float) -> Split:
        """Other replies to a prompt that was trained on would flatter the model."""
        spans, _ = self.ranks.once_per_node(lambda: choose(corpus, share, None, by_prompt=True))
        if 0 < spans["rows"].sum() / corpus.size <= max(2 * share, _MOST_FOR_WHOLE_PROMPTS):
            return Split.of(*hold_out(corpus, spans, share))
        spans, _ = self.ranks.once_per_node(lambda: choose(corpus, share, None))
        return Split.of(*hold_out(corpus, spans, share), ", from too few prompts to hold any out whole")

    def _against(self, corpus: Corpus, validation: Corpus, name: str) -> Split:
        copies = self.ranks.once_per_node(lambda: copies_in(corpus, validation, self.eos))
        if copies is None:
            return Split(corpus, validation, _NOTHING_HELD_OUT)
        if len(copies) and self.settings.split_version == 1:
            remark = f"; as the run began, it trains on {_copies(len(copies))}"
            return replace(Split.of(corpus, validation, remark), leaks=True)
        if (training := without(corpus, copies)) is None:
            raise only_copies(name)
        return Split.of(training, validation, _left_out(len(copies)))


@dataclass(frozen=True)
class StreamSplit:
    listing: Listing
    spec: PoolSpec
    validation: Corpus | None = None
    words: str = ""


@dataclass(frozen=True)
class StreamSplitter:
    """Data that is worth streaming is too large to validate on whole, so that takes its first pool."""

    open_pools: Callable[[Listing, PoolSpec], Pools]
    ranks: Ranks
    stored: Records | None

    def split(self, listing: Listing, spec: PoolSpec, validation: Listing | Corpus | None) -> StreamSplit:
        if spec.held_out:
            return self._by_share(listing, spec)
        if validation is None:
            return StreamSplit(listing, spec)
        if isinstance(validation, Corpus):
            keys = self.ranks.on_lead(lambda: frozenset(document.key for document in documents_of(validation)))
            return self._against(listing, spec, validation, keys, is_all=True)
        pool = self._validation(validation, spec)
        if self.ranks.on_lead(lambda: listing.fingerprint(streamed=True) == validation.fingerprint(streamed=True)):
            return StreamSplit(listing, spec, pool, _NOTHING_HELD_OUT)
        return self._against(listing, spec, pool, frozenset(pool.keys), is_all=pool.ends_epoch)

    def require_as_stored(self, split: StreamSplit, fingerprint: str) -> None:
        """Other data is refused later, as that."""
        stored = self.stored
        if stored is None or split.spec.split_version == 1 or stored.cursor.dataset_files_sha != fingerprint:
            return
        if (state := stored.cursor.state) and _has_new_validation(stored, split.validation):
            log.info("Reading the stream up to the checkpoint, to see that it has none of the new validation rows.")
            with closing(self.open_pools(split.listing, split.spec)) as pools:
                if not self.ranks.on_lead(lambda: pools.lead_to(state)):
                    raise _another_split()

    def _by_share(self, listing: Listing, spec: PoolSpec) -> StreamSplit:
        """Rows go by their hashes, and plain text by its files."""
        if spec.split_version == 1:
            pool = self._validation(listing, replace(spec, side="validate"))
            return StreamSplit(listing, spec, pool, _words(pool))
        is_held = self.ranks.on_lead(lambda: _held_files(listing, spec.held_out)) if spec.packed else {}
        spec = replace(spec, whole_files=frozenset(is_held))

        def side(held: bool) -> Listing:
            return replace(listing, files=[file for file in listing.files if is_held.get(file.name, held) == held])

        pool = self._validation(side(held=True), replace(spec, side="validate"))
        return StreamSplit(side(held=False), replace(spec, left_out=frozenset(pool.keys)), pool, _words(pool))

    def _against(
        self, listing: Listing, spec: PoolSpec, validation: Corpus, keys: frozenset[int], is_all: bool
    ) -> StreamSplit:
        """`is_all` tells that `validation` has all the rows that --val-data names."""
        if spec.split_version == 1:
            return StreamSplit(listing, spec, validation, _words(validation))
        first = self._first_pool(listing, spec)
        if is_all and first.ends_epoch and keys == set(first.keys):
            return StreamSplit(listing, spec, validation, _NOTHING_HELD_OUT)
        copies = sum(key in keys for key in first.keys)
        later = f"; leaving out copies of validation rows as they come, {copies:,} in the first pool"
        words = _words(validation, _left_out(copies) if first.ends_epoch else later)
        return StreamSplit(listing, replace(spec, left_out=keys), validation, words)

    def _validation(self, listing: Listing, spec: PoolSpec) -> Pool:
        pool = self._first_pool(listing, spec)
        if not pool.size:
            raise InputError(
                f"The start of {listing.source.name} gives no sample to validate on.",
                "Raise --val-frac, or give --val-data that has targets.",
            )
        return pool

    def _first_pool(self, listing: Listing, spec: PoolSpec) -> Pool:
        with closing(self.open_pools(listing, replace(spec, seed=0, notes_keys=True))) as pools:
            return self.ranks.on_lead(lambda: pools.at(StreamPosition()))


def _held_files(listing: Listing, share: float) -> dict[str, bool]:
    """Whether each file that is a document is held out. Copies have one digest, and so one side."""
    longest = LONGEST_DOCUMENT * _BYTES_PER_TOKEN
    texts = (file for file in listing.files if format_of(file.name) == "text" and 0 < file.size <= longest)
    digests = {file.name: file.digest(quickly=True) for file in texts}
    distinct = sorted(set(digests.values()))
    held = set(distinct[:-1][: max(1, round(share * len(distinct)))])
    return {name: digest in held for name, digest in digests.items()} if held else {}


def _has_new_validation(stored: Records, validation: Corpus | None) -> bool:
    return stored.progress.validation_sha != (validation.fingerprint if validation else None)


def _another_split() -> InputError:
    return InputError(
        "The data differs from the checkpoint's: copies of validation rows are left out of training, and with this "
        "--val-data they would be other rows than the run began with.",
        "Resume with the --data and --val-data that the run had. New validation rows must not be in the training data. "
        "`plimsoll eval` scores the run on any data.",
    )


def _words(validation: Corpus, remark: str = "") -> str:
    return f"{validation.size:,} more for validation{remark}"


def _copies(count: int) -> str:
    return "1 copy of a validation row" if count == 1 else f"{count:,} copies of validation rows"


def _left_out(count: int) -> str:
    return f"; {_copies(count)} left out of training" if count else ""
