"""A GPU's attention kernels that take a whole flat batch in one call, given where its samples end.

Both are private operators of torch. Its public `varlen_attn` wraps the first alone, which needs Ampere, and before
torch 2.12 would have keys and values repeated for each head that shares them. All tensors are [tokens, heads, width].
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

_FLASH_WIDTH = 256
_ALIGNMENT = 8
_CAUSAL = 1

QkvGradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class FlashKernel:
    """FlashAttention 2."""

    boundaries: Tensor
    longest: int
    scale: float
    window: int | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp that backward needs, flattened."""
        output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._arguments, return_debug_mask=False, **self._options
        )
        return output, log_sum_exp.flatten()

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> QkvGradients:
        no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
        by_head = log_sum_exp.view(query.shape[1], -1)
        gradients: QkvGradients = torch.ops.aten._flash_attention_backward(
            upstream, query, key, value, output, by_head, *self._arguments, *no_dropout, **self._options
        )
        return gradients

    @property
    def _arguments(self) -> tuple[Tensor, Tensor, int, int, float, bool]:
        """It is told of a window in place of being told to be causal."""
        return self.boundaries, self.boundaries, self.longest, self.longest, 0.0, self.window is None

    @property
    def _options(self) -> dict[str, float]:
        behind = -1 if self.window is None else self.window - 1
        return {"scale": self.scale, "window_size_left": behind, "window_size_right": 0}


@dataclass(frozen=True)
class EfficientKernel:
    """The memory-efficient kernel, for a T4 and for fp32. It wants a key and a value for every head."""

    boundaries: Tensor
    longest: int
    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sum_exp, *_ = torch.ops.aten._efficient_attention_forward(
            *self._inputs(query, key, value), *self._lengths, 0.0, _CAUSAL, compute_log_sumexp=True, scale=self.scale
        )
        return output[0], log_sum_exp.flatten()

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> QkvGradients:
        no_seed = torch.empty((), dtype=torch.int64)
        of_query, *of_repeated, _ = torch.ops.aten._efficient_attention_backward(
            upstream[None],
            *self._inputs(query, key, value),
            output[None],
            *self._lengths,
            log_sum_exp.view(len(self.boundaries) - 1, query.shape[1], -1),
            dropout_p=0.0,
            philox_seed=no_seed,
            philox_offset=no_seed,
            custom_mask_type=_CAUSAL,
            bias_requires_grad=False,
            scale=self.scale,
        )
        of_key, of_value = (_sum_repeats(gradient[0], key.shape[1]) for gradient in of_repeated)
        return of_query[0], of_key, of_value

    @staticmethod
    def _inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """The last is the bias."""
        return query[None], repeat_heads(key, query.shape[1])[None], repeat_heads(value, query.shape[1])[None], None

    @property
    def _lengths(self) -> tuple[Tensor, Tensor, int, int]:
        return self.boundaries, self.boundaries, self.longest, self.longest


def varlen_kernel(
    value: Tensor, boundaries: Tensor, longest: int, scale: float, window: int | None
) -> FlashKernel | EfficientKernel | None:
    binding = window if window is not None and window < longest else None
    if has_flash(value):
        return FlashKernel(boundaries, longest, scale, binding)
    # The other kernel has a window too, but torch's own backward leaves it out, so it is not a trodden path.
    is_supported = _generation(value.device) and _is_aligned(value) and binding is None
    return EfficientKernel(boundaries, longest, scale) if is_supported else None


def has_flash(value: Tensor) -> bool:
    is_supported = value.dtype != torch.float32 and _is_aligned(value) and value.shape[-1] <= _FLASH_WIDTH
    return is_supported and _generation(value.device) >= 8


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    repeats = heads // tensor.shape[-2]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, dim=-2)


def _sum_repeats(gradient: Tensor, heads: int) -> Tensor:
    return gradient if gradient.shape[1] == heads else torch.unflatten(gradient, 1, (heads, -1)).sum(dim=2)


def _is_aligned(value: Tensor) -> bool:
    return value.shape[-1] % _ALIGNMENT == 0


@cache
def _generation(device: torch.device) -> int:
    """A GPU's major compute capability, and 0 for a CPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
