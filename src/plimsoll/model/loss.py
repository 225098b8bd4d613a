"""The output projection and the cross-entropy as one operation, a chunk of targets at a time.

The logits of a chunk are turned into their own gradient in place and used at once, so the full logits never exist and
no product is computed twice. Backward only has to scale what forward left.
"""

from typing import Any

import torch
from torch import Tensor, nn

from plimsoll.model.families import LogitTransform

# In fp16 a typical probability, 1 / vocabulary, is subnormal. Lifting by a fixed power of two keeps its digits. The
# loss scale cannot do that job: it comes divided by the step's target count, and so is applied last, in fp32.
_FP16_LIFT = 2.0**10
_FP16_LARGEST_SUM = 2.0**15


def default_chunk(vocabulary: int, device: torch.device) -> int:
    """Targets per chunk: enough that the products run at full speed, and no more."""
    logits = 2**26 if device.type == "cuda" else 2**24
    return min(4096, max(128, 2 ** ((logits // vocabulary).bit_length() - 1)))


class FusedHead(nn.Module):
    """Shares the head's parameters as a tied layer does, so that ZeRO-3 gathers them for this module's forward."""

    def __init__(self, head: nn.Linear, transform: LogitTransform) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self.transform = transform

    def forward(self, hidden: Tensor, targets: Tensor, chunk: int) -> Tensor:
        """The sum of the targets' losses, in fp32."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        with torch.autocast(device, enabled=False):
            if torch.is_grad_enabled():
                loss: Tensor = _FusedLoss.apply(hidden, self.weight, self.bias, targets, self.transform, chunk, dtype)
                return loss
            return _Pass(hidden, self.weight, self.bias, self.transform, dtype, (False,) * 3).run(targets, chunk)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        chunk: int,
        dtype: torch.dtype,
    ) -> Tensor:
        computation = _Pass(hidden, weight, bias, transform, dtype, ctx.needs_input_grad[:3])
        loss = computation.run(targets, chunk)
        ctx.gradients, ctx.factor = computation.gradients, transform.scale / computation.lift
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not copied: the head's gradient is the largest tensor of a step. Autograd casts each to its
        # input's dtype.
        gradients, factor = ctx.gradients, upstream * ctx.factor
        del ctx.gradients
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None, None, None


class _Pass:
    """One walk over the targets. Products run in `dtype`; the softmax and all sums are in fp32."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        dtype: torch.dtype,
        needs_gradient: tuple[bool, ...],
    ) -> None:
        self.hidden, self.weight, self.bias = hidden.to(dtype), weight.to(dtype), bias
        self.transform = transform
        self.lift = _FP16_LIFT if dtype == torch.float16 else 1.0
        self.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), needs_gradient, strict=True)
        ]

    def run(self, targets: Tensor, chunk: int) -> Tensor:
        total = self.hidden.new_zeros((), dtype=torch.float32)
        buffer = self.hidden.new_empty(min(chunk, len(targets)), len(self.weight))
        for start in range(0, len(targets), chunk):
            rows = slice(start, start + chunk)
            total += self._chunk(rows, targets[rows, None], buffer[: len(targets[rows])])
        return total

    def _chunk(self, rows: slice, targets: Tensor, buffer: Tensor) -> Tensor:
        logits = torch.mm(self.hidden[rows], self.weight.T, out=buffer).float()
        squashed = self._transform(logits)
        log_probabilities = torch.log_softmax(logits, dim=1, out=logits)
        of_targets = log_probabilities.gather(1, targets)
        if any(gradient is not None for gradient in self.gradients):
            errors = log_probabilities.exp_().scatter_(1, targets, of_targets.expm1())
            if squashed is not None:
                errors.mul_(squashed.square_().neg_().add_(1))
            self._accumulate(rows, errors if self.lift == 1 else errors.mul_(self.lift), buffer)
        return -of_targets.sum()

    def _transform(self, logits: Tensor) -> Tensor | None:
        """Apply the family's bias, scale and cap in place. Returns the cap's tanh, which its derivative needs."""
        if self.bias is not None:
            logits.add_(self.bias)
        if self.transform.scale != 1:
            logits.mul_(self.transform.scale)
        if self.transform.cap is None:
            return None
        squashed = logits.div(self.transform.cap).tanh_()
        torch.mul(squashed, self.transform.cap, out=logits)
        return squashed

    def _accumulate(self, rows: slice, errors: Tensor, buffer: Tensor) -> None:
        of_hidden, of_weight, of_bias = self.gradients
        if of_bias is not None:
            of_bias += errors.sum(dim=0)
        errors, hidden = buffer.copy_(errors), self.hidden[rows]
        if of_hidden is not None:
            of_hidden[rows] = errors @ self.weight
        if of_weight is None:
            return
        if errors.dtype == torch.float32:
            of_weight.addmm_(errors.T, hidden)
        elif errors.dtype == torch.bfloat16:
            of_weight.add_(errors.T @ hidden)
        else:
            # No loss scale could cure an overflow here, so the inputs shrink until even the worst sum fits in fp16.
            worst_sum = self.lift * hidden.abs().sum(dim=0, dtype=torch.float32).max()
            shrink = (worst_sum / _FP16_LARGEST_SUM).clamp(min=1)
            of_weight.addcmul_(errors.T @ (hidden.float() / shrink).half(), shrink.view(1, 1))
