"""The output projection and the cross-entropy as one operation, a chunk of targets at a time.

The logits of a chunk are turned into their own gradient in place and used at once, so the full logits never exist and
no matmul is computed twice. Backward only has to scale what forward left.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from plimsoll.model.accumulation import Accumulator, accumulate
from plimsoll.model.compile import compiled, may_vary
from plimsoll.model.families import LogitTransform

# In fp16 a typical probability, 1 / vocabulary, is subnormal. Lifting by a fixed power of two keeps its digits. The
# loss scale cannot do that job: it comes divided by the step's target count, and so is applied last, in fp32.
_FP16_LIFT = 2.0**10
_FP16_LARGEST_SUM = 2.0**15
# A GPU's fast 16-bit matmuls want sizes and strides that are multiples of this.
_ALIGNMENT = 64

ToErrors = Callable[[Tensor, Tensor, Tensor | None, LogitTransform, float], Tensor]
"""From logits, targets, bias, transform and lift. Gives the summed loss, and leaves its gradient in the logits."""


def default_chunk(vocabulary: int, device: torch.device) -> int:
    """Targets per chunk: enough that the matmuls run at full speed, and no more."""
    logits = 2**26 if device.type == "cuda" else 2**24
    return min(4096, max(128, 2 ** ((logits // vocabulary).bit_length() - 1)))


class FusedHead(nn.Module):
    """Shares the head's parameters as a tied layer does, so that ZeRO-3 gathers them for this module's forward."""

    def __init__(self, head: nn.Linear, transform: LogitTransform) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self.transform = transform
        self.accumulator: Accumulator | None = None
        self.is_compiled = False
        self._compiled: ToErrors | None = None

    def forward(self, hidden: Tensor, targets: Tensor, chunk: int, factor: float | None = None) -> Tensor:
        """The sum of the targets' losses, in fp32.

        A caller that will differentiate `factor` times this may say so. The weight's gradient then goes straight into
        the accumulator, if there is one, and is never held on its own.
        """
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        with torch.autocast(device, enabled=False):
            if not torch.is_grad_enabled():
                return _Pass(self, hidden, dtype).run(targets, chunk)
            loss: Tensor = _FusedLoss.apply(hidden, self.weight, self.bias, self, targets, chunk, dtype, factor)
            return loss

    def to_errors(self, logits: Tensor, targets: Tensor, lift: float) -> Tensor:
        # torch would make a graph of its own for a size of 1.
        if not self.is_compiled or len(logits) == 1:
            return _to_errors(logits, targets, self.bias, self.transform, lift)
        self._compiled = self._compiled or compiled(_to_errors_fused)
        logits, targets = (may_vary(tensor.detach(), 0) for tensor in (logits, targets))
        return self._compiled(logits, targets, self.bias, self.transform, lift)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: FusedHead,
        targets: Tensor,
        chunk: int,
        dtype: torch.dtype,
        factor: float | None,
    ) -> Tensor:
        computation = _Pass(head, hidden, dtype)
        ctx.factor = head.transform.scale / computation.lift
        accumulator = None if factor is None else head.accumulator
        needed = (ctx.needs_input_grad[0], ctx.needs_input_grad[1] and accumulator is None, ctx.needs_input_grad[2])
        of_hidden, of_weight, of_bias = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and is_needed else None
            for tensor, is_needed in zip((hidden, weight, bias), needed, strict=True)
        ]
        gradients = _Gradients(of_hidden, of_weight, of_bias)
        if accumulator is not None and factor is not None:
            gradients = _Gradients(of_hidden, accumulator.total, of_bias, factor * ctx.factor, accumulator.fp32_output)
        return computation.run(targets, chunk, gradients)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not copied: the head's gradient is the largest tensor of a step. Autograd casts each to its
        # input's dtype.
        gradients, factor = ctx.gradients, upstream * ctx.factor
        del ctx.gradients
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), *[None] * 5


@dataclass(frozen=True)
class _Gradients:
    """What a pass adds to, in fp32."""

    of_hidden: Tensor | None
    of_weight: Tensor | None
    of_bias: Tensor | None
    weight_factor: float = 1.0
    fp32_output: bool = False


class _Pass:
    """One walk over the targets. Matmuls run in `dtype`; the softmax and all sums are in fp32."""

    def __init__(self, head: FusedHead, hidden: Tensor, dtype: torch.dtype) -> None:
        self.head, self.hidden = head, hidden.to(dtype)
        self.weight = (head.accumulator.cast if head.accumulator else head.weight).to(dtype)
        self.lift = _FP16_LIFT if dtype == torch.float16 else 1.0
        # Rows of logits are padded to an aligned stride, and the vocabulary's odd end gets a small matmul of its own.
        # Unlike padding the weight, that copies nothing.
        vocabulary, alignment = len(self.weight), 1 if dtype == torch.float32 else _ALIGNMENT
        self.stride, even = math.ceil(vocabulary / alignment) * alignment, vocabulary // alignment * alignment
        self.spans = [span for span in (slice(0, even), slice(even, vocabulary)) if span.start < span.stop]

    def run(self, targets: Tensor, chunk: int, gradients: _Gradients | None = None) -> Tensor:
        total = self.hidden.new_zeros((), dtype=torch.float32)
        buffer = self.hidden.new_empty(min(chunk, len(targets)), self.stride)[:, : len(self.weight)]
        for start in range(0, len(targets), chunk):
            rows = slice(start, start + chunk)
            logits = buffer[: len(targets[rows])]
            for span in self.spans:
                torch.mm(self.hidden[rows], self.weight[span].T, out=logits[:, span])
            if gradients is None:
                log_probabilities, _ = _log_softmax(logits, self.head.bias, self.head.transform)
                total -= log_probabilities.gather(1, targets[rows, None]).sum()
                continue
            total += self.head.to_errors(logits, targets[rows], self.lift)
            if gradients.of_bias is not None:
                gradients.of_bias.add_(logits.sum(dim=0, dtype=torch.float32))
            for span in self.spans:
                self._accumulate(gradients, rows, span, logits[:, span])
        return total

    def _accumulate(self, gradients: _Gradients, rows: slice, span: slice, errors: Tensor) -> None:
        if gradients.of_hidden is not None:
            accumulate(gradients.of_hidden[rows], errors, self.weight[span], gradients.fp32_output)
        if gradients.of_weight is None:
            return
        total, hidden, factor = gradients.of_weight[span], self.hidden[rows], gradients.weight_factor
        if errors.dtype != torch.float16 or gradients.fp32_output:
            accumulate(total, errors.T, hidden, gradients.fp32_output, factor)
        else:
            # No loss scale could cure an overflow here, so the inputs shrink until even the worst sum fits in fp16.
            worst_sum = self.lift * hidden.abs().sum(dim=0, dtype=torch.float32).max()
            shrink = (worst_sum / _FP16_LARGEST_SUM).clamp(min=1)
            total.addcmul_(errors.T @ (hidden.float() / shrink).half(), shrink.view(1, 1), value=factor)


def _to_errors(logits: Tensor, targets: Tensor, bias: Tensor | None, transform: LogitTransform, lift: float) -> Tensor:
    """Written for torch's own kernels: few passes, each in place."""
    log_probabilities, squashed = _log_softmax(logits, bias, transform)
    of_targets = log_probabilities.gather(1, targets[:, None])
    errors = log_probabilities.exp_().scatter_(1, targets[:, None], of_targets.expm1())
    if squashed is not None:
        errors.mul_(squashed.square_().neg_().add_(1))
    logits.copy_(errors if lift == 1 else errors.mul_(lift))
    return -of_targets.sum()


