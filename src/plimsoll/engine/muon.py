"""Muon, with a choice of the precision in which it orthogonalises.

`torch.optim.Muon` always uses bf16, which a T4 or a CPU only emulates, and whose rounding would make the update depend
on how a step was cut. In bf16 this class computes what torch's does with `adjust_lr_fn="match_rms_adamw"`.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plimsoll.model.roles import Split, as_one

_MOMENTUM = 0.95
# The quintic of Jordan et al. (2024), which pushes every singular value to about 1 in five rounds.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
# Gives the update the size that AdamW's has, so that one learning rate serves both (Liu et al., 2025).
_ADAMW_UPDATE_RMS = 0.2
# Of experts that are orthogonalised together. It bounds the scratch memory.
_MOST_ELEMENTS = 1 << 25


class Muon(torch.optim.Optimizer):
    def __init__(
        self, groups: list[dict[str, Any]], lr: float, dtype: torch.dtype, splits: Mapping[Tensor, Split] | None = None
    ) -> None:
        """A parameter that holds several matrices has an entry in `splits`, and each of them is updated by itself."""
        super().__init__(groups, {"lr": lr})
        self._dtype, self._splits = dtype, splits or {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                split = self._splits.get(parameter, as_one)
                pieces = (_pieces(each, split) for each in (parameter, parameter.grad, state["momentum_buffer"]))
                for matrix, gradient, momentum in zip(*pieces, strict=True):
                    self._update(matrix, gradient, momentum, group["lr"], group["weight_decay"])

    def _update(self, matrix: Tensor, gradient: Tensor, momentum: Tensor, lr: float, weight_decay: float) -> None:
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        direction = _orthogonalise(gradient.lerp(momentum, _MOMENTUM).to(self._dtype))
        matrix.mul_(1 - lr * weight_decay)
        matrix.add_(direction, alpha=-lr * _ADAMW_UPDATE_RMS * math.sqrt(max(matrix.shape[-2:])))


def _pieces(tensor: Tensor, split: Split) -> list[Tensor]:
    """Each is a matrix, or a stack of some."""
    return [
        piece
        for view in split(tensor)
        for piece in (view.split(max(1, _MOST_ELEMENTS // view[0].numel())) if view.ndim == 3 else [view])
    ]


def _orthogonalise(matrix: Tensor) -> Tensor:
    """A matrix, or each of a stack. Overwrites its argument."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide, addmm = matrix.mT if is_tall else matrix, torch.addmm if matrix.ndim == 2 else torch.baddbmm
    wide.div_(torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7))
    for _ in range(_ROUNDS):
        gram = wide @ wide.mT
        wide = addmm(wide, addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), wide, beta=_LINEAR)
    return wide.mT if is_tall else wide
