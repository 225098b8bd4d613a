"""The optimizers, by name, and the memory that one needs, which is measured by stepping it."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from plimsoll.config.settings import Settings
from plimsoll.config.units import FP32_BYTES
from plimsoll.engine.adamw_bf16 import AdamWBf16, Origin, scratch_bytes
from plimsoll.engine.muon import Muon, MuonMomentum
from plimsoll.engine.offload import Offloaded
from plimsoll.engine.precision import has_bf16_hardware
from plimsoll.engine.specs import OPTIMIZERS, PIECES_ON_DEVICE
from plimsoll.errors import PlimsollError, missing_extra
from plimsoll.memory.torch_private import AllocationTracker, fake_tensors
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.roles import Roles, Split, as_one, roles_of

log = logging.getLogger(__name__)

Parameters = Mapping[str, Tensor]

_MINIATURE_ELEMENTS = 1 << 22

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class OptimizerRecipe:
    settings: Settings
    embedding_names: frozenset[str]
    roles: Roles | None = None
    """Without them, each parameter of two dimensions is taken for a linear map."""
    starts: Mapping[str, int] = field(default_factory=dict)
    """Where it is given shards: the place of each one's first element in its whole parameter.

    The engine then has to finish Muon's update of those that are `orthogonalised`."""

    @classmethod
    def of(cls, settings: Settings, blueprint: Blueprint) -> Self:
        tables = blueprint.embedding_names
        return cls(settings, tables, roles_of(blueprint.skeleton, tables) if settings.grouping_version > 1 else None)

    @property
    def has_masters(self) -> bool:
        """If not, it takes parameters in bf16, whose gradients may be in fp32."""
        return OPTIMIZERS[self.settings.optim].has_masters

    def build(
        self, parameters: Parameters, offload: bool = False, masters: Parameters | None = None
    ) -> list[Optimizer]:
        """Optimizers that together cover `parameters`. With `offload`, some of those may have `masters` on the host."""
        if not offload:
            return _BUILDERS[self.settings.optim](self, parameters)
        stand_ins = {name: parameter.detach() for name, parameter in parameters.items()}
        originals = {stand_ins[name]: parameter for name, parameter in parameters.items()}
        by_parameter = {parameters[name]: master for name, master in (masters or {}).items()}
        return [Offloaded(inner, originals, by_parameter) for inner in self.build(stand_ins)]

    def groups(self, parameters: Parameters) -> list[dict[str, Any]]:
        """Norms and biases, which are the vectors, do not decay."""
        biases = self.roles.expert_biases if self.roles else ()
        # A parameter that ZeRO-3 has sharded is empty, and keeps its shape in an attribute.
        is_matrix = {
            name: len(getattr(p, "ds_shape", p.shape)) >= 2 and name not in biases for name, p in parameters.items()
        }
        groups = [
            {"params": [p for name, p in parameters.items() if is_matrix[name] == decays], "weight_decay": decay}
            for decays, decay in ((True, self.settings.weight_decay), (False, 0.0))
        ]
        return [group for group in groups if group["params"]]

    def orthogonalised(self, parameters: Parameters) -> dict[str, Split]:
        maps = self.linear_maps(parameters) if _BUILDERS[self.settings.optim] is _muon else {}
        return {name: maps[name] for name in parameters if name in maps}

    def muon_dtype(self, device: torch.device) -> torch.dtype:
        return torch.bfloat16 if has_bf16_hardware(device) and self.settings.precision != "fp32" else torch.float32

    def linear_maps(self, parameters: Parameters) -> Mapping[str, Split]:
        if self.roles is not None:
            return self.roles.linear_maps
        return {name: as_one for name, p in parameters.items() if p.ndim == 2 and name not in self.embedding_names}


