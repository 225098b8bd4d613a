"""The tensors that make up a model's state, and their first values in a new model."""

import hashlib

import torch
from torch import Tensor, nn


def named_state(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and the persistent buffers, or under LoRA the adapters. A tied one has only its first name."""
    if hasattr(model, "peft_config"):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    persistent = model.state_dict(keep_vars=True).keys()
    return dict(model.named_parameters()) | {
        name: buffer for name, buffer in model.named_buffers() if name in persistent
    }


def seed_for(*parts: object) -> int:
    """Independent seeds for things that must not depend on the order in which they happen."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def initial_weight(name: str, shape: tuple[int, ...], std: float, seed: int) -> Tensor:
    """Each tensor has a generator of its own, so a model starts the same whether it is built whole or sharded."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    return torch.empty(shape).normal_(std=std, generator=torch.Generator().manual_seed(seed_for(seed, name)))
