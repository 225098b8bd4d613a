"""Which code computes a step: the model's own forward, and whichever parts of Plimsoll's stand in for it."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import torch


class Part(Enum):
    """Each comes after the part that it needs."""

    FUSED_LOSS = "the fused loss"
    FLAT_ATTENTION = "flat batches"
    VARLEN_KERNEL = "the variable-length attention kernel"
    FUSED_LAYERS = "the fused norms and activations"
    ACCUMULATION = "accumulating gradients in place"
    FP32_OUTPUT = "16-bit matmuls that add into fp32"
    COMPILED_BLOCKS = "compiled blocks"
    COMPILED_LOSS = "the compiled loss"
    COMPILED_CLIPPING = "compiled clipping"


_COMPILED = frozenset({Part.COMPILED_BLOCKS, Part.COMPILED_LOSS, Part.COMPILED_CLIPPING})
_NEEDS = {
    Part.FLAT_ATTENTION: Part.FUSED_LOSS,
    Part.VARLEN_KERNEL: Part.FLAT_ATTENTION,
    Part.FUSED_LAYERS: Part.FUSED_LOSS,
    Part.FP32_OUTPUT: Part.ACCUMULATION,
    Part.COMPILED_BLOCKS: Part.FLAT_ATTENTION,
    Part.COMPILED_LOSS: Part.FUSED_LOSS,
}


@dataclass(frozen=True)
class Route:
    kernel: str
    """transformers' name for the attention."""
    parts: frozenset[Part] = frozenset()

    @classmethod
    def fastest(
        cls, kernel: str, device: torch.device, dtype: torch.dtype, known: bool, accumulates: bool, compiled: bool
    ) -> Self:
        """For a model of a `known` family or not, and an engine that `accumulates` in the parameters' own gradients."""
        on_gpu = device.type == "cuda"
        is_possible = dict.fromkeys(_COMPILED, compiled) | {
            Part.FUSED_LOSS: known,
            Part.FLAT_ATTENTION: kernel in ("sdpa", "eager"),
            Part.VARLEN_KERNEL: on_gpu and kernel == "sdpa",
            Part.FUSED_LAYERS: True,
            Part.ACCUMULATION: accumulates,
            Part.FP32_OUTPUT: on_gpu and dtype != torch.float32,
            Part.COMPILED_CLIPPING: compiled and accumulates,
        }
        route = cls(kernel)
        for part in filter(is_possible.__getitem__, Part):
            route = route.adding(part)
        return route

    def adding(self, part: Part) -> Self:
        """Unchanged, if it lacks what `part` needs."""
        return self if part in _NEEDS and _NEEDS[part] not in self else replace(self, parts=self.parts | {part})

    def __contains__(self, part: Part) -> bool:
        return part in self.parts

    @property
    def compiled(self) -> str:
        """In words, and empty if nothing is."""
        return ", ".join(part.value.split()[-1] for part in Part if part in self.parts & _COMPILED)

    def __str__(self) -> str:
        loss = "fused loss" if Part.FUSED_LOSS in self else "its own forward"
        attention = "variable-length" if Part.VARLEN_KERNEL in self else self.kernel
        return f"{loss}, {attention} attention" + f", compiled ({self.compiled})" * bool(self.compiled)
