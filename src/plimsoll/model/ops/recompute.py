"""What a `Recomputation` asks for, done around the forwards that the blocks have, be those compiled or not.

Whole blocks and tiles are both torch's checkpoints, so one backward runs through all, and an engine sees each gradient
once. A module's hooks lie outside its forward, so no collective of ZeRO-3 or FSDP runs for a tile.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from plimsoll.memory.execution import Recomputation
from plimsoll.model.families import blocks_of, family_of, text_tower
from plimsoll.model.mixtures import mixtures_of
from plimsoll.model.ops.cheap_parts import Fetch, without_cheap_parts
from plimsoll.model.ops.host_inputs import HostInputs
from plimsoll.model.ops.shared_keys import with_keys_as_now

Forward = Callable[..., Any]


def recomputable_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Older code of a model's own does not mark its blocks. They are then the list that has the most parameters."""
    if blocks := blocks_of(model):
        inner = {layer for block in blocks for child in block.children() for layer in child.modules()}
        return [block for block in blocks if block not in inner]
    lists = [layer for layer in text_tower(model).modules() if isinstance(layer, nn.ModuleList)]
    if not lists or not model.supports_gradient_checkpointing:
        return []
    return list(dict.fromkeys(max(lists, key=lambda each: len(list(each.parameters())))))


def feed_forward_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Those that are known to treat each token alone. Of a mixture it is the experts, so its router sees all tokens."""
    if family_of(model) is None:
        return []
    experts = [mixture.experts for mixture in mixtures_of(model)]
    layers = [layer for block in blocks_of(model) for layer in block.modules()]
    return experts + [each for each in layers if type(each).__name__.endswith("MLP") and not hasattr(each, "experts")]


class Recomputer:
    """Outside a forward, the model is untouched."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.host_inputs = HostInputs()
        self.feed_forwards = feed_forward_layers(model)
        self.split: Callable[[Tensor, int], Sequence[Tensor]] = Tensor.split
        """Into tiles of so many rows. The estimate has its own, which passes over most."""
        self._blocks = recomputable_blocks(model)

    def following(self, plan: Recomputation) -> AbstractContextManager[None]:
        """Around a forward. Its backward then needs nothing."""
        self.host_inputs.begin()
        return wrapping({block: partial(self._block, plan, number) for number, block in enumerate(self._blocks)})

    def _block(self, plan: Recomputation, number: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if plan.tile_tokens:
            forward = partial(self._with_tiles, self._blocks[number], plan.tile_tokens, forward)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if number >= plan.blocks:
            return without_cheap_parts(forward, *args, **kwargs) if plan.cheap_parts else forward(*args, **kwargs)
        hidden, run = _first_apart(with_keys_as_now(forward, kwargs), args, kwargs)
        if number >= plan.offloaded_inputs:
            return checkpoint(run, hidden, use_reentrant=False)
        with self.host_inputs.storing(hidden) as fetch:
            return _recomputed(run, [hidden], [fetch])

    def _with_tiles(self, block: nn.Module, tokens: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        layers = set(block.modules()).intersection(self.feed_forwards)
        with wrapping(dict.fromkeys(layers, partial(self._in_tiles, tokens))):
            return forward(*args, **kwargs)

    def _in_tiles(self, tokens: int, forward: Forward, *inputs: Tensor) -> Any:
        positions = inputs[0].shape[:-1]
        if positions.numel() <= tokens:
            return forward(*inputs)
        tiles = list(zip(*(self.split(each.flatten(0, -2), tokens) for each in inputs), strict=True))
        if not torch.is_grad_enabled():
            return torch.cat([forward(*tile) for tile in tiles]).unflatten(0, positions)
        # A block's recomputation ends at the last tensor that it saves. Where that is here, it thus computes no tile.
        fetches = [[_saved(each) for each in tile] for tile in tiles]
        return torch.cat(list(map(partial(_recomputed, forward), tiles, fetches))).unflatten(0, positions)


@contextmanager
def wrapping(wrappers: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Meanwhile each layer calls its wrapper, with the forward that it had and then the arguments."""
    before = {layer: vars(layer).get("forward") for layer in wrappers}
    for layer, wrapper in wrappers.items():
        layer.forward = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        for layer, forward in before.items():
            del layer.forward
            if forward is not None:
                layer.forward = forward


def _first_apart(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Forward]:
    """The hidden states, and the call as a function of them alone, which does not hold them."""
    if args:
        rest = args[1:]
        return args[0], lambda hidden: forward(hidden, *rest, **kwargs)
    name = next(name for name, value in kwargs.items() if isinstance(value, Tensor) and value.is_floating_point())
    return kwargs.pop(name), lambda hidden: forward(**{name: hidden}, **kwargs)


def _recomputed(run: Forward, inputs: Sequence[Tensor], fetches: Sequence[Fetch]) -> Any:
    """A checkpoint that does not keep its inputs, but fetches them."""
    by_identity = dict(zip(map(id, inputs), fetches, strict=True))
    # Some releases of torch save an empty tensor of their own as well.
    with saved_tensors_hooks(lambda tensor: by_identity.get(id(tensor), lambda: tensor), lambda fetch: fetch()):
        return checkpoint(run, *inputs, use_reentrant=False)


def _saved(tensor: Tensor) -> Fetch:
    """Saves it now, as an operator would: a checkpoint around this keeps nothing, and recomputes it."""
    receipt = _Save.apply(tensor, torch.empty(0, requires_grad=True))
    return lambda: receipt.grad_fn.saved_tensors[0]


class _Save(torch.autograd.Function):
    """It has no backward, since no loss depends on its result."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, needs_gradient: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return needs_gradient.clone()
