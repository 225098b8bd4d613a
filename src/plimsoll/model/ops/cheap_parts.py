"""In place of a tensor that follows from kept ones without a matmul, backward is left the way to make it again.

Those are the outputs of the fused layers whose context has a `remake`, and any casts and views of them. They are found
by their place in autograd's graph, so it does not matter which layer wants them kept: a linear one, or an adapter.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Fetch = Callable[[], Tensor]

# Nodes that change no value. The last two are ZeRO-3's, around each module.
_PASSING_ON = (
    "ToCopyBackward0",
    "ViewBackward0",
    "PreBackwardFunctionForModuleBackward",
    "PostBackwardFunctionModuleBackward",
)


def without_cheap_parts(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with saved_tensors_hooks(partial(_pack, WeakValueDictionary()), lambda fetch: fetch()):
        return forward(*args, **kwargs)


class _Recipe(NamedTuple):
    context: Any
    """Of the fused layer. Its backward comes after that of all who use its output, so it still has what it saved."""
    casts: tuple[torch.dtype, ...]

    @torch.no_grad()
    def follow(self) -> Tensor:
        tensor: Tensor = self.context.remake(*self.context.saved_tensors)
        for dtype in self.casts:
            tensor = tensor.to(dtype)
        return tensor.contiguous()


def _pack(shared: WeakValueDictionary[_Recipe, Fetch], tensor: Tensor) -> Fetch:
    whole = tensor if tensor._base is None else tensor._base
    if whole.is_contiguous() and (recipe := _recipe(whole.grad_fn)):
        # Made once for all the layers that read it, and dropped with the last of them.
        remade = shared.setdefault(recipe, cache(recipe.follow))
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: remade().as_strided(*layout)
    # An output would hold its own node. A parameter stays itself, since ZeRO-3 swaps its data.
    kept = tensor if tensor.grad_fn is None else tensor.detach()
    return lambda: kept


def _recipe(node: Any) -> _Recipe | None:
    if hasattr(node, "remake"):
        return _Recipe(node, ())
    if node is None or node.name() not in _PASSING_ON:
        return None
    source = _recipe(node.next_functions[0][0])
    return source and _Recipe(source.context, (*source.casts, node._input_metadata[0].dtype))
