"""A mixture's experts, on their tokens sorted by expert: one grouped matmul, or a loop with a matmul for each.

transformers' own compute in the weights' precision, which for master weights is fp32 whatever autocast says, and make a
gradient as large as all the experts for every micro-batch. These use the 16-bit copies and add into the fp32 totals.
No tensor's size depends on the routing, so the probe's memory holds however skewed that is.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from plimsoll.model.mixtures import Mixture
from plimsoll.model.ops.layers import Accumulators, accumulate, has_total

LOOPED, GROUPED = "plimsoll_looped", "plimsoll_grouped"
"""Their names in transformers' experts interface."""
_MATRICES = ("gate_up_proj", "up_proj", "down_proj")

Product = Callable[[Any, str, Tensor, Tensor, bool], Tensor]
"""From the stack, the name of its matrices, the sorted rows, where each expert's end, and whether to group matmuls."""


def has_grouped_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)


def give_accumulators(mixtures: Sequence[Mixture], accumulators: Accumulators | None) -> None:
    """To the matrices that train. `None` takes them back."""
    for mixture in mixtures:
        own = mixture.stack.named_parameters(recurse=False)
        trained = {name: weight for name, weight in own if name in _MATRICES and has_total(weight)}
        mixture.stack.accumulators = {name: accumulators.of(each) for name, each in trained.items() if accumulators}


def run_experts(
    stack: Any, hidden: Tensor, chosen: Tensor, weights: Tensor, *, product: Product, is_grouped: bool
) -> Tensor:
    device = hidden.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(stack.num_experts, device=device), right=True, out_int32=True)
    # The loop's one wait for the device, which serves its backward too.
    project = partial(_project, product, stack, experts, ends if is_grouped else ends.cpu(), is_grouped)
    rows = hidden.to(dtype).index_select(0, order // chosen.shape[1])
    inner = (
        stack._apply_gate(project("gate_up_proj", rows)) if stack.has_gate else stack.act_fn(project("up_proj", rows))
    )
    rows = project("down_proj", inner.to(dtype))
    if getattr(stack, "has_post_expert_norm", False):
        rows = stack._apply_post_expert_norm(rows, experts)
    by_token: Tensor = rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (by_token * weights.to(dtype)[..., None]).sum(dim=1).to(hidden.dtype)


def _project(
    product: Product, stack: Any, experts: Tensor, ends: Tensor, is_grouped: bool, name: str, rows: Tensor
) -> Tensor:
    output = product(stack, name, rows, ends, is_grouped)
    if not stack.has_bias:
        return output
    bias: Tensor = getattr(stack, f"{name}_bias")
    # Picked in fp32, since its gradient is summed row by row.
    return output + bias.float().index_select(0, experts).to(output.dtype)


def _accumulating(stack: Any, name: str, rows: Tensor, ends: Tensor, is_grouped: bool) -> Tensor:
    weight, accumulator = getattr(stack, name), stack.accumulators.get(name)
    cast, total, fp32_output = accumulator or (None, None, False)
    if cast is None or cast.dtype != rows.dtype:
        weight, cast = weight.to(rows.dtype), None
    output: Tensor = _ByExpert.apply(rows, weight, ends, cast, total, fp32_output, stack.is_transposed, is_grouped)
    return output


ALL_EXPERTS_FUNCTIONS.register(LOOPED, partial(run_experts, product=_accumulating, is_grouped=False))
ALL_EXPERTS_FUNCTIONS.register(GROUPED, partial(run_experts, product=_accumulating, is_grouped=True))


def by_expert(rows: Tensor, matrices: Tensor, ends: Tensor, is_transposed: bool, is_grouped: bool) -> Tensor:
    output: Tensor = _ByExpert.apply(rows, matrices.to(rows.dtype), ends, None, None, False, is_transposed, is_grouped)
    return output


class _ByExpert(torch.autograd.Function):
    """Each run of rows times its expert's matrix. With a `total`, the weight's gradient goes straight into that."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        ends: Tensor,
        cast: Tensor | None,
        total: Tensor | None,
        fp32_output: bool,
        is_transposed: bool,
        is_grouped: bool,
    ) -> Tensor:
        matrices = weight if cast is None else cast
        # The parameter itself: a view would keep what ZeRO-3 has gathered until backward.
        ctx.save_for_backward(rows, matrices, ends)
        ctx.total, ctx.fp32_output, ctx.is_transposed, ctx.is_grouped = total, fp32_output, is_transposed, is_grouped
        output: Tensor = _multiply_op(rows, matrices, ends, not is_transposed, is_grouped)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrices, ends), errors = ctx.saved_tensors, upstream.contiguous()
        of_rows = of_weight = None
        if ctx.needs_input_grad[0]:
            of_rows = _multiply_op(errors, matrices, ends, ctx.is_transposed, ctx.is_grouped)
        if ctx.needs_input_grad[1]:
            # Zeros for an expert with no token: under ZeRO, every rank must bring every gradient.
            of_weight = torch.zeros_like(matrices) if ctx.total is None else None
            left, right = (rows, errors) if ctx.is_transposed else (errors, rows)
            total = ctx.total if of_weight is None else of_weight
            _accumulate_op(total, left, right, ends, ctx.fp32_output, ctx.is_grouped)
        return of_rows, of_weight, *[None] * 6


def _multiply(rows: Tensor, matrices: Tensor, ends: Tensor, transposes: bool, is_grouped: bool) -> Tensor:
    matrices = matrices.mT if transposes else matrices
    if is_grouped:
        return functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    output = rows.new_empty(len(rows), matrices.shape[2])
    for expert, run in _runs(ends):
        torch.mm(rows[run], matrices[expert], out=output[run])
    return output


def _accumulate(total: Tensor, left: Tensor, right: Tensor, ends: Tensor, fp32_output: bool, is_grouped: bool) -> None:
    if is_grouped:
        total.add_(functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends))
        return
    for expert, run in _runs(ends):
        accumulate(total[expert], left[run].T, right[run], fp32_output)


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    edges = itertools.pairwise([0, *ends.tolist()])
    return ((expert, slice(start, end)) for expert, (start, end) in enumerate(edges) if start < end)


def _shape_of_product(rows: Tensor, matrices: Tensor, _ends: Tensor, transposes: bool, _is_grouped: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[1 if transposes else 2])


# As operators, the compiler and fake tensors know their shapes, and do not look into the loops.
_multiply_op = torch.library.custom_op("plimsoll::multiply_by_expert", _multiply, mutates_args=())
_multiply_op.register_fake(_shape_of_product)
_accumulate_op = torch.library.custom_op("plimsoll::accumulate_by_expert", _accumulate, mutates_args=("total",))
