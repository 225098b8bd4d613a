"""Frozen weights in 4 bits: rounded as they are loaded, or stored that way."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from plimsoll.errors import InputError

QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
"""What of a `BitsAndBytesConfig` decides the weights, as --load-in-4bit sets it."""


def is_stored_quantized(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "quantization_config", None))


def is_stored_in_4bit(config: PreTrainedConfig) -> bool:
    """By bitsandbytes, whose weights Plimsoll can widen one at a time."""
    return is_stored_quantized(config) and bool(config.to_dict()["quantization_config"].get("load_in_4bit"))


def rounding_options(stored: torch.dtype, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`. Weights that were narrowed first would round to other values in each precision."""
    # fp16 has all the digits of bf16, and an older GPU has no bf16.
    keeps_digits = dtype == torch.float32 or stored == torch.bfloat16
    config = BitsAndBytesConfig(**QLORA)
    return {"quantization_config": config, "dtype": dtype if keeps_digits else stored}


def narrow(model: PreTrainedModel, loaded_in: torch.dtype, dtype: torch.dtype) -> None:
    """Make it as if it had been loaded in `dtype`."""
    for parameter in model.parameters():
        if (state := getattr(parameter, "quant_state", None)) is not None:
            state.dtype = dtype
        elif parameter.dtype == loaded_in:
            parameter.data = parameter.data.to(dtype)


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
            # That kernel computes in bf16 whatever the precision, and has no backward.
            layer.support_avx512bf16_for_cpu = False
