"""What `plimsoll preview` shows: the first rows of the data, read and tokenized just as training does it."""

import itertools
import logging
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import Settings
from plimsoll.config.units import counted
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import Fitter
from plimsoll.data.encoding.tokenizer import equivalent_shas
from plimsoll.data.reading.rows import IGNORE, Example, PlainText, PromptFormat, RowLocation, TokenIds
from plimsoll.data.shards.corpus import Sample
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.ranks import Ranks
from plimsoll.training.sources import FoundData, find_data
from plimsoll.training.spec import load_model_files

log = logging.getLogger(__name__)

_MOST_TOKENS = 4_000_000


@dataclass(frozen=True)
class Shown:
    origin: RowLocation
    tokens: int
    targets: int
    stretches: list[tuple[str, bool]]
    """The decoded text, and whether it is a target."""


@dataclass(frozen=True)
class Preview:
    facts: list[tuple[str, str]]
    samples: list[Shown]
    histogram: dict[tuple[int, int], int]
    truncation: str


def preview(given: Settings, samples: int, most_rows: int) -> Preview:
    settings = with_defaults(given, world_size=1)
    found, _ = find_data(settings, Ranks(torch.device("cpu")))
    settings, tokenizer, _ = load_model_files(settings, given, found)
    if isinstance(found.content, Mix):
        found.content.require_tokenizer(equivalent_shas(tokenizer), str(settings.tokenizer))
    prompts, packed = found.manner(settings.pack)
    fitter = Fitter(settings.seq_len, packed, settings.skip_broken_rows)
    shown: list[Shown] = []
    lengths: list[int] = []
    tokens, is_all = 0, True
    for origin, example, whole in _rows(found, Encoder(tokenizer), packed, fitter):
        if len(lengths) == most_rows or tokens >= _MOST_TOKENS:
            is_all = False
            break
        tokens += len(whole)
        if lengths and isinstance(example, PlainText) and not example.opens:
            lengths[-1] += len(whole)
        else:
            lengths.append(len(whole))
        if (sample := fitter.fit(origin, example, whole)) and len(shown) < samples:
            shown.append(_shown(origin, sample.part(0, settings.seq_len), tokenizer))
    losses = fitter.losses()
    for warning in losses.model_copy(update={"rows_truncated": 0}).warnings(settings.seq_len, packed):
        log.warning("%s", warning)
    if not fitter.findings().longest:
        raise losses.nothing_to_learn(found.source.name, settings.seq_len)
    extent = f"{'the first ' * (not is_all)}{counted(len(lengths), 'row')}"
    sizes = f"{tokens:,} tokens; median {statistics.median_low(lengths):,}, longest {max(lengths):,}"
    facts = [
        ("Data", f"{found.source.name}: {extent}, {sizes}"),
        ("Read as", _describe(prompts, tokenizer)),
        ("Tokenizer", f"{settings.tokenizer}: {len(tokenizer):,} tokens"),
    ]
    return Preview(facts, shown, _histogram(lengths), _truncation(lengths, settings.seq_len, packed))


def _rows(
    found: FoundData, encoder: Encoder, packed: bool, fitter: Fitter
) -> Iterator[tuple[RowLocation, Example, Sample]]:
    if isinstance(found.content, Mix):
        stored = found.content.stream("train")
        corpus = found.content.training(stored.tokens, pack=False)
        for entry in itertools.chain.from_iterable(corpus.slabs()):
            yield RowLocation(found.source.name, entry.number + 1, "row"), TokenIds([], []), corpus.read(entry)
    else:
        yield from encoder.encode(found.content.packed(packed).examples(fitter.broken), fitter.broken)


def _shown(origin: RowLocation, sample: Sample, tokenizer: PreTrainedTokenizerBase) -> Shown:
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


def _describe(prompts: PromptFormat, tokenizer: PreTrainedTokenizerBase) -> str:
    return {
        "text": "plain text",
        "ids": "token ids",
        "completion": "prompts and completions",
        "question": "questions and answers",
        "alpaca": "Alpaca instructions",
        "chat": "chats, in the model's template" if tokenizer.chat_template else "chats, in the default template",
    }[prompts.kind]


def _histogram(lengths: list[int]) -> dict[tuple[int, int], int]:
    """In powers of two, as --seq-len usually is."""
    counts = Counter(max(0, length - 1).bit_length() for length in lengths)
    return {((2**bits // 2 + 1) * bool(bits), 2**bits): counts[bits] for bits in range(min(counts), max(counts) + 1)}


def _truncation(lengths: list[int], seq_len: int, packed: bool) -> str:
    if packed:
        windows = counted(-(-sum(lengths) // seq_len), "window")
        return f"Nothing is truncated: these rows are packed into {windows} of --seq-len {seq_len}."
    excess = [length - seq_len for length in lengths if length > seq_len]
    return (
        f"{len(excess):,} of {counted(len(lengths), 'row')} ({len(excess) / len(lengths):.1%}) are truncated at "
        f"--seq-len {seq_len}, which drops {sum(excess) / sum(lengths):.1%} of the tokens."
    )
