"""What `plimsoll preview` shows: the first rows of the data, read and tokenized just as training does it."""

import itertools
import logging
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add
from typing import Self

import torch
from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.state import Records
from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import PREFERENCES, Settings
from plimsoll.config.units import counted
from plimsoll.data.encoding.choice import template_in_words
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import Fitter
from plimsoll.data.encoding.tokenizer import equivalent_shas
from plimsoll.data.reading.names import numbered_apart, public_name
from plimsoll.data.reading.rows import (
    IGNORE,
    ChatOptions,
    Example,
    PlainText,
    Preference,
    PromptFormat,
    RowLocation,
    TokenIds,
)
from plimsoll.data.shards.corpus import Sample
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.ranks import Ranks
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.configs import position_limit
from plimsoll.model.towers import placeholder_ids
from plimsoll.training.blending import SourceShare, shares_in_words
from plimsoll.training.continuing import continuing, earlier_files, fitted_to_earlier
from plimsoll.training.dataset import MAX_SAMPLE_TOKENS
from plimsoll.training.preferences import find_run_data, warn_of_one_label
from plimsoll.training.prompt_formats import warn_of_another_format
from plimsoll.training.same_run import OwnFiles
from plimsoll.training.sources import FoundData
from plimsoll.training.spec import load_model_files
from plimsoll.training.warmstart import shaped_by_earlier_model

log = logging.getLogger(__name__)

_MOST_TOKENS = 4_000_000
_KINDS = {
    "text": "plain text",
    "ids": "token ids",
    "completion": "prompts and completions",
    "question": "questions and answers",
    "alpaca": "Alpaca instructions",
}
_NOTHING_CUT = "Nothing is truncated: --seq-len defaults to the longest sample."

_Encoded = Iterator[tuple[RowLocation, Example, Sample]]


@dataclass(frozen=True)
class Shown:
    origin: str
    tokens: int
    targets: int
    stretches: list[tuple[str, bool]]
    """The decoded text, and whether it is a target."""


@dataclass(frozen=True, repr=False)
class Preview:
    """It has been printed already, so a notebook need not show it again."""

    facts: list[tuple[str, str]]
    samples: list[Shown]
    unit: str
    """What the histogram counts."""
    histogram: dict[tuple[int, int], int]
    truncation: str


@dataclass
class _Survey:
    shown: list[Shown] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    """Of the samples, or of the documents that are read in pieces."""
    rows: int = 0
    divided: int = 0
    """The rows that became several samples."""
    whole: list[int] = field(default_factory=list)
    """The lengths of the samples that packing does not divide."""
    good: int = 0
    bad: int = 0
    """Of preferences, the chosen and the rejected replies that are trained on."""
    is_all: bool = True

    @classmethod
    def of_all(cls, surveys: Collection[Self]) -> Self:
        sums = {name: reduce(add, (getattr(each, name) for each in surveys)) for name in vars(cls())}
        return replace(cls(**sums), is_all=all(each.is_all for each in surveys))

    @property
    def extent(self) -> str:
        return "the first " * (not self.is_all) + counted(self.rows, "row")


def _as_the_run_would_begin(
    given: Settings,
) -> tuple[FoundData, tuple[Settings, PreTrainedTokenizerBase, Blueprint], PromptFormat | None]:
    """The data, the model's files, and the format of the run that it continues from."""

    def find(given: Settings) -> tuple[Settings, FoundData]:
        return find_run_data(given, with_defaults(given, world_size=1), Ranks(torch.device("cpu")))[:2]

    # One that has begun needs the earlier run no longer.
    if given.continue_from is None or given.earlier_run:
        settings, found = find(given := shaped_by_earlier_model(given))
        return found, load_model_files(settings, given, found), None
    with earlier_files(given.continue_from) as folder:
        settings, found = find(continuing(given, folder))
        files = fitted_to_earlier(Records.read(folder), *OwnFiles.at(folder, settings).load(settings), found)
        return found, files, PromptFormat.in_folder(folder)


