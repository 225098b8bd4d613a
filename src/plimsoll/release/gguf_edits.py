"""The changes with which llama.cpp wants a tensor. Each can be undone, so that a file can be read back and checked."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TensorEdit:
    do: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]


Edits = dict[str, TensorEdit]
"""By a regular expression for the tensors' names. All that match are done, in order."""

PLUS_ONE = TensorEdit(lambda weight: weight + 1, lambda weight: weight - 1)
"""For a norm that multiplies by 1 + its weight."""
DECAY_RATE = TensorEdit(lambda log: -log.exp(), lambda rate: (-rate).log())


def scaled(factor: float | Tensor) -> TensorEdit:
    return TensorEdit(lambda tensor: tensor * factor, lambda tensor: tensor / factor)


def reordered(order: Tensor, dim: int = 0) -> TensorEdit:
    return TensorEdit(
        lambda tensor: tensor.index_select(dim, order), lambda tensor: tensor.index_select(dim, order.argsort())
    )


def in_rows(count: int) -> TensorEdit:
    return TensorEdit(lambda vector: vector.reshape(count, -1), Tensor.flatten)


def interleaved(head_width: int) -> TensorEdit:
    """transformers rotates channel i of a head with channel i + width / 2, and llama.cpp's llama with i + 1."""

    def transposed(*head: int) -> Callable[[Tensor], Tensor]:
        return lambda tensor: tensor.unflatten(0, (-1, *head)).transpose(1, 2).flatten(0, 2)

    return TensorEdit(transposed(2, head_width // 2), transposed(head_width // 2, 2))
