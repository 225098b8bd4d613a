"""What the trainer asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from plimsoll.config.settings import Batching
from plimsoll.data.sampling.batches import Batch
from plimsoll.data.shards.corpus import Entry, Sample
from plimsoll.model.network import Network


class Objective(ABC):
    """A sum over samples, divided by a count that is known before any forward. That is why the cut cannot matter."""

    @abstractmethod
    def divisor(self, entries: Sequence[Entry]) -> int:
        """For a whole step, over all ranks. A step whose divisor is 0 is skipped."""

    @abstractmethod
    def collate(self, samples: Sequence[Sample], batching: Batching) -> Batch:
        """A micro-batch. All the sequences that one sample's loss needs go into it together."""

    @abstractmethod
    def loss(self, network: Network, batch: Batch, factor: float | None) -> Tensor:
        """The sum over the micro-batch. An engine that will differentiate `factor` times it says so."""

    @abstractmethod
    def metrics(self, total: float, divisor: int) -> dict[str, float]:
        """For a step's line in metrics.jsonl, from the sum of its losses. `loss` is one of them."""