def preview(given: Settings, samples: int, most_rows: int) -> Preview:
    found, (settings, tokenizer, blueprint), known = _as_the_run_would_begin(given)
    if isinstance(found.content, Mix):
        found.content.require_tokenizer(equivalent_shas(tokenizer), str(settings.tokenizer))
    prompts, packed = found.manner(settings.pack)
    is_cut = settings.cuts_rows or packed or settings.streaming
    limit = (settings.model and position_limit(blueprint.config)) or MAX_SAMPLE_TOKENS
    seq_len = settings.seq_len if is_cut else limit
    encoder = Encoder(tokenizer, ChatOptions.of(settings), placeholder_ids(blueprint.config))
    fitter = Fitter(seq_len, packed, settings.skip_broken_rows)
    show = partial(_shown, tokenizer, seq_len)
    surveys = {
        name: _survey(rows, fitter, most_rows, samples, show) for name, rows in _sources(found, encoder, packed, fitter)
    }
    survey = _Survey.of_all(surveys.values())
    losses, findings = fitter.losses(), fitter.findings()
    for warning in findings.model_copy(update={"rows_truncated": 0}).warnings(seq_len, packed):
        log.warning("%s", warning)
    if not findings.longest:
        raise losses.nothing_to_learn(found.source.name, seq_len)
    prompts = prompts if isinstance(found.content, Mix) else encoder.record(findings.prompts)
    warn_of_another_format(settings, prompts, tokenizer, known)
    is_judged = settings.objective in PREFERENCES
    lengths, unit = survey.lengths, "side" if is_judged else "sample" if survey.divided else "row"
    shares = [SourceShare(name, each.extent, sum(each.lengths)) for name, each in surveys.items()]
    of = "the tokens" if survey.is_all else "these rows' tokens"
    extent = survey.extent + f" as {len(lengths):,} samples" * bool(survey.divided)
    median = statistics.median_low(length for length in lengths if length)
    sizes = f"{sum(lengths):,} tokens; median {median:,}, longest {max(lengths):,}"
    facts = [
        ("Data", f"{found.source.name}: {extent}, {sizes}"),
        *(("", line) for line in shares_in_words(shares, settings.data_weights, of)),
        (
            "Read as",
            f"chats, {template_in_words(tokenizer, settings.chat_template)}"
            if prompts.kind == "chat"
            else _KINDS[prompts.kind],
        ),
        ("Tokenizer", f"{settings.tokenizer}: {len(tokenizer):,} tokens"),
    ]
    if is_judged:
        facts.append(("Objective", _judged_replies(settings, survey, found.source.name)))
    if prompts.kind == "chat":
        facts.append(("Stops at", ", ".join(tokenizer.decode([token]) for token in encoder.stop_ids(prompts))))
    if survey.divided:
        why = "since the template writes a reply otherwise once the chat goes on"
        facts.append(("Rounds", f"several samples for {counted(survey.divided, 'row')}, {why}"))
    if packed:
        cut = _packing(survey, settings, limit)
    else:
        cut = _truncation(lengths, seq_len, unit, is_cut) if is_cut or max(lengths) > seq_len else _NOTHING_CUT
    return Preview(facts, survey.shown, unit, _histogram(lengths), cut)


def _survey(
    encoded: _Encoded,
    fitter: Fitter,
    most_rows: int,
    most_shown: int,
    show: Callable[[str, Sample], Shown],
) -> _Survey:
    """A row that is shown is shown with all its samples."""
    survey, tokens, rows_shown = _Survey(), 0, 0
    for _, group in itertools.groupby(encoded, lambda each: id(each[1])):
        if survey.rows == most_rows or tokens >= _MOST_TOKENS:
            return replace(survey, is_all=False)
        origins, examples, wholes = zip(*group, strict=True)
        origin, example = origins[0], examples[0]
        tokens += sum(map(len, wholes))
        if isinstance(example, Preference):
            sides = _sides(survey, fitter, origin, example, wholes[0])
            if sides and rows_shown < most_shown:
                rows_shown += 1
                survey.shown += [show(f"{origin}, {name}", side) for name, side in sides.items()]
            continue
        if survey.lengths and isinstance(example, PlainText) and not example.opens:
            survey.lengths[-1] += len(wholes[0])
        else:
            survey.lengths += map(len, wholes)
            survey.rows += 1
        survey.whole += [len(each) for each in wholes if (each.labels == IGNORE).any()]
        survey.divided += len(wholes) > 1
        kept = list(filter(None, [fitter.fit(origin, example, whole) for whole in wholes]))
        if kept and rows_shown < most_shown:
            rows_shown += 1
            for number, sample in enumerate(kept, start=1):
                survey.shown.append(show(f"{origin}" + f", sample {number} of {len(kept)}" * (len(kept) > 1), sample))
    return survey


