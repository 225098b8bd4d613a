"""The precision to compute in."""

import torch

from plimsoll.config.settings import Precision
from plimsoll.errors import InputError

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_bf16_hardware(device: torch.device) -> bool:
    # Not `torch.cuda.is_bf16_supported`, which counts emulation, and so says yes on a T4.
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def choose_precision(requested: str, device: torch.device) -> Precision:
    on_old_gpu = device.type == "cuda" and not has_bf16_hardware(device)
    if requested == "auto":
        return "fp16" if on_old_gpu else "bf16" if device.type == "cuda" else "fp32"
    if requested == "bf16" and on_old_gpu:
        raise InputError(f"A {torch.cuda.get_device_name(device)} has no bf16 hardware.", "Use --precision fp16.")
    return next(precision for precision in DTYPES if precision == requested)