def _adamw(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    settings = recipe.settings
    adamw = torch.optim.AdamW(recipe.groups(parameters), settings.lr, settings.betas, settings.eps, fused=True)
    return [_elementwise(adamw)]


def _adamw_bf16(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    origins = {parameter: Origin(name, recipe.starts.get(name, 0)) for name, parameter in parameters.items()}
    return [_elementwise(AdamWBf16(recipe.groups(parameters), recipe.settings, origins))]


def _adamw_8bit(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    try:
        from bitsandbytes.optim import AdamW, AdamW8bit
    except ImportError:
        raise missing_extra("--optim adamw_8bit", "bitsandbytes", "8bit") from None
    # An embedding's gradients span too many magnitudes for 8 bits: rare tokens' rows blow up.
    tables, rest = _split(parameters, lambda name: name in recipe.embedding_names)
    options = {"lr": recipe.settings.lr, "betas": recipe.settings.betas, "eps": recipe.settings.eps}
    narrow = [AdamW8bit(recipe.groups(rest), **options)] if rest else []
    return [*narrow, *([_elementwise(AdamW(recipe.groups(tables), **options))] if tables else [])]


def _muon(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    maps = recipe.linear_maps(parameters)
    matrices, rest = _split(parameters, maps.__contains__)
    splits = {parameter: maps[name] for name, parameter in matrices.items()}
    dtype = recipe.muon_dtype(next(iter(parameters.values())).device)
    kind = MuonMomentum if recipe.starts else partial(Muon, dtype=dtype, splits=splits)
    # LoRA has nothing but matrices.
    muon = [kind(recipe.groups(matrices), recipe.settings.lr)] if matrices else []
    return [*muon, *(_adamw(recipe, rest) if rest else [])]


def _adafactor(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    return [torch.optim.Adafactor(recipe.groups(parameters), recipe.settings.lr)]


def _sgd(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    settings = recipe.settings
    return [_elementwise(torch.optim.SGD(recipe.groups(parameters), settings.lr, momentum=settings.betas[0]))]


def _elementwise(optimizer: Optimizer) -> Optimizer:
    """Marks one whose update is the same on any piece of a parameter."""
    optimizer.defaults["elementwise"] = True
    return optimizer


def _split(parameters: Parameters, chosen: Callable[[str], bool]) -> tuple[Parameters, Parameters]:
    first = {name: parameter for name, parameter in parameters.items() if chosen(name)}
    return first, {name: parameter for name, parameter in parameters.items() if name not in first}


_BUILDERS: dict[str, Callable[[OptimizerRecipe, Parameters], list[Optimizer]]] = {
    "adamw": _adamw,
    "adamw_bf16": _adamw_bf16,
    "adamw_8bit": _adamw_8bit,
    "muon": _muon,
    "adafactor": _adafactor,
    "sgd": _sgd,
}


@dataclass(frozen=True)
class Footprint:
    """An optimizer's bytes on one rank."""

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
    if not recipe.has_masters:
        # It steps on so many pieces that fake tensors would take minutes.
        state = OPTIMIZERS[recipe.settings.optim].state_bytes * _elements(shapes)
        return Footprint(state, scratch_bytes(max(map(math.prod, shapes.values()))))
    try:
        with fake_tensors():
            return _step_twice(recipe, shapes, device)
    except PlimsollError:
        raise
    except Exception as error:  # An optimizer that reads values, or calls its own kernels, fails in its own way.
        log.debug("The optimizer cannot step on fake tensors (%r), so its miniature counts.", error)
        return miniature


def offloaded_scratch(recipe: OptimizerRecipe, parameters: Parameters, optimizers: Iterable[Optimizer]) -> int:
    """All that offloaded optimizers take of the device: the pieces that are there together, and the update of one."""
    names, most = {parameter: name for name, parameter in parameters.items()}, 0
    for optimizer in optimizers:
        assert isinstance(optimizer, Offloaded)
        pieces = [(piece.parameter, piece.of(piece.parameter.detach())) for piece in optimizer.pieces()]
        parameter, largest = max(pieces, key=lambda each: each[1].numel())
        # With as many dimensions as its parameter, by which it decays.
        shape = (1,) * (parameter.ndim - largest.ndim) + tuple(largest.shape)
        if not largest.numel():  # This rank has no rows of them.
            continue
        alone = measure_footprint(recipe, {names[parameter]: shape}, largest.device)
        state = alone.state / largest.numel()
        sizes = [piece.numel() * (state + FP32_BYTES * (whole in optimizer.masters)) for whole, piece in pieces]
        together = max(sum(sizes[first : first + PIECES_ON_DEVICE]) for first in range(len(sizes)))
        most = max(most, round(together) + alone.scratch)
    return most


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
    dtype = torch.float32 if recipe.has_masters else torch.bfloat16
    parameters = {name: torch.ones(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    for parameter in parameters.values():
        parameter.grad = torch.ones_like(parameter)
    optimizers = recipe.build(parameters)
    with AllocationTracker() as tracker:
        for optimizer in optimizers * 2:
            optimizer.step()
        return Footprint(state=tracker.live, scratch=tracker.peak - tracker.live)


def _elements(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())
