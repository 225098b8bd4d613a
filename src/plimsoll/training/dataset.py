"""From the data flags to steps and held-out samples. The data is a mix, files that are tokenized first, or a stream."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from transformers import PreTrainedTokenizerBase

from plimsoll.config.settings import Settings, flag
from plimsoll.config.units import counted, format_size
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import require_embeddings
from plimsoll.data.encoding.tokenizer import equivalent_shas
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.reading.source import Listing
from plimsoll.data.sampling.bookmark import StreamPosition
from plimsoll.data.sampling.growth import WINDOWS_PER_BLOCK, Blocks, CutWindows, Growing, Growth
from plimsoll.data.sampling.pools import Pools, PoolSpec, Stream
from plimsoll.data.sampling.steps import Feed, Steps, hold_out
from plimsoll.data.shards.cache import cache_folder, open_tokenized, tokenized
from plimsoll.data.shards.corpus import Corpus
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.training.sources import FoundData

log = logging.getLogger(__name__)

_DEMO_TEXT = "Python's docstrings"
_NOT_FOR_A_MIX = ("streaming", "text_field", "prompt_field")


@dataclass(frozen=True)
class RunData:
    steps: Feed
    validation: Corpus | None
    prompts: PromptFormat
    longest: int
    longest_origin: str
    summary: str


@dataclass(frozen=True)
class DataOpener:
    settings: Settings
    tokenizer: PreTrainedTokenizerBase
    embedding_rows: int
    ranks: Ranks

    def load(self, training: FoundData, validation: FoundData | None) -> RunData:
        if isinstance(training.content, Mix):
            data = self._from_mix(training.content, training.source.name)
        else:
            first, packed = self.ranks.on_lead(lambda: training.manner(self.settings.pack))
            listing = training.content.packed(packed)
            data = self._streamed(listing, packed, first) if self.settings.streaming else self._whole(listing, packed)
        if validation is None:
            return data
        corpus, origin = self._validation(validation, data.steps.packed)
        data = replace(data, validation=corpus)
        return replace(data, longest=corpus.longest, longest_origin=origin) if corpus.longest > data.longest else data

    def _validation(self, found: FoundData, packed: bool) -> tuple[Corpus, str]:
        origin, seq_len = f"a sample of {found.source.name}", self.settings.seq_len
        if isinstance(found.content, Mix):
            mix = self._suited(found.content, found.source.name)
            return mix.validation(seq_len, packed) or mix.training(seq_len, packed), origin
        if self.settings.streaming:
            return self._first_pool(found.content.packed(packed), PoolSpec(seq_len, packed, seed=0)), origin
        return self._tokenized(found.content.packed(packed), packed)[:2]

    def _from_mix(self, mix: Mix, name: str) -> RunData:
        if given := next((each for each in _NOT_FOR_A_MIX if getattr(self.settings, each)), None):
            raise InputError(f"{name} is a mix, which is tokenized already.", f"Drop {flag(given)}.")
        corpus = self._suited(mix, name).training(self.settings.seq_len, self.settings.pack)
        is_replaced = self.settings.val_data or self.settings.val_frac
        validation = None if is_replaced else mix.validation(self.settings.seq_len, corpus.packed)
        return self._fixed(corpus, validation, mix.manifest.prompts, f"a sample of {name}")

    def _suited(self, mix: Mix, name: str) -> Mix:
        mix.require_tokenizer(equivalent_shas(self.tokenizer), str(self.settings.tokenizer))
        require_embeddings(name, mix.manifest.highest_id, self.embedding_rows)
        return mix

    def _whole(self, listing: Listing, packed: bool) -> RunData:
        corpus, origin, prompts = self._tokenized(listing, packed)
        return self._fixed(corpus, None, prompts, origin)

    def _fixed(self, corpus: Corpus, validation: Corpus | None, prompts: PromptFormat, origin: str) -> RunData:
        settings = self.settings
        growth = self._growth(corpus.packed)
        whole = corpus if growth is None else Blocks(corpus)
        if settings.val_frac:
            whole, validation = hold_out(whole, settings.val_frac)
            validation = validation if growth is None else CutWindows(validation, corpus.longest)
        steps = self._feed(partial(Steps, whole, settings.data_seed or 0), growth)
        samples = counted(whole.size, "window" if corpus.packed else "row") if growth is None else "windows"
        summary = f"{', '.join(settings.data or [_DEMO_TEXT])}: {samples} of up to {corpus.longest:,} tokens"
        return RunData(steps, validation, prompts, max(corpus.longest, (validation or corpus).longest), origin, summary)

    def _growth(self, packed: bool) -> Growth | None:
        growth = Growth.of(self.settings)
        if growth is not None and not packed:
            asked = flag("auto_grow" if self.settings.auto_grow else "halve_on_oom")
            raise InputError(
                f"{asked} cuts packed text anew, and this data is in rows.", f"Add --pack, or drop {asked}."
            )
        return growth

    def _feed(self, of_size: Callable[[int | None, int | None], Feed], growth: Growth | None) -> Feed:
        size = self.settings.batch_size, self.settings.batch_tokens
        return of_size(*size) if growth is None else Growing(of_size(1, None), growth, *size)

    def _tokenized(self, listing: Listing, packed: bool) -> tuple[Corpus, str, PromptFormat]:
        """The corpus, where its longest sample comes from, and how its prompts are formatted."""
        seq_len, cache = self.settings.seq_len, cache_folder(self.settings.cache_dir)
        folder = self.ranks.once_per_node(lambda: tokenized(listing, self.tokenizer, seq_len, packed, cache))
        is_the_users = self.settings.data or (listing.source.name,) == self.settings.val_data
        name = listing.source.name if is_the_users else _DEMO_TEXT
        corpus, report = open_tokenized(folder, name, seq_len)
        require_embeddings(name, report.highest_id, self.embedding_rows)
        return corpus, f"a window of {name}" if packed else report.longest_origin, report.prompts

    def _streamed(self, listing: Listing, packed: bool, prompts: PromptFormat) -> RunData:
        settings, name = self.settings, listing.source.name
        spec = PoolSpec(settings.seq_len, packed, settings.data_seed or 0, settings.val_frac)
        validation = self._first_pool(listing, replace(spec, seed=0, side="validate")) if settings.val_frac else None
        fingerprint = self.ranks.once_per_node(lambda: listing.fingerprint(streamed=True))
        growth = self._growth(packed)
        pools = self._pools(listing, replace(spec, seq_len=settings.seq_len * (WINDOWS_PER_BLOCK if growth else 1)))
        steps = self._feed(partial(Stream, pools, fingerprint, self.ranks.on_lead), growth)
        size = f"{counted(len(listing.files), 'file')}, {format_size(sum(file.size for file in listing.files))}"
        summary = f"{name}: {size}, streamed as {'windows' if packed else 'rows'} of up to {settings.seq_len:,} tokens"
        return RunData(steps, validation, prompts, settings.seq_len, f"a sample of {name}", summary)

    def _first_pool(self, listing: Listing, spec: PoolSpec) -> Corpus:
        """A split that is worth streaming is too large to validate on whole."""
        pools = self._pools(listing, spec)
        try:
            pool = self.ranks.on_lead(lambda: pools.at(StreamPosition()))
        finally:
            pools.close()
        if not pool.size:
            raise InputError(
                f"The start of {listing.source.name} gives no sample to validate on.",
                "Raise --val-frac, or give --val-data that has targets.",
            )
        return pool

    def _pools(self, listing: Listing, spec: PoolSpec) -> Pools:
        # A copy, since a tokenizer cannot be used by two threads at once.
        tokenizer = copy.deepcopy(self.tokenizer) if self.ranks.is_lead else self.tokenizer
        return Pools(listing, Encoder(tokenizer), spec, self.embedding_rows)
