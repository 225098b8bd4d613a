"""What the preference losses share: they are functions of whole replies' log-probabilities.

A pair's sides need not share a micro-batch. Where they do not, both are first measured with no gradient. Each side's
micro-batch then takes the other's value as a constant, which gives that side the gradient that it would have had.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plimsoll.checkpoint.log_probs import LogProbs, key_of
from plimsoll.data.reading.rows import IGNORE
from plimsoll.data.sampling.batches import Batch, RankShare
from plimsoll.data.shards.corpus import Corpus, Entry, Sample
from plimsoll.model.network import Network
from plimsoll.objectives.base import Objective, Scored

# Of a log-probability. A lead that is smaller than this is a tie, which another cut could round either way.
ROUNDING = 2e-6


class Replies(NamedTuple):
    """One side of some samples, in fp64: the losses take small differences of large sums."""

    log_prob: Tensor
    reference: Tensor
    targets: Tensor
    prompt_log_prob: Tensor
    """0 unless the objective `scores_prompts`."""
    prompt_targets: Tensor
    is_good: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.log_prob - self.reference

    @property
    def mean(self) -> Tensor:
        return self.log_prob / self.targets


_REPLY, _PROMPT = map(Replies._fields.index, ("log_prob", "prompt_log_prob"))


@dataclass(frozen=True)
class _RepliesBatch(Batch):
    table: Tensor
    """[sample, side, field of `Replies`], less the log-probabilities that this micro-batch will give."""
    cells: Tensor
    """Where in the flattened table each target's goes."""
    reports: Tensor
    """Whether a sample counts in this micro-batch's sums. It does where its first side is."""


class OfReplies(Objective):
    sides: ClassVar[int]
    scores_prompts = False
    """The first side's."""

    def __init__(self, reference: LogProbs | None) -> None:
        self._reference = reference

    @abstractmethod
    def judge(self, sides: Sequence[Replies]) -> Sequence[Tensor]:
        """Each sample's part in each of the sums."""

    def divisor(self, entries: Sequence[Entry]) -> int:
        return len(entries)

    def referred_to(self, corpus: Corpus, entries: Sequence[Entry]) -> list[tuple[Corpus, Sequence[Entry]]]:
        return [] if self._reference is None else [(corpus, entries)]

    def measured_first(self, pieces: Sequence[list[Entry]]) -> list[list[Entry]]:
        counted = ((piece, Counter(entry.number for entry in piece)) for piece in pieces)
        apart = ([entry for entry in piece if counts[entry.number] < self.sides] for piece, counts in counted)
        return [piece for piece in apart if piece]

    def annotated(self, batch: Batch, piece: Sequence[Entry], share: RankShare, measured: LogProbs) -> Batch:
        rows = {number: row for row, number in enumerate(dict.fromkeys(entry.number for entry in piece))}
        here = {(entry.number, entry.document) for entry in piece}
        lines = [
            self._line(document, 0.0 if (number, side) in here else measured[key_of(document)])
            for number in rows
            for side, document in enumerate(share.documents[number])
        ]
        positions, ids, cells = [], [], []
        for entry, document, start in zip(piece, share.read(piece), batch.host_boundaries.tolist(), strict=False):
            is_reply = document.labels[1:] != IGNORE
            taken = np.flatnonzero(is_reply | (self.scores_prompts and entry.document == 0))
            line = (rows[entry.number] * self.sides + entry.document) * len(Replies._fields)
            positions.append(start + taken)
            ids.append(document.tokens[1:][taken].astype(np.int64))
            cells.append(line + np.where(is_reply[taken], _REPLY, _PROMPT))
        targets = {"target_positions": positions, "target_ids": ids, "cells": cells}
        return _RepliesBatch(
            **vars(batch) | {name: torch.from_numpy(np.concatenate(each)) for name, each in targets.items()},
            table=torch.tensor(lines, dtype=torch.float64).view(len(rows), self.sides, -1),
            reports=torch.tensor([(number, 0) in here for number in rows]),
        )

    def score(self, network: Network, batch: Batch, factor: float | None) -> Scored:
        log_probs = network.target_log_probs(batch, factor)
        if not isinstance(batch, _RepliesBatch):
            loss = -log_probs.sum()
            return Scored(loss, functional.pad(loss.detach()[None], (0, self.n_sums - 1)))
        table = batch.table.flatten().index_add(0, batch.cells, log_probs.double()).view_as(batch.table)
        parts = self.judge([Replies(*side.unbind(1)) for side in table.unbind(1)])
        sums = torch.where(batch.reports, torch.stack([each.detach().double() for each in parts]), 0).sum(1)
        return Scored(parts[0].sum().float(), sums.float())

    def _line(self, document: Sample, log_prob: float) -> tuple[float, ...]:
        """The fields of `Replies`."""
        reference = 0.0 if self._reference is None else self._reference[key_of(document)]
        targets = len(document.targets)
        return log_prob, reference, targets, 0.0, len(document) - 1 - targets, document.is_good


def document_log_probs(network: Network, batch: Batch, _factor: float | None) -> Tensor:
    """A `Computation`: the sum over each document's targets."""
    owners = torch.bucketize(batch.target_positions, batch.boundaries.long(), right=True) - 1
    totals = torch.zeros(len(batch.host_boundaries) - 1, dtype=torch.float64, device=owners.device)
    return totals.index_add_(0, owners, network.target_log_probs(batch).double())
