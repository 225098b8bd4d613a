"""Distillation: at each target, the student learns the teacher's whole distribution."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch.nn import functional

from plimsoll.data.sampling.batches import Batch
from plimsoll.data.shards.corpus import Entry
from plimsoll.model.network import Network
from plimsoll.model.ops.kl import SoftLoss
from plimsoll.model.teacher import Student
from plimsoll.objectives.base import Objective, Scored

_SUMS = ("loss", "kl", "cross_entropy")


class Distill(Objective):
    """The mean of a `SoftLoss` over a step's targets."""

    n_sums = len(_SUMS)

    def __init__(self, loss: SoftLoss) -> None:
        self._loss = loss

    def divisor(self, entries: Sequence[Entry]) -> int:
        return sum(entry.targets for entry in entries)

    def score(self, network: Network, batch: Batch, factor: float | None) -> Scored:
        assert isinstance(network, Student)
        # The teacher goes first, so its activations are gone before the student keeps any.
        teacher, chunk = network.teacher, network.loss_chunk
        teachers = teacher.logits(teacher.outputs(batch), chunk)
        if (head := network.head_in_use) is not None:
            operation = partial(self._loss.fused, teachers)
            loss, terms = head(network.target_states(batch), batch.target_ids, chunk, factor, operation)
        else:
            logits = network.target_logits(batch).float()
            kl = sum(map(self._loss.kl, logits.split(chunk), teachers), start=logits.new_zeros(()))
            terms = torch.stack([kl, functional.cross_entropy(logits, batch.target_ids, reduction="sum")])
            loss = self._loss.mixed(*terms)
        return Scored(loss, torch.cat([loss[None], terms]).detach())

    def metrics(self, sums: Sequence[float], divisor: int) -> dict[str, float]:
        return {name: total / divisor if divisor else math.nan for name, total in zip(_SUMS, sums, strict=True)}

    def text_loss(self, sums: Sequence[float]) -> float | None:
        return sums[_SUMS.index("cross_entropy")]
