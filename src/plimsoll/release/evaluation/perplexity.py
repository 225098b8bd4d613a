"""Perplexity on any data that the trainer reads. It is cut and scored as validation data is, so the figures agree."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from plimsoll.checkpoint.saved import SavedModel
from plimsoll.config.given_rows import names_rows
from plimsoll.config.settings import Settings
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import require_embeddings
from plimsoll.data.encoding.tokenizer import equivalent_shas
from plimsoll.data.reading.rows import ChatOptions, FieldNames, PromptFormat, judged
from plimsoll.data.reading.source import Listing, Source, is_hub_name, pinned
from plimsoll.data.reading.splits import MissingSplitError
from plimsoll.data.sampling.batches import CutRules, collate, cut
from plimsoll.data.shards.cache import cache_folder, open_tokenized, tokenized
from plimsoll.data.shards.corpus import Corpus, Sample, fingerprint_of
from plimsoll.data.shards.mix import Mix, find_mix
from plimsoll.data.shards.packing import by_document
from plimsoll.errors import InputError
from plimsoll.model.configs import position_limit
from plimsoll.model.network import Kernel, Network
from plimsoll.objectives.base import CausalLm
from plimsoll.objectives.text_score import TextScore, target_bytes
from plimsoll.release.evaluation.results import Score
from plimsoll.release.loading import require_finite
from plimsoll.release.options import EvaluationOptions

log = logging.getLogger(__name__)

_LONGEST_ROW = 1 << 15
"""For a model that has no limit of its own."""


class Perplexity:
    def __init__(
        self, data: str, seq_len: int, saved: SavedModel, tokenizer: PreTrainedTokenizerBase, options: EvaluationOptions
    ) -> None:
        self._seq_len, self._tokenizer = seq_len, tokenizer
        self._content = _find(data, options)
        split = self._content.source.split if isinstance(self._content, Listing) else None
        parts = [data if is_hub_name(data) else Path(data).absolute().name, options.data_config, split]
        self.name = " ".join(filter(None, parts))
        # A run that is older than the setting had plain windows.
        self._cross_document = saved.settings.get("cross_document", bool(saved.settings))
        trained = PromptFormat.in_folder(saved.folder)
        # A run on plain text says nothing of how the model takes pairs.
        self._chats = trained.options if trained and trained.kind != "text" else ChatOptions()
        if isinstance(self._content, Mix):
            self._pack = _packs(self._content.manifest.prompts, trained, saved, options)
            self._keep_rows_whole(self._content.manifest.pack if self._pack is None else self._pack, saved, options)
            content = self._corpus.fingerprint
        else:
            first = self._content.first
            if judged(first) == "chosen":
                log.info("%s has pairs. The perplexity is that of their chosen replies.", self.name)
            prompts = PromptFormat.of(Encoder(tokenizer, self._chats).as_trained(first))
            packs = _packs(prompts, trained, saved, options)
            self._pack = prompts.kind == "text" if packs is None else packs
            self._content = self._content.packed(self._pack)
            self._keep_rows_whole(self._pack, saved, options)
            content = fingerprint_of(
                self._content.fingerprint(), self._pack, *[prompts.format] * (prompts.kind != "text")
            )
            content = fingerprint_of(content, "documents") if self._pack and not self._cross_document else content
        self.conditions = {"content_sha": content, "seq_len": self._seq_len}

    def _keep_rows_whole(self, is_packed: bool, saved: SavedModel, options: EvaluationOptions) -> None:
        """The --seq-len of a run that cut nothing is only the length of its own longest row."""
        if options.seq_len or saved.settings.get("cuts_rows", bool(saved.settings)):
            return
        limit = position_limit(saved.blueprint.config) or _LONGEST_ROW
        self._seq_len = max(self._seq_len, min(limit, Settings().seq_len)) if is_packed else limit

    @torch.no_grad()
    def measure(self, model: PreTrainedModel, batch_size: int, limit: int | None) -> list[Score]:
        network = Network(model, CausalLm().loss).eval()
        # Where there is a fused loss, a batch's logits never exist at once.
        if network.fused_head is not None:
            network.use(network.kernels.adding(Kernel.FUSED_LOSS))
        loss, examples, targets, text_bytes = 0.0, 0, 0, 0
        for slab in self._slabs(32 * batch_size, limit):
            highest_id = max(int(max(sample.tokens.max(), sample.labels.max())) for sample in slab)
            require_embeddings(self.name, highest_id, model.get_input_embeddings().weight.shape[0])
            for documents in _batches(slab, batch_size * self._corpus.longest, network.cut_rules):
                batch_loss = network(collate(documents, "pad").to(model.device))
                require_finite(batch_loss)
                loss += batch_loss.item()
            examples += len(slab)
            targets += sum(len(sample.targets) for sample in slab)
            text_bytes += sum(target_bytes(sample, self._tokenizer) for sample in slab)
        if not targets:
            raise InputError(f"No token of {self.name} that was read is a target.", "Raise --limit, or use --no-pack.")
        return [
            Score(task=self.name, metric=name, value=value if math.isfinite(value) else None, examples=examples)
            for name, value in TextScore(loss, targets, text_bytes).figures().items()
        ]

    def _slabs(self, size: int, limit: int | None) -> Iterator[list[Sample]]:
        corpus = self._corpus
        entries = itertools.islice((entry for slab in corpus.slabs() for entry in slab if entry.targets), limit)
        while slab := list(itertools.islice(entries, size)):
            yield [corpus.read(entry) for entry in slab]

    @cached_property
    def _corpus(self) -> Corpus:
        return self._open() if self._cross_document else by_document(self._open(), self.name)

    def _open(self) -> Corpus:
        content, seq_len = self._content, self._seq_len
        if isinstance(content, Listing):
            folder = tokenized(content, self._tokenizer, seq_len, bool(self._pack), cache_folder(None), self._chats)
            return open_tokenized(folder, content, self.name, seq_len)[0]
        content.require_tokenizer(equivalent_shas(self._tokenizer), "the model")
        if (held_out := content.validation(seq_len, self._pack)) is None:
            raise InputError(f"The mix {self.name} holds nothing out.", "Build it with a val_frac, or give other data.")
        return held_out


def _batches(samples: list[Sample], budget: int, rules: CutRules) -> Iterator[list[Sample]]:
    documents = [document for sample in samples for document in sample.documents()]
    for piece in cut([document.entry(number) for number, document in enumerate(documents)], budget, "pad", rules):
        yield [documents[entry.number] for entry in piece]


def _packs(
    prompts: PromptFormat, trained: PromptFormat | None, saved: SavedModel, options: EvaluationOptions
) -> bool | None:
    """As the flag says; or as the run did, if this is data of its kind."""
    is_as_in_the_run = options.pack is None and trained is not None and trained.kind == prompts.kind
    return saved.settings.get("pack") if is_as_in_the_run else options.pack


def _find(data: str, options: EvaluationOptions) -> Mix | Listing:
    fields = FieldNames(options.text_field, options.prompt_field, options.response_field)
    where = (data, options.data_config, options.data_split, None)
    source = pinned(Source(*where, fields, options.skip_broken_rows, encoding=options.encoding, is_trained_on=False))
    source = replace(source, cache=cache_folder(None)) if names_rows(data) else source
    if source.config is None and source.split is None and (mix := find_mix(data, cache_folder(None), source.revision)):
        return Mix(mix)
    # Unasked, the training split is the one that nobody wants a score on.
    for split in ("validation", "test") if source.split is None and source.may_have_splits else ():
        with suppress(MissingSplitError):
            return Listing.of(replace(source, split=split))
    return Listing.of(source)