def _sides(survey: _Survey, fitter: Fitter, origin: RowLocation, row: Preference, whole: Sample) -> dict[str, Sample]:
    """Those that are trained on, by their names."""
    survey.rows += 1
    survey.lengths += map(len, whole.documents())
    if (kept := fitter.fit(origin, row, whole)) is None:
        return {}
    survey.good += row.chosen is not None
    survey.bad += row.rejected is not None
    names = ["chosen", "rejected"] if len(row.sides) == 2 else [f"label {str(kept.is_good).lower()}"]
    return dict(zip(names, kept.documents(), strict=True))


def _judged_replies(settings: Settings, survey: _Survey, name: str) -> str:
    if settings.objective != "kto":
        return f"{settings.objective}, on {counted(survey.good, 'pair')}"
    if survey.is_all:
        warn_of_one_label(name, survey.good, survey.good + survey.bad)
    return f"kto, on {survey.good:,} good and {survey.bad:,} bad replies"


def _sources(found: FoundData, encoder: Encoder, packed: bool, fitter: Fitter) -> Iterator[tuple[str, _Encoded]]:
    if isinstance(found.content, Mix):
        yield found.source.name, _rows_of_mix(found.content, found.source.name)
        return
    listings = found.content.packed(packed).by_source
    for name, listing in zip(numbered_apart(public_name(each.source.name) for each in listings), listings, strict=True):
        yield name, encoder.encode(listing.examples(fitter.broken), fitter.broken)


def _rows_of_mix(mix: Mix, name: str) -> _Encoded:
    corpus = mix.training(mix.stream("train").tokens, pack=False)
    for entry in itertools.chain.from_iterable(corpus.slabs()):
        yield RowLocation(name, entry.number + 1, "row"), TokenIds([], []), corpus.read(entry)


def _shown(tokenizer: PreTrainedTokenizerBase, seq_len: int, origin: str, sample: Sample) -> Shown:
    sample = sample.part(0, seq_len)
    ids = sample.tokens.tolist()
    is_target = [label != IGNORE for label in sample.labels.tolist()]
    stretches, stop, done = [], 0, 0
    for kind, run in itertools.groupby(is_target):
        stop += len(list(run))
        # Decoded from the start, since a tokenizer may drop the space before a text's first word.
        text = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
        stretches.append((text[done:], kind))
        done = len(text)
    return Shown(origin, len(sample), len(sample.targets), stretches)


def _histogram(lengths: list[int]) -> dict[tuple[int, int], int]:
    """In powers of two, as --seq-len usually is."""
    counts = Counter(max(0, length - 1).bit_length() for length in lengths)
    return {((2**bits // 2 + 1) * bool(bits), 2**bits): counts[bits] for bits in range(min(counts), max(counts) + 1)}


def _packing(survey: _Survey, settings: Settings, limit: int) -> str:
    seq_len, longest = settings.seq_len, 0 if settings.cross_document else max(survey.whole, default=0)
    if longest > seq_len and (settings.cuts_rows or settings.streaming or settings.auto_grow):
        long = counted(sum(length > seq_len for length in survey.whole), "row")
        return f"A row with a prompt stays in one window, so --seq-len {seq_len} truncates {long}."
    if longest > limit:
        return _truncation(survey.whole, limit, "row", is_cut=False)
    seq_len = max(seq_len, longest)
    windows = counted(-(-sum(survey.lengths) // seq_len), "window")
    return f"Nothing is truncated: these rows are packed into {windows} of --seq-len {seq_len}."


def _truncation(lengths: list[int], seq_len: int, unit: str, is_cut: bool) -> str:
    excess = [length - seq_len for length in lengths if length > seq_len]
    if not is_cut:
        return (
            f"{len(excess):,} of {counted(len(lengths), unit)} are longer than the model's limit, so `train` refuses "
            f"them. --seq-len {seq_len} truncates them."
        )
    return (
        f"{len(excess):,} of {counted(len(lengths), unit)} ({len(excess) / len(lengths):.1%}) are truncated at "
        f"--seq-len {seq_len}, which drops {sum(excess) / sum(lengths):.1%} of the tokens."
    )
