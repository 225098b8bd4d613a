"""The precision to compute in."""

import logging

import torch

from plimsoll.config.settings import Precision, Settings
from plimsoll.engine.specs import OPTIMIZERS
from plimsoll.errors import InputError

log = logging.getLogger(__name__)

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_bf16_hardware(device: torch.device) -> bool:
    # Not `torch.cuda.is_bf16_supported`, which counts emulation, and so says yes on a T4.
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def wider_precisions(device: torch.device) -> str:
    """What this device has in place of fp16, for advice."""
    return "fp32" if device.type == "cuda" and not has_bf16_hardware(device) else "bf16 or fp32"


def has_fp8_hardware(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def use_fp8(requested: str, fallback: bool, device: torch.device, instead: Precision | None = None) -> bool:
    if requested != "fp8" or has_fp8_hardware(device):
        return requested == "fp8"
    lack = f"{'A ' + torch.cuda.get_device_name(device) if device.type == 'cuda' else 'A CPU'} has no FP8 hardware"
    if not fallback:
        raise InputError(f"{lack}, which begins with Ada and Hopper.", "Add --fp8-fallback, or use --precision auto.")
    log.warning("%s, so this goes on in %s.", lack, instead or choose_precision("auto", device))
    return False


def configure_cuda(device: torch.device, precision: Precision) -> None:
    if device.type == "cuda":
        # TF32 keeps 10 bits, like fp16. That serves what mixed precision leaves in fp32, and is not what fp32 asks for.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
        # cuDNN's attention builds a plan for every new shape, and hardly two micro-batches have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)


def asked_precision(settings: Settings) -> str:
    """--precision, but an optimizer that has no masters leaves no choice."""
    if OPTIMIZERS[settings.optim].has_masters:
        return settings.precision
    if settings.precision in ("fp16", "fp32"):
        raise InputError(
            f"--optim {settings.optim} keeps the weights in bf16, so it cannot compute in {settings.precision}.",
            "Use --precision auto, or begin a run with --optim adamw_8bit, which also saves memory.",
        )
    return "bf16"


def training_precision(settings: Settings, device: torch.device) -> Precision:
    asked = asked_precision(settings)
    if not OPTIMIZERS[settings.optim].has_masters and device.type == "cuda" and not has_bf16_hardware(device):
        raise InputError(
            f"A {torch.cuda.get_device_name(device)} has no bf16 hardware, which --optim {settings.optim} needs.",
            "Use a GPU from Ampere on, or begin a run with --optim adamw_8bit, which also saves memory.",
        )
    return choose_precision(asked, device)


def choose_precision(requested: str, device: torch.device) -> Precision:
    """FP8 is for the inputs of matmuls alone. All around them is as under `auto`."""
    on_old_gpu = device.type == "cuda" and not has_bf16_hardware(device)
    if requested in ("auto", "fp8"):
        return "fp16" if on_old_gpu else "bf16" if device.type == "cuda" else "fp32"
    if requested == "bf16" and on_old_gpu:
        raise InputError(f"A {torch.cuda.get_device_name(device)} has no bf16 hardware.", "Use --precision fp16.")
    return next(precision for precision in DTYPES if precision == requested)
