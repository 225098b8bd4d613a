"""What the trainer asks of an objective, and the plainest one: next-token prediction."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from plimsoll.checkpoint.log_probs import LogProbs
from plimsoll.checkpoint.state import Progress
from plimsoll.data.sampling.batches import Batch, RankShare
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import Corpus, Entry
from plimsoll.model.network import Network
from plimsoll.model.ops.layers import summed_loss

Measure = Callable[[Corpus, Sequence[Entry]], LogProbs]
"""What the model now gives some samples' documents, with no gradient. All ranks call it together."""


class Scored(NamedTuple):
    """What a micro-batch gives."""

    loss: Tensor
    """The sum that is differentiated."""
    sums: Tensor
    """An fp32 vector with no gradient, which is added up over a step's micro-batches and ranks. The first of them is
    the loss as it is reported."""


class Objective(ABC):
    """A sum over samples, divided by a count that is known before any forward. That is why the cut cannot matter."""

    n_sums: int

    @abstractmethod
    def divisor(self, entries: Sequence[Entry]) -> int:
        """For a whole step, over all ranks. A step whose divisor is 0 is skipped."""

    @abstractmethod
    def score(self, network: Network, batch: Batch, factor: float | None) -> Scored:
        """An engine that will differentiate `factor` times the loss says so.

        The checks before step 1 bring batches that are not `annotated`. Those must take the same kernels and memory.
        """

    @abstractmethod
    def metrics(self, sums: Sequence[float], divisor: int) -> dict[str, float]:
        """Of a step or a validation. `loss` is one of them."""

    def text_loss(self, sums: Sequence[float]) -> float | None:
        """The summed cross-entropy, if a perplexity means something."""
        return None

    def begin_step(self, step: Step, progress: Progress) -> None:  # noqa: B027
        """Take what the loss needs of the steps before."""

    def end_step(self, sums: Sequence[float], divisor: int, progress: Progress) -> dict[str, float]:
        """Leave in `progress` what later steps need, and give the step's metrics."""
        return self.metrics(sums, divisor)

    def prepare(self, corpus: Corpus, entries: Sequence[Entry], measure: Measure) -> None:  # noqa: B027
        """Take what the loss needs of all ranks' samples together, in a step or a validation."""

    def measured_first(self, pieces: Sequence[list[Entry]]) -> list[list[Entry]]:
        """The documents of a rank's micro-batches whose log-probabilities another micro-batch needs."""
        return []

    def annotated(self, batch: Batch, piece: Sequence[Entry], share: RankShare, measured: LogProbs) -> Batch:
        """With what the loss needs beside the tokens. It is still on the host."""
        return batch

    def referred_to(self, corpus: Corpus, entries: Sequence[Entry]) -> list[tuple[Corpus, Sequence[Entry]]]:
        """The samples for which these need the reference's log-probabilities."""
        return []


class CausalLm(Objective):
    """The mean cross-entropy of a step's targets. Its second sum counts those that the model finds likeliest."""

    n_sums = 2

    def divisor(self, entries: Sequence[Entry]) -> int:
        return sum(entry.targets for entry in entries)

    def score(self, network: Network, batch: Batch, factor: float | None) -> Scored:
        loss, likeliest = self._loss_and_likeliest(network, batch, factor)
        return Scored(loss, torch.stack([loss.detach(), (likeliest == batch.target_ids).sum(dtype=torch.float32)]))

    def metrics(self, sums: Sequence[float], divisor: int) -> dict[str, float]:
        loss, accuracy = (total / divisor if divisor else math.nan for total in sums)
        # Logits that are not finite have no largest.
        return {"loss": loss, "accuracy": accuracy if math.isfinite(loss) else math.nan}

    def text_loss(self, sums: Sequence[float]) -> float | None:
        return sums[0]

    def loss(self, network: Network, batch: Batch, factor: float | None) -> Tensor:
        """The sum over the micro-batch."""
        return self._loss_and_likeliest(network, batch, factor)[0]

    def _loss_and_likeliest(self, network: Network, batch: Batch, factor: float | None) -> tuple[Tensor, Tensor]:
        targets = batch.target_ids
        if (head := network.head_in_use) is not None:
            likeliest = torch.empty_like(targets)
            operation = partial(summed_loss, likeliest=likeliest)
            return head(network.target_states(batch), targets, network.loss_chunk, factor, operation), likeliest
        # From the logits, not from `labels`: not every model shifts those, and each averages them its own way.
        logits = network.target_logits(batch).float()
        return functional.cross_entropy(logits, targets, reduction="sum"), logits.argmax(dim=1)
