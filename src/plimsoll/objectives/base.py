"""What the trainer asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from plimsoll.checkpoint.state import Progress
from plimsoll.config.settings import Batching
from plimsoll.data.sampling.batches import Batch
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import Entry, Sample
from plimsoll.model.network import Network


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
    def collate(self, samples: Sequence[Sample], batching: Batching) -> Batch:
        """A micro-batch. All the sequences that one sample's loss needs go into it together."""

    @abstractmethod
    def begin_step(self, step: Step, progress: Progress) -> None:
        """Take what the loss needs of the step as a whole, and of the steps before it."""

    @abstractmethod
    def score(self, network: Network, batch: Batch, factor: float | None) -> Scored:
        """An engine that will differentiate `factor` times the loss says so."""

    @abstractmethod
    def end_step(self, sums: Sequence[float], divisor: int, progress: Progress) -> dict[str, float]:
        """Leave in `progress` what later steps need, and give the step's metrics. `loss` is one of them."""
