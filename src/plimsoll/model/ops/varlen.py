"""A GPU's attention kernels that take a whole flat batch in one call, given where its samples end.

Both are private operators of torch. Its public `varlen_attn` wraps the first alone, which needs Ampere, and before
torch 2.12 would have keys and values repeated for each head that shares them. All tensors are [tokens, heads, width],
but for the log-sum-exp of each query's scores, which is [heads, tokens].
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

# FlashAttention 2 ends at 256. Cards with less shared memory than an A100 have no backward for 200 to 224.
_FLASH_WIDTHS = frozenset(range(8, 257, 8)) - frozenset(range(200, 225))
_ALIGNMENT = 8
_LOG_SUM_EXP_ALIGNMENT = 32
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
        """The output, and the log-sum-exp that backward needs."""
        output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._arguments, return_debug_mask=False, **self._options
        )
        return output, log_sum_exp

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> QkvGradients:
        no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
        gradients: QkvGradients = torch.ops.aten._flash_attention_backward(
            upstream, query, key, value, output, log_sum_exp, *self._arguments, *no_dropout, **self._options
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
    """The memory-efficient kernel, for a T4, for fp32 and for any widths. It wants a key and a value for every head.

    It has a window too, but torch's own backward leaves that out, so it is not a trodden path.
    """

    boundaries: Tensor
    longest: int
    scale: float
    places: tuple[Tensor, Tensor]
    """Each token's sample, and its position in that. The kernel's log-sum-exp is [samples, heads, positions]."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sum_exp, *_ = torch.ops.aten._efficient_attention_forward(
            *self._inputs(query, key, value), *self._lengths, 0.0, _CAUSAL, compute_log_sumexp=True, scale=self.scale
        )
        samples, positions = self.places
        return output[0], log_sum_exp[samples, :, positions].T.contiguous()

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> QkvGradients:
        no_seed = torch.empty((), dtype=torch.int64)
        of_query, *of_repeated, _ = torch.ops.aten._efficient_attention_backward(
            upstream[None],
            *self._inputs(query, key, value),
            output[None],
            *self._lengths,
            self._by_sample(log_sum_exp),
            dropout_p=0.0,
            philox_seed=no_seed,
            philox_offset=no_seed,
            custom_mask_type=_CAUSAL,
            bias_requires_grad=False,
            scale=self.scale,
        )
        of_key, of_value = (_sum_repeats(gradient[0], key.shape[1]) for gradient in of_repeated)
        return of_query[0], of_key, of_value

    def _by_sample(self, log_sum_exp: Tensor) -> Tensor:
        """Padded with infinity, as the kernel's forward does it: backward reads past a sample's end."""
        (samples, positions), length = self.places, self.longest + -self.longest % _LOG_SUM_EXP_ALIGNMENT
        padded = log_sum_exp.new_full((len(self.boundaries) - 1, len(log_sum_exp), length), torch.inf)
        padded[samples, :, positions] = log_sum_exp.T
        return padded

    @staticmethod
    def _inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """The last is the bias."""
        return query[None], repeat_heads(key, query.shape[1])[None], repeat_heads(value, query.shape[1])[None], None

    @property
    def _lengths(self) -> tuple[Tensor, Tensor, int, int]:
        return self.boundaries, self.boundaries, self.longest, self.longest


def has_flash(query: Tensor, value: Tensor) -> bool:
    is_supported = value.dtype != torch.float32 and query.shape[-1] == value.shape[-1] in _FLASH_WIDTHS
    return is_supported and _generation(value.device) >= 8


def has_efficient(query: Tensor, value: Tensor) -> bool:
    is_aligned = query.shape[-1] % _ALIGNMENT == value.shape[-1] % _ALIGNMENT == 0
    return is_aligned and _generation(value.device) >= (8 if value.dtype == torch.bfloat16 else 5)


def backward_bytes(query: Tensor, key: Tensor, repeats_keys: bool) -> int:
    """What backward holds beside its results, by the kernels' source.

    Both sum the queries' gradient in fp32, and make a key's and a value's for every head. The efficient one is also
    given those repeated.
    """
    by_head = 0 if key.numel() == query.numel() else 2 * query.nbytes
    return torch.float32.itemsize * query.numel() + by_head * (1 + repeats_keys)


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    repeats = heads // tensor.shape[-2]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, dim=-2)


def _sum_repeats(gradient: Tensor, heads: int) -> Tensor:
    return gradient if gradient.shape[1] == heads else torch.unflatten(gradient, 1, (heads, -1)).sum(dim=2)


@cache
def _generation(device: torch.device) -> int:
    """A GPU's major compute capability, and 0 for a CPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
