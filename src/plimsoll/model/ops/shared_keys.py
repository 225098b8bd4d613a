"""The keys and values that Gemma 3n's and Gemma 4's later blocks take from earlier ones.

They travel in a dictionary that every block is given and some write to, so it is part of what a checkpoint holds.
"""

import inspect
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_ARGUMENT = "shared_kv_states"


def shared_tensors(kwargs: dict[str, Any]) -> list[Tensor]:
    """Among a block's arguments. Each is [1, heads, tokens, width]."""
    return [tensor for pair in (kwargs.get(_ARGUMENT) or {}).values() for tensor in pair]


def release_shared_keys(tower: nn.Module, blocks: list[nn.Module]) -> None:
    """Has each forward empty the dictionary of the one before.

    A checkpoint holds the dictionary, that the keys, and their graph the checkpoint. The garbage collector cannot see
    this cycle, and only a whole backward breaks it, so every OOM would leak a micro-batch's activations.
    """
    if not blocks or _ARGUMENT not in inspect.signature(type(blocks[0]).forward).parameters:
        return
    latest: list[UserDict[str, Any]] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        latest[:] = [kwargs[_ARGUMENT]]

    def release(*_: Any) -> None:
        while latest:
            latest.pop().clear()

    blocks[0].register_forward_pre_hook(note, with_kwargs=True)
    tower.register_forward_pre_hook(release)


def with_keys_as_now(run: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """A recomputed block finds the dictionary as it first did. With other entries it would be compiled again."""
    if (shared := kwargs.get(_ARGUMENT)) is None:
        return run
    entries = dict(shared)

    def restored(*arguments: Any, **keywords: Any) -> Any:
        shared.clear()
        shared.update(entries)
        return run(*arguments, **keywords)

    return restored
