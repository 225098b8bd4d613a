"""Frozen weights in 4 bits: rounded as they are loaded, or stored that way."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from plimsoll.errors import InputError
from plimsoll.model.linear_layers import linear_layers, ordinary_layers, unfuse_mamba
from plimsoll.model.mixtures import expert_stacks
from plimsoll.model.ops.frozen_experts import take_over_experts
from plimsoll.model.quantization.decoding import make_exact_on_cpu
from plimsoll.model.quantization.packed import is_packed
from plimsoll.model.towers import text_prefix

QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
"""What of a `BitsAndBytesConfig` decides the weights, as --load-in-4bit sets it."""


class FourBit(Enum):
    """Which weights of a base are in 4 bits."""

    LINEAR = auto()
    """Every linear layer but the head, as transformers has it."""
    TEXT = auto()
    """The text tower's ordinary linear layers, and its experts."""


def asked_of(settings: Mapping[str, Any]) -> FourBit | None:
    """By a run's settings, as they are stored."""
    if not settings.get("load_in_4bit"):
        return None
    return FourBit.TEXT if settings.get("rounds_experts") else FourBit.LINEAR


def held_as(config: PreTrainedConfig, asked: FourBit | None) -> FourBit | None:
    """A base that is stored quantized stays as it is."""
    if is_stored_quantized(config):
        return FourBit.LINEAR if is_stored_in_4bit(config) else None
    return asked


def is_stored_quantized(config: PreTrainedConfig) -> bool:
    """And loaded so, which a packed model is not."""
    return bool(getattr(config, "quantization_config", None)) and not is_packed(config)


def is_stored_in_4bit(config: PreTrainedConfig) -> bool:
    """By bitsandbytes, whose weights Plimsoll can widen one at a time."""
    return is_stored_quantized(config) and bool(config.to_dict()["quantization_config"].get("load_in_4bit"))


def in_4bit(skeleton: PreTrainedModel, config: PreTrainedConfig, asked: FourBit | None) -> list[str]:
    """The names of the parameters that are in 4 bits once the base with this `config` is loaded."""
    if (held := held_as(config, asked)) is None:
        return []
    stored = config.to_dict()["quantization_config"] if is_stored_in_4bit(config) else {}
    skipped = [*(stored.get("llm_int8_skip_modules") or ()), *(skeleton._keep_in_fp32_modules or ())]
    layers = ordinary_layers(skeleton) if held is FourBit.TEXT else linear_layers(skeleton)
    weights = [f"{name}.weight" for name in layers if should_convert_module(_unadapted(name), skipped)]
    return weights + expert_stacks(skeleton) if held is FourBit.TEXT else weights


def recipe(skeleton: PreTrainedModel, config: PreTrainedConfig, asked: FourBit | None) -> dict[str, Any] | None:
    """How someone with plain transformers gets the weights that training rounded.

    That is a `BitsAndBytesConfig`, where one will do. Otherwise it is the patterns of the parameters to round by hand.
    """
    if asked is None or is_stored_quantized(config):
        return None
    prefix = text_prefix(skeleton)
    ours, usual = (
        {_unadapted(name) for name in in_4bit(skeleton, config, each) if name.startswith(prefix)}
        for each in (asked, FourBit.LINEAR)
    )
    if ours == usual and not is_packed(config):
        return QLORA
    return {"rounded": sorted({re.sub(r"\.\d+\.", ".*.", name) for name in ours})}


def _unadapted(name: str) -> str:
    return name.replace(".base_layer", "")


def rounding_options(stored: torch.dtype, dtype: torch.dtype, asked: FourBit) -> dict[str, Any]:
    """For `from_pretrained`. Weights that were narrowed first would round to other values in each precision."""
    # fp16 has all the digits of bf16, and an older GPU has no bf16.
    keeps_digits = dtype == torch.float32 or stored == torch.bfloat16
    config = BitsAndBytesConfig(**QLORA)
    if asked is FourBit.TEXT:
        from plimsoll.model.quantization.nf4_experts import with_experts

        config = with_experts(config)
    return {"quantization_config": config, "dtype": dtype if keeps_digits else stored}


def narrow(model: PreTrainedModel, loaded_in: torch.dtype, dtype: torch.dtype) -> None:
    """Make it as if it had been loaded in `dtype`."""
    for parameter in model.parameters():
        if (state := getattr(parameter, "quant_state", None)) is not None:
            state.dtype = dtype
        elif parameter.dtype == loaded_in:
            parameter.data = parameter.data.to(dtype)


def unmap(model: PreTrainedModel) -> None:
    """One tensor that stays mapped from a file keeps all that was read of it resident."""
    for tensor in (*model.parameters(), *model.buffers()):
        is_mapped = tensor.is_cpu and not tensor.untyped_storage().resizable()
        if is_mapped and not hasattr(tensor, "quant_state"):
            tensor.data = tensor.data.clone()


def dequantized(model: PreTrainedModel, name: str) -> PreTrainedModel:
    """All at once, for the other kinds of quantization."""
    try:
        return model.dequantize() if getattr(model, "hf_quantizer", None) else model
    except NotImplementedError:
        raise InputError(
            f"{name} is quantized in a way that transformers cannot undo, so it gives no plain weights.",
            "Use an adapter as it is, without --merge, or begin with the model that this one was made from.",
        ) from None


def compute_in(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for layer in model.modules():
        if hasattr(layer, "compute_type_is_set"):
            layer.compute_dtype, layer.compute_type_is_set = dtype, True
            make_exact_on_cpu(layer)
    take_over_experts(model)
    unfuse_mamba(model)


@contextmanager
def showing_shapes(model: PreTrainedModel) -> Iterator[None]:
    """4-bit experts are a column of bytes. Meanwhile they have their true shape, and no values."""
    stacks: list[Any] = [model.get_parameter(name) for name in expert_stacks(model)]
    packed = [(stack, stack.data) for stack in stacks if hasattr(stack, "quant_state")]
    for stack, data in packed:
        stack.data = data.new_zeros(()).expand(stack.quant_state.shape)
    try:
        yield
    finally:
        for stack, data in packed:
            stack.data = data
