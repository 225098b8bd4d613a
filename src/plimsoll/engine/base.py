"""What the training loop may ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from plimsoll.checkpoint.state import Scaler
from plimsoll.data.batch import Batch
from plimsoll.engine.footprint import Footprint
from plimsoll.memory.meter import Meter
from plimsoll.model.objective import Objective

BuildObjective = Callable[[torch.dtype], Objective]
"""An engine builds its own model, because ZeRO-3 has to shard it while it loads."""


SCALE_GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class Update:
    grad_norm: float
    """Unscaled, and before clipping."""
    applied: bool


# Both take a parameter's name, and give whole tensors on the host. They may be collective, so every rank must ask for
# the same names in the same order.
WeightSource = Callable[[str], Tensor]
StateSource = Callable[[str], Iterator[tuple[str, Tensor]]]


class Engine(ABC):
    """Methods are collective, except `backward` and `evaluate` on an engine that `recovers_in_place`."""

    objective: Objective
    recovers_in_place: bool
    """Whether a rank's micro-batches are its own business, so that it can drop them after an OOM and start over.
    If not, every rank must run the same number of them."""

    @abstractmethod
    def backward(self, batch: Batch, weight: float) -> Tensor:
        """Add the gradient of `weight` x the batch's summed loss, and return that sum."""

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        """The batch's summed loss, with no dropout and no gradient."""
        self.objective.eval()
        try:
            return self._forward(batch)
        finally:
            self.objective.train()

    @abstractmethod
    def _forward(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def drop_gradients(self) -> None: ...

    @abstractmethod
    def step(self, lr: float) -> Update:
        """Sum the gradients over the ranks, unscale, clip, and update, unless they are not finite."""

    @abstractmethod
    def prepare_probe(self, meter: Meter, unsharded: Footprint) -> Footprint:
        """Allocate what the collectives need, and say what this rank's optimizer needs. Called once, before a step."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole fp32 weights and the buffers, one at a time, under the model's own names."""

    @abstractmethod
    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        """(parameter name, key, whole tensor), one at a time."""

    @abstractmethod
    def load_weights(self, source: WeightSource, names: Iterable[str] | None = None) -> None:
        """All of them, unless `names` says which."""

    @abstractmethod
    def load_optimizer_state(self, source: StateSource) -> None: ...

    @abstractmethod
    def scaler(self) -> Scaler | None:
        """`None` unless the engine runs in fp16."""

    @abstractmethod
    def load_scaler(self, state: Scaler) -> None:
        """Ignored unless the engine runs in fp16."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the model and the optimizer."""
