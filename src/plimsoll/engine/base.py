"""What the trainer may ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plimsoll.checkpoint.state import Scaler
from plimsoll.checkpoint.tensors import Slice
from plimsoll.config.settings import Precision, Settings
from plimsoll.data.sampling.batches import Batch
from plimsoll.engine.optimizers import Footprint, OptimizerRecipe
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.specs import spec_of
from plimsoll.memory.execution import Placement
from plimsoll.memory.meter import Meter
from plimsoll.model.network import KernelSet, Network
from plimsoll.objectives.base import Scored

BuildNetwork = Callable[[torch.dtype], Network]
"""An engine builds its own model, because ZeRO-3 has to shard it while it loads."""
_SAMPLED_ELEMENTS = 4096


@dataclass(frozen=True)
class Update:
    sums: list[float]
    """The objective's, over the step's micro-batches on all ranks."""
    grad_norm: float
    """Unscaled, and before clipping."""
    applied: bool
    loss_scale: float


@dataclass(frozen=True)
class Rehearsal:
    """What some micro-batches give on this rank, small enough to keep beside those of other kernels."""

    loss: float
    gradients: dict[str, Tensor]
    """A `sample_of` each parameter's."""
    grad_norm: float = 0.0
    """Zero where it is not Plimsoll's code that computes it."""


def sample_of(gradient: Tensor) -> Tensor:
    """The same elements each time, at random, since even steps could all fall in one column."""
    flat = gradient.flatten()
    if len(flat) > _SAMPLED_ELEMENTS:
        places = torch.randint(len(flat), (_SAMPLED_ELEMENTS,), generator=torch.Generator().manual_seed(0))
        flat = flat[places.to(flat.device)]
    return flat.to(torch.float32, copy=True)


# Both take a parameter's name, and give whole tensors on the host. They may be collective, so every rank must ask for
# the same names in the same order.
WeightSource = Callable[[str], Tensor]
StateSource = Callable[[str], Iterator[tuple[str, Tensor]]]


class Engine(ABC):
    """Owns the weights, the optimizer and the reduction.

    Methods are collective, except `backward` and `evaluate` on an engine whose `spec` says that it `recovers_in_place`.
    """

    network: Network
    accumulates_in_place = False
    """Whether each parameter's `grad` is its fp32 total, and is never replaced."""

    def __init__(
        self, settings: Settings, placement: Placement, precision: Precision, ranks: Ranks, meter: Meter
    ) -> None:
        self.placement, self.spec = placement, spec_of(placement)
        self.precision, self.ranks, self.meter = precision, ranks, meter
        self.scaler = Scaler() if precision == "fp16" else None
        self.writers: Sequence[int] = range(ranks.world_size)
        """The ranks that write a checkpoint's files. A save finds out which."""
        self.narrowed: Sequence[str] = ()
        """The frozen parameters that a checkpoint holds, and of which `load` has left only 16 bits."""
        self._originals: dict[str, Slice] = {}
        self._settings = settings

    @abstractmethod
    def load(self, build: BuildNetwork, recipe: OptimizerRecipe, n_sums: int) -> None:
        """Put the model on the device, and make its optimizer. Called once, first. `n_sums` is the objective's."""

    @abstractmethod
    def use(self, kernels: KernelSet) -> None: ...

    @abstractmethod
    def rehearse(self, batches: Sequence[Batch], weight: float) -> Rehearsal:
        """As `backward` and `step` would compute it, with no loss scale. It leaves no gradient, and moves nothing."""

    @abstractmethod
    def backward(self, batch: Batch, weight: float, is_last: bool = False) -> None:
        """Add the gradient of `weight` x the batch's summed loss, and its sums unless `weight` is 0.

        After a rank's last, its gradients may be sent.
        """

    @property
    def has_sent_gradients(self) -> bool:
        """If so, this rank can no longer start over alone."""
        return False

    def send_gradients(self) -> None:  # noqa: B027 (an engine may leave it all to `step`)
        """Send what is not on its way yet, without waiting. Every rank does, even one that has given up."""

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Any:
        """What the network gives for the batch, with no dropout and no gradient."""
        self.network.eval()
        try:
            return self._forward(batch)
        finally:
            self.network.train()

    @abstractmethod
    def _forward(self, batch: Batch) -> Scored: ...

    @abstractmethod
    def drop_gradients(self) -> None:
        """And the sums."""

    @abstractmethod
    def step(self, lr: float) -> Update:
        """Sum the gradients over the ranks, unscale, clip, and update, unless they are not finite."""

    @abstractmethod
    def prepare_probe(self, unsharded: Footprint) -> Footprint:
        """Allocate what the collectives need, and say what this rank's optimizer needs. Called once, before a step."""

    @abstractmethod
    def slices(self) -> Iterator[Slice]:
        """This rank's part of a checkpoint: weights and buffers, then the optimizer's state under `state_name`.

        Names are the model's own. Over all ranks each element comes exactly once. It is not collective. A save
        goes through them twice, so they should be views: it widens 16-bit weights itself, on the host.
        """

    def _dealt(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Slice]:
        """This rank's share of tensors that all ranks hold. Each goes whole to the writer that has the least so far."""
        # A model's running statistics may differ between the ranks, and the lead's count.
        buffers = {name for name, _ in self.network.model.named_buffers()}
        loads = dict.fromkeys(self.writers, 0)
        for name, tensor in tensors:
            writer = 0 if name in buffers else min(loads, key=loads.__getitem__)
            loads[writer] += tensor.nbytes
            if writer == self.ranks.rank:
                yield Slice.whole(name, tensor)

    def _keep_original(self, name: str, whole: Tensor) -> None:
        """Of one of the `narrowed`, so that it is saved as it came. Each rank keeps a part, if a bit would be lost."""
        self._originals.pop(name, None)
        if not torch.equal(whole.to(DTYPES[self.precision]).to(whole.dtype), whole):
            size, ranks = whole.numel(), self.ranks
            start, stop = (size * rank // ranks.world_size for rank in (ranks.rank, ranks.rank + 1))
            self._originals[name] = Slice(name, tuple(whole.shape), start, whole.flatten()[start:stop].clone())

    @abstractmethod
    def load_weights(self, source: WeightSource, names: Iterable[str] | None = None) -> None:
        """All of them, unless `names` says which."""

    @abstractmethod
    def load_optimizer_state(self, source: StateSource) -> None: ...

    @abstractmethod
    def load_scaler(self, state: Scaler) -> None:
        """Ignored unless the engine runs in fp16."""

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For passes before step 1, which must move neither a generator nor a model's running statistics."""
        device = self.ranks.device
        buffers = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
        self.drop_gradients()
        for name, buffer in self.network.named_buffers():
            buffer.data = buffers.get(name, buffer.data)

    @abstractmethod
    def close(self) -> None:
        """Let go of the model and the optimizer."""
