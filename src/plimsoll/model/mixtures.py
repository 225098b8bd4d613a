"""Where the experts and the routers are, in a model of any type. Either may be wrapped in adapters."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from plimsoll.model.towers import text_modules

_ROUTERS = ("router", "gate")


@dataclass(frozen=True)
class Mixture:
    """A router and its experts, as their block calls them."""

    router: nn.Module
    experts: nn.Module
    stack: Any
    """The module that holds the experts' matrices."""

    @property
    def size(self) -> int:
        return int(self.stack.num_experts)

    @property
    def experts_per_token(self) -> int:
        holders = (*self.router.modules(), self.stack.config)
        names = ("top_k", "num_experts_per_tok", "top_k_experts")
        values = (getattr(holder, name, None) for holder in holders for name in names)
        return next((value for value in values if isinstance(value, int)), self.size)


def mixtures_of(model: PreTrainedModel) -> list[Mixture]:
    """Those that follow transformers' experts interface."""
    return [
        Mixture(model.get_submodule(router), experts, stack)
        for router, experts in _routed(model)
        for stack in filter(_is_a_stack, experts.modules())
    ]


def router_names(model: PreTrainedModel) -> list[str]:
    """However their experts are built."""
    return [router for router, _ in _routed(model)]


def expert_stacks(model: PreTrainedModel) -> list[str]:
    """The names of the parameters that can have an adapter, or be in 4 bits."""
    return [f"{name}.{stack}" for name, layer in text_modules(model) for stack in stacks_of(layer)]


def stacks_of(layer: Any) -> tuple[str, ...]:
    """If it holds plain experts: its two parameters with a matrix for each, in order of use."""
    if not _is_a_stack(layer) or getattr(layer, "has_post_expert_norm", False):
        return ()
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def has_4bit_experts(layer: nn.Module) -> bool:
    return any(hasattr(getattr(layer, stack), "quant_state") for stack in stacks_of(layer))


def has_experts(model: nn.Module) -> bool:
    """Of any kind."""
    return any("expert" in f"{name} {type(layer).__name__}".lower() for name, layer in model.named_modules())


def balance_coefficient(model: PreTrainedModel) -> float | None:
    """`None` if the family defines no balancing loss. A config may carry a coefficient all the same."""
    if not hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func"):
        return None
    return getattr(model.config.get_text_config(), "router_aux_loss_coef", None) or 0.0


def _routed(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
    """The name of each router, and the experts beside it."""
    for name, parent in text_modules(model):
        children = dict(parent.named_children())
        if "experts" in children and (router := next(filter(children.__contains__, _ROUTERS), None)):
            yield f"{name}.{router}", children["experts"]


def _is_a_stack(module: nn.Module) -> bool:
    # Not `hasattr`, since peft's wrappers may pass the question on.
    return "is_transposed" in vars(module)
