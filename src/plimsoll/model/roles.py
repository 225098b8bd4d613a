"""What a model's parameters are for: which are linear maps, and how much of each a token is multiplied by."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from plimsoll.model.families import text_tower
from plimsoll.model.mixtures import Mixture, mixtures_of

Split = Callable[[Tensor], Iterable[Tensor]]
"""From a parameter, or a tensor of its shape, to views of it: each is a matrix, or has a matrix for each expert."""


@dataclass(frozen=True)
class Roles:
    """By the parameters' names."""

    linear_maps: dict[str, Split]
    """Those of the hidden layers, but for the routers'."""
    expert_biases: frozenset[str]
    """Vectors, which are stored as the rows of a matrix."""


def as_one(matrix: Tensor) -> tuple[Tensor]:
    return (matrix,)


def roles_of(model: PreTrainedModel, tables: Collection[str]) -> Roles:
    names = {parameter: name for name, parameter in model.named_parameters()}
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)]
    # With a single output it is a gate, such as that of a shared expert.
    splits: dict[Tensor, Split | None] = {layer.weight: as_one for layer in layers if len(layer.weight) > 1}
    splits |= {parameter: as_one for parameter, name in names.items() if ".lora_" in name and parameter.ndim == 2}
    biases = set()
    for mixture in mixtures_of(model):
        splits |= dict.fromkeys(mixture.router.parameters())
        splits |= {each: _by_expert(mixture, names[each], each.ndim) for each in mixture.experts.parameters()}
        biases |= {names[each] for each in mixture.experts.parameters() if names[each].endswith("_bias")}
    maps = {name: split for each, name in names.items() if (split := splits.get(each)) and name not in tables}
    return Roles(maps, frozenset(biases))


def _by_expert(mixture: Mixture, name: str, dimensions: int) -> Split | None:
    if ".lora_" in name:
        return partial(_adapters, mixture.size, ".lora_A" in name)
    if dimensions != 3:
        return None
    stack = mixture.stack
    return partial(_gate_and_up, stack.is_transposed, stack.is_concatenated) if "gate_up" in name else as_one


def _gate_and_up(is_transposed: bool, is_concatenated: bool, fused: Tensor) -> tuple[Tensor, ...]:
    outputs_last = fused if is_transposed else fused.mT
    return outputs_last.chunk(2, dim=-1) if is_concatenated else (outputs_last[..., ::2], outputs_last[..., 1::2])


def _adapters(experts: int, is_first: bool, adapter: Tensor) -> tuple[Tensor]:
    """peft keeps the experts' first factors one under another, and interleaves the columns of their second."""
    # All of them, except in the miniature that an optimizer's memory is measured on.
    count = math.gcd(experts, adapter.shape[0 if is_first else 1])
    return (adapter.unflatten(0, (count, -1)) if is_first else adapter.unflatten(1, (-1, count)).permute(2, 0, 1),)


def multiplications_per_token(model: PreTrainedModel, tables: Collection[str]) -> int:
    """Forward and backward, between the embeddings and the head. Of the experts, only those that a token is sent to."""
    used = dict.fromkeys(text_tower(model).parameters(), 1.0)
    for mixture in mixtures_of(model):
        used |= dict.fromkeys(mixture.experts.parameters(), mixture.experts_per_token / mixture.size)
    inner = (parameter for name, parameter in model.named_parameters() if name not in tables)
    return round(sum(matmuls_with(each) * each.numel() * used.get(each, 0) for each in inner))


def matmuls_with(weight: Tensor) -> int:
    """One forward, one for the input's gradient, and one for its own, unless it is frozen."""
    return 2 + weight.requires_grad
