"""The memory that an optimizer needs, asked of the optimizer itself by stepping it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.errors import PlimsollError
from plimsoll.memory.torch_private import AllocationTracker, fake_tensors

log = logging.getLogger(__name__)

_MINIATURE_ELEMENTS = 1 << 22

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Footprint:
    state: int
    scratch: int
    """What a step needs on top of the state, and gives back."""
    reduction: int = 0
    """What summing the gradients over the ranks needs for a moment, where that can be told apart from the step."""
    state_is_resident: bool = False


def measure_footprint(recipe: OptimizerRecipe, shapes: Shapes, device: torch.device) -> Footprint:
    # Always run: a real step also loads the optimizer's kernels, whose pages count as resident memory.
    miniature = _measure_miniature(recipe, shapes, device)
    if _elements(shapes) <= _MINIATURE_ELEMENTS:
        return miniature  # Nothing was shrunk.
    try:
        with fake_tensors():
            return _step_twice(recipe, shapes, device)
    except PlimsollError:
        raise
    except Exception as error:  # An optimizer that reads values, or calls its own kernels, fails in its own way.
        log.debug("The optimizer cannot step on fake tensors (%r), so its miniature counts.", error)
        return miniature


def _measure_miniature(recipe: OptimizerRecipe, shapes: Shapes, device: torch.device) -> Footprint:
    """Step on real tensors, all shrunk by one factor, and scale the result up."""
    factor = max(1.0, _elements(shapes) / _MINIATURE_ELEMENTS)
    small = {
        name: tuple(math.ceil(size / factor ** (1 / len(shape))) for size in shape) for name, shape in shapes.items()
    }
    footprint, scale = _step_twice(recipe, small, device), _elements(shapes) / _elements(small)
    return Footprint(round(footprint.state * scale), round(footprint.scratch * scale))


def _step_twice(recipe: OptimizerRecipe, shapes: Shapes, device: torch.device) -> Footprint:
    """Twice, because the first step allocates the state bit by bit, and so understates the peak."""
    parameters = {name: torch.ones(shape, device=device, requires_grad=True) for name, shape in shapes.items()}
    for parameter in parameters.values():
        parameter.grad = torch.ones_like(parameter)
    optimizers = recipe.build(parameters)
    with AllocationTracker() as tracker:
        for optimizer in optimizers * 2:
            optimizer.step()
        return Footprint(state=tracker.live, scratch=tracker.peak - tracker.live)


def _elements(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())
