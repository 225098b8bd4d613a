"""What the training loop may ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plimsoll.checkpoint.state import Scaler
from plimsoll.data.sampling.batches import Batch
from plimsoll.engine.footprint import Footprint
from plimsoll.memory.meter import Meter
from plimsoll.model.network import Objective, Route

BuildObjective = Callable[[torch.dtype], Objective]
"""An engine builds its own model, because ZeRO-3 has to shard it while it loads."""

_SCALE_GROWTH_INTERVAL = 2000
_SAMPLED_ELEMENTS = 4096


@dataclass(frozen=True)
class Update:
    loss: float
    """Summed over the step's targets on all ranks."""
    grad_norm: float
    """Unscaled, and before clipping."""
    applied: bool


@dataclass(frozen=True)
class Rehearsal:
    """What some micro-batches give on this rank, small enough to keep beside another route's."""

    loss: float
    gradients: dict[str, Tensor]
    """A `sample_of` each parameter's."""
    grad_norm: float = 0.0
    """Zero where it is not Plimsoll's code that computes it."""


def sample_of(gradient: Tensor) -> Tensor:
    """The same elements each time, at random, since even steps could all fall in one column."""
    places = torch.randint(gradient.numel(), (_SAMPLED_ELEMENTS,), generator=torch.Generator().manual_seed(0))
    flat = gradient.flatten()
    return (flat if len(flat) <= _SAMPLED_ELEMENTS else flat[places.to(flat.device)]).to(torch.float32, copy=True)


def next_scale(scaler: Scaler, applied: bool) -> Scaler:
    """The rule of torch's GradScaler, which itself keeps the scale on the device, and waits for it."""
    if not applied:
        return Scaler(scale=scaler.scale / 2)
    if scaler.steps_since_change + 1 == _SCALE_GROWTH_INTERVAL:
        return Scaler(scale=scaler.scale * 2)
    return Scaler(scale=scaler.scale, steps_since_change=scaler.steps_since_change + 1)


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
    accumulates_in_place = False
    """Whether each parameter's `grad` is its fp32 total, and is never replaced."""
    _scaler: Scaler | None

    @abstractmethod
    def take(self, route: Route) -> None: ...

    @abstractmethod
    def rehearse(self, batches: Sequence[Batch], weight: float) -> Rehearsal:
        """As `backward` and `step` would compute it, with no loss scale. It leaves no gradient, and moves nothing."""

    @abstractmethod
    def backward(self, batch: Batch, weight: float, is_last: bool = False) -> None:
        """Add the gradient of `weight` x the batch's summed loss. After a rank's last, its gradients may be sent."""

    @property
    def has_sent_gradients(self) -> bool:
        """If so, this rank can no longer start over alone."""
        return False

    def send_gradients(self) -> None:  # noqa: B027 (an engine may leave it all to `step`)
        """Send what is not on its way yet, without waiting. Every rank does, even one that has given up."""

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
    def drop_gradients(self) -> None:
        """And their loss."""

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

    def scaler(self) -> Scaler | None:
        """`None` unless the engine runs in fp16."""
        return self._scaler

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale if self._scaler else 1.0

    def load_scaler(self, state: Scaler) -> None:
        """Ignored unless the engine runs in fp16."""
        self._scaler = self._scaler and state

    @abstractmethod
    def close(self) -> None:
        """Let go of the model and the optimizer."""