def _log_softmax(logits: Tensor, bias: Tensor | None, transform: LogitTransform) -> tuple[Tensor, Tensor | None]:
    wide, squashed = _transform(logits.float(), bias, transform)
    return torch.log_softmax(wide, dim=1, out=wide), squashed


def _to_errors_fused(
    logits: Tensor, targets: Tensor, bias: Tensor | None, transform: LogitTransform, lift: float
) -> Tensor:
    """The same, written for the compiler, which widens each logit as it reads it and stores none in fp32."""
    wide, squashed = _transform(logits.to(torch.float32, copy=True), bias, transform)
    log_sum = wide.logsumexp(dim=1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    # Not `gather`, after which the compiler would write the result beside the logits and copy it over them.
    of_targets = torch.where(is_target, wide, 0).sum(dim=1, keepdim=True) - log_sum
    errors = torch.where(is_target, of_targets.expm1(), (wide - log_sum).exp())
    logits.copy_(lift * (errors if squashed is None else errors * (1 - squashed.square())))
    return -of_targets.sum()


def _transform(logits: Tensor, bias: Tensor | None, transform: LogitTransform) -> tuple[Tensor, Tensor | None]:
    """Apply the family's bias, scale and cap in place. Also gives the cap's tanh, which its derivative needs."""
    if bias is not None:
        logits.add_(bias)
    if transform.scale != 1:
        logits.mul_(transform.scale)
    if transform.cap is None:
        return logits, None
    squashed = logits.div(transform.cap).tanh_()
    return torch.mul(squashed, transform.cap, out=logits), squashed
