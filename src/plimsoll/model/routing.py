"""The mixtures of experts in a model of any type, and where their routers send each token."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plimsoll.data.sampling.batches import Batch
from plimsoll.model.families import text_tower


@dataclass(frozen=True)
class Mixture:
    """A router and its experts, as their block calls them. Either may be wrapped in adapters."""

    router: nn.Module
    experts: nn.Module
    stack: Any
    """The module that holds the experts' matrices, and follows transformers' experts interface."""

    @property
    def size(self) -> int:
        return int(self.stack.num_experts)


def mixtures_of(model: PreTrainedModel) -> list[Mixture]:
    found = []
    for parent in text_tower(model).modules():
        children = dict(parent.named_children())
        router, experts = children.get("router", children.get("gate")), children.get("experts")
        if router is not None and experts is not None:
            found += [Mixture(router, experts, each) for each in experts.modules() if _is_a_stack(each)]
    return found


def _is_a_stack(module: nn.Module) -> bool:
    # Not `hasattr`, since peft's wrappers may pass the question on.
    return "is_transposed" in vars(module)


def balance_coefficient(model: PreTrainedModel) -> float | None:
    """`None` if the family defines no balancing loss. A config may carry a coefficient all the same."""
    if not hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func"):
        return None
    return getattr(model.config.get_text_config(), "router_aux_loss_coef", None) or 0.0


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
