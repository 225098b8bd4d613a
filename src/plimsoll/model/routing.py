"""Where a model's routers send each token."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plimsoll.data.sampling.batches import Batch
from plimsoll.model.mixtures import mixtures_of


class Routes(NamedTuple):
    """Of one mixture, with a row for each position of a micro-batch."""

    chosen: Tensor
    logits: Tensor | None
    """`None` where the model uses its router's weight, and never calls it."""


class Routers:
    """Hears the routing through hooks that only keep what they see, so a recomputation does what the forward did."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.mixtures = mixtures_of(model)
        self.observer: Callable[[Batch, dict[int, Routes]], None] | None = None
        self._is_listening = False
        self._heard = [_Heard() for _ in self.mixtures]
        for mixture, heard in zip(self.mixtures, self._heard, strict=True):
            mixture.router.register_forward_hook(partial(self._after_router, heard))
            mixture.experts.register_forward_pre_hook(partial(self._before_experts, heard))
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "output_router_logits", False):
                # Or transformers would listen too, with hooks that cannot be compiled.
                config.output_router_logits = False

    @contextmanager
    def listening(self, batch: Batch) -> Iterator[dict[int, Routes]]:
        """Around a forward. After it, the routes are there, by the numbers of the mixtures that ran."""
        routes: dict[int, Routes] = {}
        self._is_listening = True
        try:
            yield routes
            for number, (mixture, heard) in enumerate(zip(self.mixtures, self._heard, strict=True)):
                if heard.chosen is not None:
                    routes[number] = Routes(heard.chosen, _logits_among(heard.output, mixture.size))
            if self.observer is not None:
                self.observer(batch, routes)
        finally:
            self._is_listening = False
            for heard in self._heard:
                heard.chosen = heard.output = None

    def _after_router(self, heard: "_Heard", _router: nn.Module, _inputs: object, output: Any) -> None:
        if self._keeps:
            heard.output = output

    def _before_experts(self, heard: "_Heard", _experts: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._keeps:
            heard.chosen = inputs[1]

    @property
    def _keeps(self) -> bool:
        """What a recomputation left here would hold its whole block's activations.

        A compiled block must be the same graph both times. Its recomputation is stopped before it leaves anything.
        """
        return torch.compiler.is_compiling() or self._is_listening


class _Heard:
    def __init__(self) -> None:
        self.output: Any = None
        self.chosen: Tensor | None = None


def _logits_among(output: Any, experts: int) -> Tensor | None:
    """Their place differs between families, and between releases of transformers."""
    tensors = output if isinstance(output, tuple) else (output,)
    scores = (each for each in tensors if isinstance(each, Tensor) and each.is_floating_point())
    return next((each.reshape(-1, experts) for each in scores if each.shape[-1] == experts), None)
