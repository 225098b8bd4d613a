"""A layer of frozen experts, which may be in 4 bits and may have adapters.

peft would add B·A to every expert's matrix in each forward, keep those sums for backward, and compute a gradient as
large. Here each routed token goes through its expert's A and B. 4-bit experts are widened a few at a time, and again in
backward. The adapters stay in peft's modules and in its layout.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plimsoll.model.mixtures import has_4bit_experts, stacks_of
from plimsoll.model.ops.experts import GROUPED, by_expert, run_experts

WIDENED_AT_ONCE = 2**27
"""Parameters, unless one expert has more."""
_ALIGNMENT = 8


def take_over_experts(model: nn.Module) -> None:
    """Those that are in 4 bits or have an adapter, which their own forward cannot run, or not well."""
    modules: list[Any] = list(model.modules())
    wrappers = [each for each in modules if hasattr(each, "parameter_name") and stacks_of(each.get_base_layer())]
    for wrapper in wrappers:
        wrapper.forward = partial(_pass_on, wrapper)
        wrapper.lora_A["default"].__class__, wrapper.lora_B["default"].__class__ = _ToRank, _FromRank
    for experts in filter(stacks_of, modules):
        adapters = {each.parameter_name: each for each in wrappers if each.get_base_layer() is experts}
        if adapters or has_4bit_experts(experts):
            experts.forward = partial(_forward, experts, adapters)


def _pass_on(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.base_layer(*args, **kwargs)


def _forward(experts: Any, adapters: Mapping[str, Any], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    is_grouped = experts.config._experts_implementation == GROUPED
    return run_experts(experts, hidden, chosen, weights, product=partial(_product, adapters), is_grouped=is_grouped)


def _product(
    adapters: Mapping[str, Any], experts: Any, name: str, rows: Tensor, ends: Tensor, is_grouped: bool
) -> Tensor:
    stack = getattr(experts, name)
    multiply = _In4Bits.apply if hasattr(stack, "quant_state") else by_expert
    output: Tensor = multiply(rows, stack, ends, experts.is_transposed, is_grouped)
    return output + _adapted(adapters[name], rows, ends, is_grouped) if name in adapters else output


def _adapted(wrapper: Any, rows: Tensor, ends: Tensor, is_grouped: bool) -> Tensor:
    """Its two factors are called as modules, so that ZeRO-3 gathers them."""
    is_grouped = is_grouped and wrapper.r["default"] % _ALIGNMENT == 0
    narrow = wrapper.lora_A["default"](wrapper.lora_dropout["default"](rows), ends, is_grouped)
    change: Tensor = wrapper.lora_B["default"](narrow * wrapper.scaling["default"], ends, is_grouped)
    return change


class _ToRank(nn.Linear):
    def forward(self, rows: Tensor, ends: Tensor, is_grouped: bool) -> Tensor:  # type: ignore[override]
        return by_expert(rows, self.weight.unflatten(0, (len(ends), -1)), ends, False, is_grouped)


class _FromRank(nn.Linear):
    def forward(self, rows: Tensor, ends: Tensor, is_grouped: bool) -> Tensor:  # type: ignore[override]
        # In peft's layout, the expert is the index that runs fastest.
        matrices = self.weight.unflatten(1, (-1, len(ends))).permute(2, 0, 1).contiguous()
        return by_expert(rows, matrices, ends, False, is_grouped)


class _In4Bits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Any, ends: Tensor, is_transposed: bool, is_grouped: bool) -> Tensor:
        ctx.way_back = stack, ends, not is_transposed, is_grouped
        return _widening(rows, stack, ends, is_transposed, is_grouped)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _widening(upstream.contiguous(), *ctx.way_back), *[None] * 4


def _widening(rows: Tensor, stack: Any, ends: Tensor, is_transposed: bool, is_grouped: bool) -> Tensor:
    from plimsoll.model.quantization.nf4_experts import Widener

    count, height, width = stack.quant_state.shape
    # Several at once save a GPU's launches. In generation most have no token, and are left as they are.
    step = max(1, WIDENED_AT_ONCE // (height * width)) if rows.is_cuda and len(rows) > count else 1
    widen, bounds = Widener(stack, rows.dtype), [0, *ends.tolist()]
    result = rows.new_empty(len(rows), width if is_transposed else height)
    for first in range(0, count, step):
        last = min(first + step, count)
        if (start := bounds[first]) < (end := bounds[last]):
            own_ends = ends[first:last] - start
            result[start:end] = by_expert(rows[start:end], widen(first, last), own_ends, is_transposed, is_grouped)
    return result
