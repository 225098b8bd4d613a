"""Layers with hand-written backward passes, which keep less and walk memory fewer times than autograd's.

- The norm and the gated feed-forward layer replace only the arithmetic between linear layers. Those are still called as
  modules, so adapters, FP8 and ZeRO-3's hooks work as they do in the model's own forward. Their `remake` gives
  their output again from what they saved, for cheap_parts.py.
- Linear layers and embeddings add their weight's gradient straight into its fp32 total. Left to autocast and autograd,
  every micro-batch would cast each weight, and then write its gradient, widen it, and add it.
- The head and the cross-entropy are one operation, a chunk of targets at a time. A chunk's logits are turned into their
  own gradient in place and used at once, so the full logits never exist and no matmul is computed twice.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from plimsoll.model.families import Family, LogitTransform
from plimsoll.model.ops.compile import compiled, may_vary

Forward = Callable[[Tensor], Tensor]

# In fp16 a typical probability, 1 / vocabulary, is subnormal. Lifting by a fixed power of two keeps its digits. The
# loss scale cannot do that job: it comes divided by the step's target count, and so is applied last, in fp32.
_FP16_LIFT = 2.0**10
_FP16_LARGEST_SUM = 2.0**15
# Of a target. Times a hidden state, it has to fit in fp16.
_FP16_LARGEST_WEIGHT = 16
# A GPU's fast 16-bit matmuls want sizes and strides that are multiples of this.
_ALIGNMENT = 64
# Elements. On fewer, a GPU would wait for the launches.
_NORMED_AT_ONCE = 2**24
_MOST_PIECES = 8
_ARGMAX_BLOCK = 256

ToErrors = Callable[[Tensor, Tensor, Tensor | None, LogitTransform, float], tuple[Tensor, Tensor]]
"""From logits, targets, bias, transform and lift. Gives each target's loss and each row's likeliest token, and leaves
the gradient in the logits."""


class _Activation(NamedTuple):
    forward: Forward
    backward: Callable[..., Tensor]

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.forward(gate).mul_(up)


_SILU = _Activation(functional.silu, torch.ops.aten.silu_backward)
_GELU = _Activation(*(partial(each, approximate="tanh") for each in (functional.gelu, torch.ops.aten.gelu_backward)))
_ACTIVATIONS = {"SiLU": _SILU, "SiLUActivation": _SILU, "GELUTanh": _GELU}


def fused_forward(layer: Any, family: Family) -> Forward | None:
    """What may stand in for this layer's forward, if anything."""
    kind = type(layer).__name__
    if kind in (family.norm, family.centred_norm) and hasattr(layer, "weight"):
        return partial(_norm, layer, kind == family.centred_norm)
    if kind == family.mlp and (activation := _ACTIVATIONS.get(type(layer.act_fn).__name__)):
        return partial(_feed_forward, layer, activation)
    return None


def _norm(layer: Any, is_centred: bool, hidden: Tensor) -> Tensor:
    weight = 1 + layer.weight.float() if is_centred else layer.weight
    epsilon = layer.eps if hasattr(layer, "eps") else layer.variance_epsilon
    normed: Tensor = _RmsNorm.apply(hidden.contiguous(), weight, epsilon)
    return normed


def _feed_forward(layer: Any, activation: _Activation, hidden: Tensor) -> Tensor:
    gate, up = layer.gate_proj(hidden), layer.up_proj(hidden)
    # Under fp16, one of the two may be kept in fp32.
    dtype = torch.promote_types(gate.dtype, up.dtype)
    output: Tensor = layer.down_proj(_Gated.apply(gate.to(dtype), up.to(dtype), activation))
    return output


