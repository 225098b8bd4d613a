"""From the data flags to steps and held-out samples. The data is a mix, files that are tokenized first, or a stream."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.state import Records
from plimsoll.config.resolve import DEFAULT_BATCH_SIZE
from plimsoll.config.settings import Settings, flag
from plimsoll.config.units import counted, format_size
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import require_embeddings
from plimsoll.data.encoding.tokenizer import equivalent_shas
from plimsoll.data.reading.leaks import require_no_held_out_rows
from plimsoll.data.reading.rows import ChatOptions, PromptFormat
from plimsoll.data.reading.source import Listing
from plimsoll.data.sampling.growth import WINDOWS_PER_BLOCK, Blocks, CutWindows, Growing, Growth
from plimsoll.data.sampling.holdout import hold_out_samples
from plimsoll.data.sampling.pools import Pools, PoolSpec, Stream
from plimsoll.data.sampling.steps import Feed, Steps
from plimsoll.data.shards.cache import cache_folder, open_tokenized, source_ends, tokenized
from plimsoll.data.shards.corpus import Corpus, SourceEnd, Windows
from plimsoll.data.shards.mix import Mix
from plimsoll.data.shards.packing import DocumentWindows, by_document, longest_whole_row
from plimsoll.data.shards.preferences import LabelledRows
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.training.blending import described, validated_apart, weighted
from plimsoll.training.preferences import warn_of_one_label
from plimsoll.training.sources import FoundData
from plimsoll.training.splitting import CorpusSplitter, Split, StreamSplitter

log = logging.getLogger(__name__)

MAX_SAMPLE_TOKENS = 1 << 21
_FEWEST_STEPS = 32
_DEMO_TEXT = "Python's docstrings"
_OLD_MIX = (
    "%s was tokenized by an earlier version, which kept pairs out of the chat template, and dropped reasoning and the "
    "fields beside a pair. It is trained on as it is. Build it again to get those."
)
_NOT_FOR_A_MIX = ("streaming", "text_field", "prompt_field", "template_args", "system")


@dataclass(frozen=True)
class RunData:
    steps: Feed
    validation: Corpus | None
    prompts: PromptFormat
    longest: int
    longest_origin: str
    summary: str
    held_out: str
    """What is validated on and what that takes from training, in words."""
    rows: tuple[Corpus, ...] = ()
    """What is trained and validated on, unless that is windows or a stream."""
    sources: Sequence[str] = ()
    """If there are several, what is trained on of each, in words."""
    validation_by_source: Mapping[str, Corpus] = field(default_factory=dict)
    """If there are several. Each validation sample is in one of them."""

    @property
    def longest_trained(self) -> int:
        """Of the sequences that a step may have. A pair is two."""
        return self.steps.longest // self.sides

    @property
    def sides(self) -> int:
        return self.rows[0].sides if self.rows else 1

    def rows_over(self, length: int) -> str:
        """In words, and empty if they cannot be counted."""
        over = sum(int((corpus.longest_sides() > length).sum()) for corpus in self.rows)
        of = counted(sum(corpus.size for corpus in self.rows), "pair" if self.sides == 2 else "row")
        return f"{over:,} of the {of} {'is' if over == 1 else 'are'} longer than {length:,} tokens" if over else ""


class _Opened(NamedTuple):
    corpus: Corpus
    origin: str
    """Of its longest sample."""
    prompts: PromptFormat
    ends: Sequence[SourceEnd]


@dataclass(frozen=True)
class DataOpener:
    settings: Settings
    tokenizer: PreTrainedTokenizerBase
    embedding_rows: int
    ranks: Ranks
    stored: Records | None = None
    fits_batch: bool = False
    """Whether the batch size is a default, which little data lowers."""
    options: ChatOptions | None = None
    """In place of the flags'."""
    placeholders: frozenset[int] = frozenset()
    """The model's tokens for what is not text."""

    def load(self, training: FoundData, validation: FoundData | None) -> RunData:
        data = self._open(training, validation)
        if data.longest > MAX_SAMPLE_TOKENS:
            raise InputError(
                f"A sample would have up to {data.longest:,} tokens, and the limit is {MAX_SAMPLE_TOKENS:,}.",
                "Lower --seq-len.",
            )
        return data

    def _open(self, training: FoundData, validation: FoundData | None) -> RunData:
        if isinstance(files := training.content, Mix):
            return self._from_mix(files, training.source.name, validation)
        encoder = Encoder(self.tokenizer, self._chats)
        _, packed = self.ranks.on_lead(lambda: training.manner(self.settings.pack))
        listing = files.packed(packed)
        if self.stored is None:
            self.ranks.on_lead(lambda: require_no_held_out_rows(listing, self.settings.streaming))
        if self.settings.streaming:
            example = self.ranks.on_lead(lambda: files.first)
            data = self._streamed(listing, packed, PromptFormat.of(encoder.as_trained(example)), validation)
        else:
            opened = self._tokenized(listing, packed, self._name)
            if isinstance(opened.corpus, LabelledRows):
                warn_of_one_label(self._name, opened.corpus.count_good(), opened.corpus.size)
            data = self._fixed(opened, self._validation(validation, packed) if validation else None, is_mix=False)
        return replace(data, prompts=encoder.record(data.prompts, is_all_seen=not self.settings.streaming))

    @property
    def _chats(self) -> ChatOptions:
        return self.options or ChatOptions.of(self.settings)

    @property
    def _name(self) -> str:
        return ", ".join(self.settings.data or [_DEMO_TEXT])

    def _cut(self, packed: bool) -> int:
        """Where rows stay whole, one that reaches this is refused."""
        is_cut = packed or self.settings.cuts_rows or self.settings.streaming
        return self.settings.seq_len if is_cut else MAX_SAMPLE_TOKENS + 1

    def _validation(self, found: FoundData, packed: bool) -> _Opened:
        name, seq_len = found.source.name, self._cut(packed)
        if isinstance(found.content, Listing):
            return self._tokenized(found.content.packed(packed), packed, name)
        mix = self._suited(found.content, name)
        own = mix.validation(seq_len, packed)
        corpus = self._apart(own or mix.training(seq_len, packed), name)
        return _Opened(corpus, f"a sample of {name}", mix.manifest.prompts, mix.source_ends("val" if own else "train"))

    def _from_mix(self, mix: Mix, name: str, found: FoundData | None) -> RunData:
        settings = self.settings
        if given := next((each for each in _NOT_FOR_A_MIX if getattr(settings, each)), None):
            raise InputError(f"{name} is a mix, which is tokenized already.", f"Drop {flag(given)}.")
        seq_len = self._cut(mix.manifest.pack if settings.pack is None else settings.pack)
        corpus = self._apart(self._suited(mix, name).training(seq_len, settings.pack), name)
        prompts = mix.manifest.prompts
        if settings.train_on not in ("replies", prompts.options.train_on):
            raise InputError(f"{name} is a mix, whose targets are fixed.", "Put `train_on` into its recipe.")
        if prompts.format == 1:
            if prompts.kind not in ("text", "ids"):
                log.warning(_OLD_MIX, name)
            # It does not say what its chats have, and was saved with a template that has no form for that.
            prompts = Encoder(self.tokenizer, prompts.options).record(prompts, is_all_seen=False)
        training = _Opened(corpus, f"a sample of {name}", prompts, mix.source_ends("train"))
        # Other data is tokenized as the mix was.
        validation = replace(self, options=prompts.options)._validation(found, corpus.packed) if found else None
        if not (found or settings.val_frac) and (own := mix.validation(seq_len, corpus.packed)):
            validation = training._replace(corpus=self._apart(own, f"val/ of {name}"), ends=mix.source_ends("val"))
        return self._fixed(training, validation, is_mix=True)

    def _apart(self, corpus: Corpus, name: str) -> Corpus:
        settings = self.settings
        if settings.cross_document or not isinstance(corpus, Windows):
            return corpus
        if not (settings.cuts_rows or Growth.of(settings)):
            return DocumentWindows(corpus.stream, longest_whole_row(corpus))
        return by_document(corpus, name)

    def _suited(self, mix: Mix, name: str) -> Mix:
        mix.require_tokenizer(equivalent_shas(self.tokenizer), str(self.settings.tokenizer))
        require_embeddings(name, mix.manifest.highest_id, self.embedding_rows)
        if self.stored is None and any(each <= mix.manifest.highest_id for each in self.placeholders):
            self.ranks.on_lead(lambda: self._require_text_only(mix, name))
        return mix

    def _require_text_only(self, mix: Mix, name: str) -> None:
        encoder = Encoder(self.tokenizer, placeholders=self.placeholders)
        for number, row in enumerate(mix.training(MAX_SAMPLE_TOKENS, pack=False).scan(), start=1):
            if error := encoder.media_in(row.tokens):
                raise InputError(f"{name}, row {number}: {error}.", "Build the mix again without such rows.")

    def _fixed(self, training: _Opened, validation: _Opened | None, is_mix: bool) -> RunData:
        settings, corpus = self.settings, training.corpus
        growth = self._growth(corpus.packed)
        # A mix has dropped and held out the pieces of a long text one by one, so only those can be compared.
        by_row = is_mix and not settings.val_frac
        has_pieces = corpus.packed and not by_row and training.prompts.kind != "ids"
        splitter = CorpusSplitter(
            settings, self.ranks, self.stored, self.tokenizer.eos_token_id if has_pieces else None
        )
        unit = "window" if corpus.packed else "pair" if corpus.sides == 2 else "row"
        sources: list[str] = []
        if growth and settings.val_frac and settings.split_version == 1:
            blocks, held = hold_out_samples(Blocks(corpus), settings.val_frac)
            split = Split.of(blocks, CutWindows(held, corpus.longest))
        else:
            split = splitter.split(corpus, validation.corpus if validation else None, self._name)
            epoch = weighted(split.training, training.ends, settings, in_blocks=bool(growth))
            if not is_mix and settings.split_version > 1:
                sources = described(split.training, epoch, training.ends, unit)
            split = replace(split, training=epoch)
        splitter.require_as_stored(split)
        of_size = partial(Steps, split.training, settings.data_seed or 0, cycles=settings.split_version > 1)
        samples = "windows" if growth else counted(split.training.size, unit)
        samples = f"an epoch of {samples}" if settings.data_weights else samples
        summary = f"{self._name}: {samples} of up to {corpus.longest:,} tokens" + " a side" * (corpus.sides == 2)
        summary += f", from the first {settings.max_rows} of each source's rows" * bool(settings.max_rows)
        longest = validation if validation and validation.corpus.longest > corpus.longest else training
        steps = (
            self._feed(of_size, growth) if growth or not self.fits_batch else of_size(self._batch_size(split.training))
        )
        rows = () if corpus.packed else tuple(filter(None, (split.training.basis, split.validation)))
        prompts = training.prompts.covering([(validation or training).prompts])
        return RunData(
            steps,
            split.validation,
            prompts,
            longest.corpus.longest,
            longest.origin,
            summary,
            split.words,
            rows,
            sources,
            validated_apart(split.validation, (validation or training).ends, settings),
        )

    def _batch_size(self, corpus: Corpus) -> int:
        settings = self.settings
        by_tokens = settings.tokens and settings.tokens / corpus.tokens
        passes = min(filter(None, (settings.epochs, by_tokens)), default=None)
        # The default length of a new model is long, and --max-steps says how many steps there are.
        is_long = passes is None and (settings.max_steps or settings.model is None)
        size = DEFAULT_BATCH_SIZE if is_long else _batch_size_for((passes or 1) * corpus.size)
        if corpus.packed and not settings.cuts_rows:
            # Windows that a long chat has widened make no larger step.
            return max(1, min(size, DEFAULT_BATCH_SIZE * Settings().seq_len // corpus.longest))
        return size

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

    def _tokenized(self, listing: Listing, packed: bool, name: str) -> _Opened:
        seq_len, cache = self._cut(packed), cache_folder(self.settings.cache_dir)
        folder = self.ranks.once_per_node(
            lambda: tokenized(listing, self.tokenizer, seq_len, packed, cache, self._chats, self.placeholders)
        )
        corpus, report = open_tokenized(folder, listing, name, seq_len)
        require_embeddings(name, report.highest_id, self.embedding_rows)
        origin = f"a window of {name}" if packed else report.longest_origin
        return _Opened(self._apart(corpus, name), origin, report.prompts, source_ends(folder, listing))

    def _streamed(self, listing: Listing, packed: bool, prompts: PromptFormat, found: FoundData | None) -> RunData:
        settings, name = self.settings, listing.source.name
        growth = self._growth(packed)
        against: Listing | Corpus | None = None
        if found and isinstance(found.content, Listing):
            against = found.content.packed(packed)
        elif found:
            against = self._validation(found, packed).corpus
        spec = PoolSpec(
            settings.seq_len, packed, settings.data_seed or 0, settings.val_frac, split_version=settings.split_version
        )
        if packed and not settings.cross_document:
            spec = replace(spec, longest_document=settings.seq_len)
        splitter = StreamSplitter(self._pools, self.ranks, self.stored)
        split = splitter.split(listing, spec, against)
        split = replace(
            split, spec=replace(split.spec, seq_len=settings.seq_len * (WINDOWS_PER_BLOCK if growth else 1))
        )
        fingerprint = self.ranks.once_per_node(lambda: listing.fingerprint(streamed=True))
        splitter.require_as_stored(split, fingerprint)
        pools = self._pools(split.listing, split.spec)
        steps = self._feed(partial(Stream, pools, fingerprint, self.ranks.on_lead), growth)
        size = f"{counted(len(listing.files), 'file')}, {format_size(sum(file.size for file in listing.files))}"
        summary = f"{name}: {size}, streamed as {'windows' if packed else 'rows'} of up to {settings.seq_len:,} tokens"
        return RunData(steps, split.validation, prompts, settings.seq_len, f"a sample of {name}", summary, split.words)

    def _pools(self, listing: Listing, spec: PoolSpec) -> Pools:
        # A copy, since a tokenizer cannot be used by two threads at once.
        tokenizer = copy.deepcopy(self.tokenizer) if self.ranks.is_lead else self.tokenizer
        return Pools(listing, Encoder(tokenizer, self._chats, self.placeholders), spec, self.embedding_rows)


def _batch_size_for(samples: float) -> int:
    """The default for a run that sees this many in all: halved until it has enough steps to learn in."""
    size = DEFAULT_BATCH_SIZE
    while size > 1 and samples / size < _FEWEST_STEPS:
        size //= 2
    return size
