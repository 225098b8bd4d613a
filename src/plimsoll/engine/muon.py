"""Muon, with a choice of the precision in which it orthogonalises.

`torch.optim.Muon` always uses bf16, which a T4 or a CPU only emulates, and whose rounding would make the update depend
on how a step was cut. In bf16 this class computes what torch's does with `adjust_lr_fn="match_rms_adamw"`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from plimsoll.engine.ranks import Team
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
        matrix.add_(direction, alpha=-lr * _size_of_update(matrix))


class MuonMomentum(torch.optim.Optimizer):
    """What Muon does element by element, and so can do on a shard. It leaves the rest to `ShardedMatrices`."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "elementwise": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Each `grad` is then the direction that is to be orthogonalised."""
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                parameter.grad.lerp_(state["momentum_buffer"].lerp_(parameter.grad, 1 - _MOMENTUM), _MOMENTUM)
                parameter.mul_(1 - group["lr"] * group["weight_decay"])


class _Sharded(NamedTuple):
    rows: Tensor
    """This rank's."""
    direction: Tensor
    shape: torch.Size
    """Of the whole."""
    split: Split

    def move(self, direction: Tensor, lr: float) -> None:
        """All the matrices that one parameter holds have the same shape."""
        matrix, *_ = self.split(torch.empty(self.shape, device="meta"))
        self.rows.add_(direction.view_as(self.rows), alpha=-lr * _size_of_update(matrix))


class ShardedMatrices:
    """Each is orthogonalised whole by one rank. They go in rounds, of one for each rank and all of like size."""

    def __init__(self, matrices: Sequence[tuple[Tensor, torch.Size, Split]], dtype: torch.dtype, team: Team) -> None:
        """Of each, this rank's rows with their `grad`, and the shape and the split of the whole."""
        every = [_Sharded(rows, rows.grad, shape, split) for rows, shape, split in matrices if rows.grad is not None]
        # A stack of experts is cut between its matrices, so it need not travel.
        self._stacks = [each for each in every if len(each.shape) == 3 and len(each.rows)]
        cut = sorted((each for each in every if len(each.shape) == 2), key=lambda each: -each.shape.numel())
        self._rounds = [cut[start : start + team.size] for start in range(0, len(cut), team.size)]
        self._dtype, self._team = dtype, team

    @torch.no_grad()
    def update(self, lr: float) -> None:
        """After a step of `MuonMomentum`. The whole team calls it together."""
        for stack in self._stacks:
            self._orthogonalise(stack.direction, stack.split)
            stack.move(stack.direction, lr)
        for matrices in self._rounds:
            self._update_round(matrices, lr)

    def _update_round(self, matrices: Sequence[_Sharded], lr: float) -> None:
        team, own = self._team, matrices[self._team.index] if self._team.index < len(matrices) else None
        held = [each.rows.numel() for each in matrices] + [0] * (team.size - len(matrices))
        wanted = [_elements(own.shape, team.rows(own.shape, index)) if own else 0 for index in range(team.size)]
        whole = self._exchange(torch.cat([each.direction.flatten().to(self._dtype) for each in matrices]), held, wanted)
        if own:
            self._orthogonalise(whole.view(own.shape), own.split)
        for each, direction in zip(matrices, self._exchange(whole, wanted, held).split(held), strict=False):
            each.move(direction, lr)

    def _exchange(self, pieces: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        received = pieces.new_empty(sum(from_each))
        dist.all_to_all_single(received, pieces, from_each, to_each, group=self._team.group)
        return received

    def _orthogonalise(self, direction: Tensor, split: Split) -> None:
        """In place."""
        for piece in _pieces(direction, split):
            piece.copy_(_orthogonalise(piece.to(self._dtype)))


def _elements(shape: torch.Size, rows: slice) -> int:
    count: int = rows.stop - rows.start
    return count * shape[1]


def _size_of_update(matrix: Tensor) -> float:
    return _ADAMW_UPDATE_RMS * math.sqrt(max(matrix.shape[-2:]))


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
