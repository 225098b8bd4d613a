"""Making a mixture's own forward send each token where some kernels sent it.

Rounding may tip a token to another expert, which changes gradients by far more than a kernel is allowed to. It is the
model's own forward that follows, so the kernels run, and are compiled, just as they will train.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from plimsoll.data.sampling.batches import Batch
from plimsoll.model.network import Network
from plimsoll.model.routing import Routes

Choices = dict[tuple[int, ...], dict[int, Tensor]]
"""For a sample's tokens, the experts that each mixture chose."""


@contextmanager
def noting_routes(network: Network) -> Iterator[Choices]:
    choices: Choices = {}

    def note(batch: Batch, routes: Mapping[int, Routes]) -> None:
        for tokens, rows in _samples(batch):
            choices.setdefault(tokens, {number: each.chosen[rows] for number, each in routes.items()})

    network.routers.observer = note
    try:
        yield choices
    finally:
        network.routers.observer = None


@contextmanager
def following_routes(network: Network, choices: Choices) -> Iterator[None]:
    """For micro-batches of one sample."""
    modes = [_Choosing(mixture.size) for mixture in network.routers.mixtures]

    def look_up(_: nn.Module, inputs: tuple[Batch, ...]) -> None:
        tokens, _rows = next(_samples(inputs[0]))
        for number, mode in enumerate(modes):
            mode.chosen = choices.get(tokens, {}).get(number)

    with ExitStack() as stack:
        stack.enter_context(network.register_forward_pre_hook(look_up))
        for mixture, mode in zip(network.routers.mixtures, modes, strict=True):
            stack.enter_context(mixture.router.register_forward_pre_hook(mode.begin))
            stack.enter_context(mixture.router.register_forward_hook(mode.end, always_call=True))
        yield


def _samples(batch: Batch) -> Iterator[tuple[tuple[int, ...], slice]]:
    ids, is_real, edges = (
        batch.input_ids.flatten().tolist(),
        batch.attention_mask.flatten().tolist(),
        batch.host_boundaries,
    )
    for start, end in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        rows = slice(start, start + sum(is_real[start:end]))
        yield tuple(ids[rows]), rows


class _Choosing(TorchFunctionMode):
    """Answers a router's `topk` over its experts, and leaves it to weigh them in its own way."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self._experts, self._entered = experts, ExitStack()
        self.chosen: Tensor | None = None

    def begin(self, *_: object) -> None:
        self._entered.enter_context(self)

    def end(self, *_: object) -> None:
        self._entered.close()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or self.chosen is None:
            return result
        if args[0].shape[-1] != self._experts or result.indices.shape != self.chosen.shape:
            return result
        return torch.return_types.topk((args[0].gather(-1, self.chosen), self.chosen))
