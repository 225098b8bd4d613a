"""Muon, with a choice of the precision in which it orthogonalises.

`torch.optim.Muon` always uses bf16, which a T4 or a CPU only emulates, and whose rounding would make the update depend
on how a step was cut. In bf16 this class computes what torch's does with `adjust_lr_fn="match_rms_adamw"`.
"""

import math
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
# The quintic of Jordan et al. (2024), which pushes every singular value to about 1 in five rounds.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
# Gives the update the size that AdamW's has, so that one learning rate serves both (Liu et al., 2025).
_ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], lr: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                self._update(matrix, group["lr"], group["weight_decay"])

    def _update(self, matrix: Tensor, lr: float, weight_decay: float) -> None:
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM)
        direction = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype))
        matrix.mul_(1 - lr * weight_decay)
        matrix.add_(direction, alpha=-lr * _ADAMW_UPDATE_RMS * math.sqrt(max(matrix.shape)))


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Overwrites its argument."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide.div_(wide.norm().clamp(min=1e-7))
    for _ in range(_ROUNDS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), wide, beta=_LINEAR)
    return wide.T if is_tall else wide
