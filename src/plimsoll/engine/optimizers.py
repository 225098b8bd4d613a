"""The optimizers, by name. A new one needs an entry here and its name in the settings, and nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from plimsoll.config.settings import Settings
from plimsoll.engine.muon import Muon
from plimsoll.engine.precision import has_bf16_hardware
from plimsoll.errors import missing_extra

Parameters = Mapping[str, Tensor]

ELEMENTWISE = ("adamw", "sgd")
"""Those whose update is the same on a flattened slice of the parameters, which is all that ZeRO gives them."""


@dataclass(frozen=True)
class OptimizerRecipe:
    settings: Settings
    embedding_names: frozenset[str]

    @property
    def max_grad_norm(self) -> float:
        return self.settings.max_grad_norm

    def build(self, parameters: Parameters) -> list[Optimizer]:
        """Optimizers that together cover `parameters`."""
        return _BUILDERS[self.settings.optim](self, parameters)

    def groups(self, parameters: Parameters) -> list[dict[str, Any]]:
        """Norms and biases, which are the vectors, do not decay."""
        # A parameter that ZeRO-3 has sharded is empty, and keeps its shape in an attribute.
        is_matrix = {name: len(getattr(p, "ds_shape", p.shape)) >= 2 for name, p in parameters.items()}
        groups = [
            {"params": [p for name, p in parameters.items() if is_matrix[name] == decays], "weight_decay": decay}
            for decays, decay in ((True, self.settings.weight_decay), (False, 0.0))
        ]
        return [group for group in groups if group["params"]]


def _adamw(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    settings = recipe.settings
    return [torch.optim.AdamW(recipe.groups(parameters), settings.lr, settings.betas, settings.eps, fused=True)]


def _adamw_8bit(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    try:
        from bitsandbytes.optim import AdamW, AdamW8bit
    except ImportError:
        raise missing_extra("--optim adamw_8bit", "bitsandbytes", "8bit") from None
    # An embedding's gradients span too many magnitudes for 8 bits: rare tokens' rows blow up.
    tables, rest = _split(parameters, lambda name: name in recipe.embedding_names)
    options = {"lr": recipe.settings.lr, "betas": recipe.settings.betas, "eps": recipe.settings.eps}
    return [kind(recipe.groups(part), **options) for kind, part in ((AdamW8bit, rest), (AdamW, tables)) if part]


def _muon(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    matrices, rest = _split(parameters, lambda name: parameters[name].ndim == 2 and name not in recipe.embedding_names)
    native_bf16 = has_bf16_hardware(next(iter(parameters.values())).device)
    dtype = torch.bfloat16 if native_bf16 else torch.float32
    return [Muon(recipe.groups(matrices), recipe.settings.lr, dtype), *_adamw(recipe, rest)]


def _adafactor(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    return [torch.optim.Adafactor(recipe.groups(parameters), recipe.settings.lr)]


def _sgd(recipe: OptimizerRecipe, parameters: Parameters) -> list[Optimizer]:
    return [torch.optim.SGD(recipe.groups(parameters), recipe.settings.lr, momentum=recipe.settings.betas[0])]


def _split(parameters: Parameters, chosen: Callable[[str], bool]) -> tuple[Parameters, Parameters]:
    first = {name: parameter for name, parameter in parameters.items() if chosen(name)}
    return first, {name: parameter for name, parameter in parameters.items() if name not in first}


_BUILDERS: dict[str, Callable[[OptimizerRecipe, Parameters], list[Optimizer]]] = {
    "adamw": _adamw,
    "adamw_8bit": _adamw_8bit,
    "muon": _muon,
    "adafactor": _adafactor,
    "sgd": _sgd,
}
