"""`torch.compile` for the parts of a model that gain from fusion, in a way that no batch shape can recompile.

Those parts are the norms and the feed-forward layers. They treat each position alone, so they are given all positions
as one dynamic dimension. A whole block would break into several graphs around its attention, and each would specialise
on the number of rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def compile_positionwise_layers(model: nn.Module) -> int:
    """In place, so that no parameter is renamed. Layers of one kind share their graphs. Returns how many there are."""
    layers = [module for module in model.modules() if type(module).__name__.endswith(("MLP", "RMSNorm"))]
    for layer in layers:
        layer.forward = _over_positions(torch.compile(layer.forward, dynamic=True), layer.forward)
    return len(layers)


def _over_positions(compiled: Callable[[Tensor], Tensor], eager: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs:  # Some families pass a residual or a gate, whose shape is their own business.
            return eager(hidden, *args, **kwargs)
        return torch.unflatten(compiled(hidden.flatten(0, -2)), 0, hidden.shape[:-1])

    return forward