def _normed(hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return _in_pieces(lambda rows, scales: (rows * scales).mul_(weight), hidden, scale)


def _in_pieces(compute: Callable[..., Tensor], hidden: Tensor, *others: Tensor) -> Tensor:
    """For work on each row in fp32, whose copies of a long sample would be the peak of its whole backward."""
    if hidden.dtype == torch.float32 or hidden.numel() <= _NORMED_AT_ONCE:
        return compute(hidden, *others).to(hidden.dtype)
    result = torch.empty_like(hidden)
    size = max(_NORMED_AT_ONCE, hidden.numel() // _MOST_PIECES) // hidden.shape[-1] + 1
    for target, *rows in zip(*(each.flatten(0, -2).split(size) for each in (result, hidden, *others)), strict=True):
        target.copy_(compute(*rows))
    return result


class _RmsNorm(torch.autograd.Function):
    """Computes in fp32, and keeps only its input as it came. torch's `rms_norm` is fused on a GPU alone."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        # A copy, since ZeRO-3 has not gathered the weight again by the time that the next layer wants this remade.
        ctx.save_for_backward(hidden, weight.clone(), scale)
        ctx.remake = _normed
        return _normed(hidden, weight, scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        weight, of_weight = weight.float(), []

        def of_rows(rows: Tensor, scales: Tensor, errors: Tensor) -> Tensor:
            errors, wanted = errors.float().contiguous(), [True, ctx.needs_input_grad[1], False]
            # A layer norm whose mean is zero is this norm, and its backward is one kernel on every device. That kernel
            # also takes off the gradient that flows through the mean, which is put back.
            gradients: tuple[Tensor, ...] = torch.ops.aten.native_layer_norm_backward(
                errors, rows.float(), weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
            )
            of_weight.append(gradients[1])
            with torch.autocast(errors.device.type, enabled=False):
                return gradients[0].add_((errors @ weight).unsqueeze(-1) * scales / len(weight))

        of_hidden = _in_pieces(of_rows, hidden, scale, upstream)
        return of_hidden, reduce(torch.add, of_weight) if ctx.needs_input_grad[1] else None, None


class _Gated(torch.autograd.Function):
    """`activation(gate) * up`. Backward computes the activation again, which saves one of a block's widest tensors."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: _Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation, ctx.remake = activation, activation.gated
        return activation.gated(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        of_gate = upstream * up
        ctx.activation.backward(of_gate, gate, grad_input=of_gate)
        return of_gate, ctx.activation.gated(gate, upstream), None


def accumulate(total: Tensor, left: Tensor, right: Tensor, fp32_output: bool, factor: float = 1.0) -> None:
    """`total += factor * left @ right`. Only CUDA has a matmul with 16-bit inputs and an `fp32_output`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=factor)
    elif fp32_output:
        torch.addmm(total, left, right, out_dtype=total.dtype, alpha=factor, out=total)
    else:
        total.add_(left @ right, alpha=factor)


# For the compiler, `left` comes untransposed, or it would be written out twice: once for this, and once for its other
# matmul. Not a `custom_op`, whose wrappers cost more than the launch that they wrap.
_OPERATOR = "plimsoll::accumulate_transposed"
torch.library.define(_OPERATOR, "(Tensor(a!) total, Tensor left, Tensor right, bool fp32_output) -> ()")
torch.library.impl(_OPERATOR, "default", lambda total, left, *rest: accumulate(total, left.T, *rest))
torch.library.register_fake(_OPERATOR, lambda *_: None)


def total_of(weight: Tensor) -> Tensor | None:
    """Where its gradients are summed. A 16-bit weight has an fp32 total under another name."""
    return getattr(weight, "main_grad", weight.grad)


def has_total(weight: Tensor) -> bool:
    return total_of(weight) is not None


class Accumulator(NamedTuple):
    cast: Tensor
    """The weight in the precision that is computed in. In fp32 it is the weight itself."""
    total: Tensor
    """Its gradient."""
    fp32_output: bool


class Accumulators:
    """For the trainable weights of a model whose gradients exist, and are never replaced."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, fp32_output: bool) -> None:
        kinds: dict[Any, Any] = {layer: type(layer) for layer in model.modules()}
        self._layers = {each: kind for each, kind in kinds.items() if _stand_in(kind) and has_total(each.weight)}
        self.casts: dict[Tensor, Tensor] = {}
        """The 16-bit copy of each weight. Whoever changes a weight renews its copy."""
        self._dtype, self._fp32_output = dtype, fp32_output
        for layer, kind in self._layers.items():
            # The compiler shares a graph between layers of one class, but not if each has a `forward` of its own.
            layer.__class__ = _stand_in(kind)
            if not issubclass(kind, nn.Embedding):
                layer.accumulator = self.of(layer.weight)

    def remove(self) -> None:
        for layer, kind in self._layers.items():
            layer.__class__ = kind
            vars(layer).pop("accumulator", None)

    def of(self, weight: Tensor) -> Accumulator:
        total = total_of(weight)
        assert total is not None
        cast = weight.detach().to(self._dtype)
        cast = cast if weight.dtype == self._dtype else self.casts.setdefault(weight, cast)
        return Accumulator(cast, total, self._fp32_output)


class AccumulatingLinear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return _project(self, hidden, is_transposed=False)


class AccumulatingConv1D(Conv1D):
    def forward(self, hidden: Tensor) -> Tensor:
        return _project(self, hidden, is_transposed=True)


class AccumulatingEmbedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        if not self.weight.is_leaf:  # It has been widened to fp32 for this call.
            return super().forward(ids)
        embedded: Tensor = _Embedding.apply(ids, self.weight, self.padding_idx)
        return embedded


_STAND_INS = {nn.Linear: AccumulatingLinear, Conv1D: AccumulatingConv1D, nn.Embedding: AccumulatingEmbedding}


@cache
def _stand_in(kind: Any) -> type | None:
    """A subclass, such as an FP8 layer, computes something else. A scaled embedding finds ours as its `super()`."""
    if issubclass(kind, nn.Embedding) and kind is not nn.Embedding:
        return type(kind.__name__, (kind, AccumulatingEmbedding), {})
    return _STAND_INS.get(kind)


def _project(layer: Any, hidden: Tensor, is_transposed: bool) -> Tensor:
    cast, total, fp32_output = layer.accumulator
    if cast.dtype != layer.weight.dtype and not torch.is_autocast_enabled(hidden.device.type):
        # The model has turned autocast off for this layer, as some do for a router.
        cast = layer.weight.detach()
    bias = None if layer.bias is None else layer.bias.to(cast.dtype)
    output: Tensor = _Linear.apply(hidden.to(cast.dtype), layer.weight, bias, cast, total, fp32_output, is_transposed)
    return output


class _Linear(torch.autograd.Function):
    """`weight` is passed only so that autograd calls backward, even where `hidden` needs no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cast: Tensor,
        total: Tensor,
        fp32_output: bool,
        is_transposed: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, cast)
        # Not among the saved tensors, which autograd expects to find unchanged.
        ctx.total, ctx.fp32_output, ctx.is_transposed = total, fp32_output, is_transposed
        return functional.linear(hidden, cast.T if is_transposed else cast, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, cast = ctx.saved_tensors
        inputs, errors = hidden.reshape(-1, hidden.shape[-1]), upstream.reshape(-1, upstream.shape[-1])
        left, right = (inputs, errors) if ctx.is_transposed else (errors, inputs)
        torch.ops.plimsoll.accumulate_transposed.default(ctx.total, left, right, ctx.fp32_output)
        matrix = cast.T if ctx.is_transposed else cast
        of_hidden = (errors @ matrix).view(hidden.shape) if ctx.needs_input_grad[0] else None
        of_bias = errors.sum(dim=0) if ctx.needs_input_grad[2] else None
        return of_hidden, None, of_bias, None, None, None, None


class _Embedding(torch.autograd.Function):
    """Autograd would make a gradient as large as the table, nearly all zeros, and add that."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.total, ctx.padding_id = total_of(weight), padding_id
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        ids, rows = ctx.saved_tensors[0].flatten(), upstream.reshape(-1, upstream.shape[-1])
        if ctx.padding_id is not None:
            rows = rows.masked_fill((ids == ctx.padding_id)[:, None], 0)
        if ctx.total.dtype != torch.float32:
            # Added one by one in 16 bits, most of a frequent token's rows would be lost. Their sum goes to its first.
            in_order = ids.sort().values
            sums = torch.zeros_like(rows, dtype=torch.float32)
            ids, rows = in_order, sums.index_add_(0, torch.searchsorted(in_order, ids), rows.float())
        ctx.total.index_add_(0, ids, rows.to(ctx.total.dtype))
        return None, None, None


def default_chunk(vocabulary: int, device: torch.device) -> int:
    """Targets per chunk: enough that the matmuls run at full speed, and no more."""
    logits = 2**26 if device.type == "cuda" else 2**24
    return min(4096, max(128, 2 ** ((logits // vocabulary).bit_length() - 1)))


class FusedHead(nn.Module):
    """Shares the head's parameters as a tied layer does, so that ZeRO-3 gathers them for this module's forward."""

    def __init__(self, head: nn.Linear, transform: LogitTransform) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        # Under LoRA, rows that train in place of the frozen weight's for some tokens.
        self.token_rows: Tensor | None = getattr(head, "token_rows", None)
        self.token_ids: Tensor
        self.register_buffer("token_ids", getattr(head, "token_ids", None), persistent=False)
        self.transform = transform
        self.accumulator: Accumulator | None = None
        self.is_compiled = False
        self._compiled: ToErrors | None = None

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        chunk: int,
        factor: float | None = None,
        operation: "HeadOperation | None" = None,
    ) -> Any:
        """The sum of the targets' losses in fp32, or what another `operation` makes of them.

        A caller that will differentiate `factor` times its loss may say so. The weight's gradient then goes straight
        into the accumulator, if there is one, and is never held on its own.
        """
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        with torch.autocast(device, enabled=False):
            return (operation or summed_loss)(self, hidden, targets, chunk, dtype, factor)

    def to_errors(self, logits: Tensor, targets: Tensor, lift: float) -> tuple[Tensor, Tensor]:
        # torch would make a graph of its own for a size of 1.
        if not self.is_compiled or len(logits) == 1:
            return _to_errors(logits, targets, self.bias, self.transform, lift)
        self._compiled = self._compiled or compiled(_to_errors_fused)
        logits, targets = (may_vary(tensor.detach(), 0) for tensor in (logits, targets))
        return self._compiled(logits, targets, self.bias, self.transform, lift)


HeadOperation = Callable[[FusedHead, Tensor, Tensor, int, torch.dtype, float | None], Any]
"""From the head, hidden states, targets, the chunk, the matmuls' dtype and the factor."""


def summed_loss(
    head: FusedHead,
    hidden: Tensor,
    targets: Tensor,
    chunk: int,
    dtype: torch.dtype,
    factor: float | None,
    likeliest: Tensor | None = None,
) -> Any:
    return summed(
        lambda each, gradients: each.run(targets, chunk, gradients, likeliest).sum(), head, hidden, dtype, factor
    )


Walk = Callable[["HeadPass", "HeadGradients | None"], Tensor]
"""Gives a summed loss, and adds its gradients to those that it is given."""


def summed(
    walk: Walk, head: FusedHead, hidden: Tensor, dtype: torch.dtype, factor: float | None, largest_error: float = 1.0
) -> Any:
    """What `walk` gives, for autograd. No logit's gradient may be beyond the `largest_error`."""
    with torch.no_grad():
        computation = HeadPass(head, hidden, dtype, largest_error)
    if not torch.is_grad_enabled():
        return walk(computation, None)
    return _FusedLoss.apply(hidden, head.weight, head.bias, head.token_rows, computation, walk, factor)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token_rows: Tensor | None,
        computation: "HeadPass",
        walk: Walk,
        factor: float | None,
    ) -> Tensor:
        ctx.factor = computation.head.transform.scale / computation.lift
        gradients = computation.gradients(ctx.needs_input_grad, factor)
        ctx.gradients = gradients.for_autograd()
        return walk(computation, gradients)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not copied: the head's gradient is the largest tensor of a step. Autograd casts each to its
        # input's dtype.
        gradients, factor = ctx.gradients, upstream * ctx.factor
        del ctx.gradients
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), *[None] * 3


@dataclass(frozen=True)
class HeadGradients:
    """What a pass adds to, in fp32."""

    of_hidden: Tensor | None
    of_weight: Tensor | None
    of_bias: Tensor | None
    of_token_rows: Tensor | None
    total_factor: float | None = None
    """If `of_weight` is the weight's running total, and is added to with this factor."""
    fp32_output: bool = False
    target_weights: Tensor | None = None
    """Where targets count differently. It is left to the caller to apply them to `of_hidden`."""

    def for_autograd(self) -> list[Tensor | None]:
        return [self.of_hidden, self.of_weight if self.total_factor is None else None, self.of_bias, self.of_token_rows]


class HeadPass:
    """One walk over the targets. Matmuls run in `dtype`; the softmax and all sums are in fp32."""

    def __init__(self, head: FusedHead, hidden: Tensor, dtype: torch.dtype, largest_error: float = 1.0) -> None:
        self.head, self.hidden = head, hidden.to(dtype)
        self.weight = (head.accumulator.cast if head.accumulator else head.weight).to(dtype)
        self.token_rows = None if head.token_rows is None else head.token_rows.to(dtype)
        self.lift = _FP16_LIFT / largest_error if dtype == torch.float16 else 1.0
        # Rows of logits are padded to an aligned stride, and the vocabulary's odd end gets a small matmul of its own.
        # Unlike padding the weight, that copies nothing.
        vocabulary, alignment = len(self.weight), 1 if dtype == torch.float32 else _ALIGNMENT
        self.stride, even = math.ceil(vocabulary / alignment) * alignment, vocabulary // alignment * alignment
        self.spans = [span for span in (slice(0, even), slice(even, vocabulary)) if span.start < span.stop]

    def gradients(self, are_needed: Sequence[bool], factor: float | None) -> HeadGradients:
        """Zeros for the hidden states, weight, bias and token rows. With a `factor`, the weight's total may serve."""
        head, accumulator = self.head, None if factor is None else self.head.accumulator
        tensors = (self.hidden, None if accumulator else head.weight, head.bias, head.token_rows)
        of_hidden, of_weight, of_bias, of_token_rows = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and is_needed else None
            for tensor, is_needed in zip(tensors, are_needed, strict=False)
        )
        if accumulator is None or factor is None:
            return HeadGradients(of_hidden, of_weight, of_bias, of_token_rows)
        total_factor = factor * (head.transform.scale / self.lift)
        return HeadGradients(of_hidden, accumulator.total, of_bias, None, total_factor, accumulator.fp32_output)

    def run(
        self, targets: Tensor, chunk: int, gradients: HeadGradients | None = None, likeliest: Tensor | None = None
    ) -> Tensor:
        """Each target's loss. `likeliest` gets the token with the largest logit in each row; of equals, the first."""
        losses = self.hidden.new_empty(len(targets), dtype=torch.float32)
        likeliest = torch.empty_like(targets) if likeliest is None else likeliest
        for rows, logits in self.chunks(len(targets), chunk):
            if gradients is None:
                log_probabilities, _ = _log_softmax(logits, self.head.bias, self.head.transform)
                losses[rows] = -log_probabilities.gather(1, targets[rows, None])[:, 0]
                likeliest[rows] = _argmax(log_probabilities)
            else:
                losses[rows], likeliest[rows] = self.head.to_errors(logits, targets[rows], self.lift)
                self.propagate(gradients, rows, logits)
        return losses

    def chunks(self, targets: int, chunk: int) -> Iterator[tuple[slice, Tensor]]:
        """Some targets at a time, with their logits before the bias and the transform. All are in one buffer."""
        buffer = self.hidden.new_empty(min(chunk, targets), self.stride)[:, : len(self.weight)]
        for start in range(0, targets, chunk):
            rows = slice(start, min(start + chunk, targets))
            logits = buffer[: rows.stop - start]
            for span in self.spans:
                torch.mm(self.hidden[rows], self.weight[span].T, out=logits[:, span])
            if self.token_rows is not None:
                logits.index_copy_(1, self.head.token_ids, self.hidden[rows] @ self.token_rows.T)
            yield rows, logits

    def propagate(self, gradients: HeadGradients, rows: slice, errors: Tensor) -> None:
        """`errors` is the gradient of a chunk's logits, times the `lift`, and not yet times the transform's scale."""
        if gradients.of_bias is not None:
            gradients.of_bias.add_(_weighted(errors, gradients, rows).sum(dim=0, dtype=torch.float32))
        if self.token_rows is not None:
            self._take_token_errors(gradients, rows, self.token_rows, errors)
        for span in self.spans:
            self._accumulate(gradients, rows, span, errors[:, span])

    def _take_token_errors(self, gradients: HeadGradients, rows: slice, token_rows: Tensor, errors: Tensor) -> None:
        """And leave none for the frozen rows that these stand in for."""
        taken = errors.index_select(1, self.head.token_ids).float()
        errors.index_fill_(1, self.head.token_ids, 0)
        if gradients.of_hidden is not None:
            gradients.of_hidden[rows].addmm_(taken, token_rows.float())
        if gradients.of_token_rows is not None:
            gradients.of_token_rows.addmm_(taken.T, _weighted(self.hidden[rows].float(), gradients, rows))

    def _accumulate(self, gradients: HeadGradients, rows: slice, span: slice, errors: Tensor) -> None:
        if gradients.of_hidden is not None:
            accumulate(gradients.of_hidden[rows], errors, self.weight[span], gradients.fp32_output)
        if gradients.of_weight is None:
            return
        total, hidden = gradients.of_weight[span], _weighted_inputs(self.hidden[rows], errors, gradients, rows)
        factor = 1.0 if gradients.total_factor is None else gradients.total_factor
        if errors.dtype != torch.float16 or gradients.fp32_output:
            accumulate(total, errors.T, hidden, gradients.fp32_output, factor)
        else:
            # No loss scale could cure an overflow here, so the inputs shrink until even the worst sum fits in fp16.
            worst_sum = _FP16_LIFT * hidden.abs().sum(dim=0, dtype=torch.float32).max()
            shrink = (worst_sum / _FP16_LARGEST_SUM).clamp(min=1)
            total.addcmul_(errors.T @ (hidden.float() / shrink).half(), shrink.view(1, 1), value=factor)


def _weighted(values: Tensor, gradients: HeadGradients, rows: slice) -> Tensor:
    weights = gradients.target_weights
    return values if weights is None else torch.mul(values, weights[rows, None], out=torch.empty_like(values))


def _weighted_inputs(hidden: Tensor, errors: Tensor, gradients: HeadGradients, rows: slice) -> Tensor:
    """ORPO weighs a nearly certain reply by 1 / (1 - p). Its errors are as small, so in fp16 they take the excess."""
    if gradients.target_weights is None or hidden.dtype != torch.float16:
        return _weighted(hidden, gradients, rows)
    weights = gradients.target_weights[rows, None]
    excess = (weights.abs() / _FP16_LARGEST_WEIGHT).clamp(min=1)
    errors.mul_(excess)
    return torch.mul(hidden, weights / excess, out=torch.empty_like(hidden))


def _to_errors(
    logits: Tensor, targets: Tensor, bias: Tensor | None, transform: LogitTransform, lift: float
) -> tuple[Tensor, Tensor]:
    """Written for torch's own kernels: few passes, each in place."""
    log_probabilities, squashed = _log_softmax(logits, bias, transform)
    of_targets, likeliest = log_probabilities.gather(1, targets[:, None]), _argmax(log_probabilities)
    errors = log_probabilities.exp_().scatter_(1, targets[:, None], of_targets.expm1())
    if squashed is not None:
        errors.mul_(squashed.square_().neg_().add_(1))
    logits.copy_(errors if lift == 1 else errors.mul_(lift))
    return -of_targets[:, 0], likeliest


def _argmax(rows: Tensor) -> Tensor:
    """A CPU's own takes four times as long as an `amax`, so that finds the block to look in."""
    size, last = _ARGMAX_BLOCK, rows.shape[1] - _ARGMAX_BLOCK
    if not rows.is_cpu or last < size:
        return rows.argmax(dim=1)
    largest = torch.cat([rows.unfold(1, size, size).amax(dim=2), rows[:, last:].amax(dim=1, keepdim=True)], dim=1)
    starts = (size * largest.argmax(dim=1)).clamp(max=last)
    return starts + rows.gather(1, starts[:, None] + torch.arange(size)).argmax(dim=1)


def _log_softmax(logits: Tensor, bias: Tensor | None, transform: LogitTransform) -> tuple[Tensor, Tensor | None]:
    wide, squashed = transformed(logits.float(), bias, transform)
    return torch.log_softmax(wide, dim=1, out=wide), squashed


def _to_errors_fused(
    logits: Tensor, targets: Tensor, bias: Tensor | None, transform: LogitTransform, lift: float
) -> tuple[Tensor, Tensor]:
    """The same, written for the compiler, which widens each logit as it reads it and stores none in fp32."""
    wide, squashed = transformed(logits.to(torch.float32, copy=True), bias, transform)
    log_sum, likeliest = wide.logsumexp(dim=1, keepdim=True), wide.argmax(dim=1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    # Not `gather`, after which the compiler would write the result beside the logits and copy it over them.
    of_targets = torch.where(is_target, wide, 0).sum(dim=1, keepdim=True) - log_sum
    errors = torch.where(is_target, of_targets.expm1(), (wide - log_sum).exp())
    logits.copy_(lift * (errors if squashed is None else errors * (1 - squashed.square())))
    return -of_targets[:, 0], likeliest


def transformed(logits: Tensor, bias: Tensor | None, transform: LogitTransform) -> tuple[Tensor, Tensor | None]:
    """Apply the family's bias, scale and cap in place. Also gives the cap's tanh, which its derivative needs."""
    if bias is not None:
        logits.add_(bias)
    if transform.scale != 1:
        logits.mul_(transform.scale)
    if transform.cap is None:
        return logits, None
    squashed = logits.div(transform.cap).tanh_()
    return torch.mul(squashed, transform.cap, out=logits), squashed
