"""The fused head for a loss that is no plain sum: each target's log-probability, with no logits beyond a chunk's.

How much a target counts is known only in backward. A frozen head needs no more than that: the gradient of each hidden
state is made in the forward, and scaled later. A head that trains computes its logits a second time.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plimsoll.model.ops.layers import FusedHead, HeadPass


def log_probs(
    head: FusedHead, hidden: Tensor, targets: Tensor, chunk: int, dtype: torch.dtype, factor: float | None
) -> Any:
    """A `HeadOperation`."""
    if not torch.is_grad_enabled():
        return -HeadPass(head, hidden, dtype).run(targets, chunk)
    return _LogProbs.apply(hidden, head.weight, head.bias, head.token_rows, head, targets, chunk, dtype, factor)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token_rows: Tensor | None,
        head: FusedHead,
        targets: Tensor,
        chunk: int,
        dtype: torch.dtype,
        factor: float | None,
    ) -> Tensor:
        computation = HeadPass(head, hidden, dtype)
        ctx.scale, ctx.is_frozen = head.transform.scale / computation.lift, not any(ctx.needs_input_grad[1:4])
        if ctx.is_frozen:
            ctx.gradients = computation.gradients(ctx.needs_input_grad, None)
            return -computation.run(targets, chunk, ctx.gradients)
        ctx.save_for_backward(computation.hidden, targets)
        ctx.head, ctx.chunk, ctx.factor = head, chunk, factor
        return -computation.run(targets, chunk)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_frozen:
            (of_hidden, *of_head), ctx.gradients = ctx.gradients.for_autograd(), None
        else:
            of_hidden, *of_head = _with_the_heads_gradients(ctx, -upstream)
        of_hidden = None if of_hidden is None else of_hidden.mul_(upstream[:, None] * -ctx.scale)
        return of_hidden, *of_head, *[None] * 5


def _with_the_heads_gradients(ctx: Any, weights: Tensor) -> list[Tensor | None]:
    """Of the targets' losses. Those of the head are weighted, and that of the hidden states is not yet."""
    hidden, targets = ctx.saved_tensors
    computation = HeadPass(ctx.head, hidden, hidden.dtype)
    gradients = computation.gradients(ctx.needs_input_grad, ctx.factor)
    # What all the weights share, such as the loss scale, would not fit in 16 bits. It is applied last, in fp32.
    is_own = gradients.total_factor is None
    common = weights.abs().max().clamp(min=torch.finfo(torch.float32).tiny) if is_own else ctx.factor or 1.0
    with torch.autocast(hidden.device.type, enabled=False):
        computation.run(targets, ctx.chunk, replace(gradients, target_weights=weights / common))
    of_hidden, *of_head = gradients.for_autograd()
    return [of_hidden, *(None if each is None else each.mul_(common * ctx.scale) for each in of_head)]
