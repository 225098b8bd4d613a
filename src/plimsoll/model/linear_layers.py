"""Which linear layers of a model of any type can have an adapter, or be in 4 bits."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from plimsoll.model.mixtures import router_names
from plimsoll.model.towers import text_prefix

_IN_MAMBAS_KERNEL = ("out_proj", "x_proj")
_ALWAYS_READ_DIRECTLY = ("dt_proj", "correction_coefs", "prediction_coefs")
"""In the first Mamba, and in Gemma 3n's AltUp."""


def linear_layers(model: PreTrainedModel) -> list[str]:
    """All but the head and the adapters."""
    head = model.get_output_embeddings()
    inside_head = set(head.modules()) if head else set()
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in inside_head and ".lora_" not in name
    ]


def ordinary_layers(model: PreTrainedModel) -> list[str]:
    """The linear layers that text passes through, but for routers and those whose weight the model reads itself."""
    prefix, in_routers = text_prefix(model), tuple(f"{name}." for name in router_names(model))
    return [
        name
        for name in linear_layers(model)
        if name.startswith(prefix) and not f"{name}.".startswith(in_routers) and not _is_read_directly(name)
    ]


def _is_read_directly(name: str) -> bool:
    return name.removesuffix(".base_layer").rpartition(".")[2] in _ALWAYS_READ_DIRECTLY


def in_mambas_kernel(model: nn.Module) -> list[str]:
    """The linear layers whose weights Mamba's fused GPU kernel reads while it trains."""
    mixers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "A_log") and hasattr(layer, "D")}
    return [f"{name}.{each}" for name, layer in mixers.items() for each in _IN_MAMBAS_KERNEL if hasattr(layer, each)]


def unfuse_mamba(model: nn.Module) -> None:
    """Where that kernel would skip an adapter or misread 4 bits, the mixer takes its separate kernels."""
    for name in in_mambas_kernel(model):
        if type(model.get_submodule(name)) is not nn.Linear:
            model.get_submodule(name.rpartition(".")[0]).register_forward_pre_hook(_as_if_not_training)


def _as_if_not_training(mixer: nn.Module, _inputs: object) -> None:
    """The mixer's own flag decides nothing else, and its layers keep theirs."""
    mixer.training = False
