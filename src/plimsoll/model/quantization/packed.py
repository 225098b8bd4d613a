"""Models that are published in MXFP4 or FP8. Each tensor is decoded as it is read, so they load as 16-bit ones do.

transformers' own decoding cannot be followed by rounding to 4 bits, nor by ZeRO-3's sharding.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from plimsoll.errors import InputError

_FP8_SCALES, _OF_ACTIVATIONS = "_scale_inv", "activation_scale"
_MXFP4_BLOCKS, _MXFP4_SCALES = "_blocks", "_scales"


def is_packed(config: PreTrainedConfig) -> bool:
    return _packing(config).get("quant_method") in ("mxfp4", "fp8")


def _packing(config: PreTrainedConfig) -> dict[str, Any]:
    return (config.to_dict()["quantization_config"] or {}) if hasattr(config, "quantization_config") else {}


def stored_dtype(config: PreTrainedConfig) -> torch.dtype:
    """What a model's weights are stored in, or decoded to. gpt-oss's config does not say."""
    dtype: torch.dtype = config.dtype or (torch.bfloat16 if is_packed(config) else torch.float32)
    return dtype


@dataclass(frozen=True)
class _Unread:
    """transformers reads it as it does a slice of a file."""

    decode: Callable[..., Tensor]
    stored: tuple[Tensor, ...]

    def __getitem__(self, index: Any) -> Tensor:
        return self.decode(*self.stored)[index]

    def for_zero3(self) -> Tensor:
        """It takes no slices, and only the first rank's values."""
        return self.decode(*(each.to("meta") if torch.distributed.get_rank() else each for each in self.stored))


def unpacked(config: PreTrainedConfig, source: str, revision: str | None) -> dict[str, Any]:
    """For `from_pretrained`, in place of the `source`. It takes over the `config`, which must be that of the files."""
    tensors = _mapped(source, revision)
    state: dict[str, Any] = {name: each for name, each in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    from_fp8 = partial(_from_fp8, _packing(config).get("weight_block_size"), stored_dtype(config))
    for name, tensor in tensors.items():
        stem = name.removesuffix(_MXFP4_BLOCKS)
        if stem != name and stem + _MXFP4_SCALES in tensors:
            state[stem] = _Unread(_from_mxfp4, (state.pop(name), state.pop(stem + _MXFP4_SCALES)))
        elif _is_fp8(name, tensors):
            state[name] = _Unread(from_fp8, (tensor, state.pop(name + _FP8_SCALES)))
    if left := [name for name, each in state.items() if isinstance(each, Tensor) and _is_narrow(each)]:
        raise InputError(
            f"{source} has tensors that are packed in neither MXFP4 nor FP8 with scales, such as {left[0]}.",
            "Give the model in 16 bits.",
        )
    if is_deepspeed_zero3_enabled():
        state = {name: each.for_zero3() if isinstance(each, _Unread) else each for name, each in state.items()}
    del config.quantization_config
    return {"config": config, "state_dict": state}


def _mapped(source: str, revision: str | None) -> dict[str, Tensor]:
    find = partial(cached_file, source, revision=revision)
    index = find(SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    files = {*json.loads(Path(index).read_bytes())["weight_map"].values()} if index else {SAFE_WEIGHTS_NAME}
    return {name: tensor for file in sorted(files) for name, tensor in load_file(find(file)).items()}


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.dtype != torch.bool


def _is_fp8(name: str, tensors: Mapping[str, Tensor]) -> bool:
    scales = tensors.get(name + _FP8_SCALES)
    return scales is not None and scales.is_floating_point() and tensors[name].is_floating_point()


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return torch.cat([*map(convert_moe_packed_tensors, blocks.split(1), scales.split(1))])


def _from_fp8(block: list[int] | None, dtype: torch.dtype, weight: Tensor, scales: Tensor) -> Tensor:
    """With a scale for each block, of which the last may be cut short, or with one for all."""
    scales = scales.float()
    if block and scales.ndim > 1:
        rows, columns = weight.shape[-2:]
        scales = scales.repeat_interleave(block[0], dim=-2).repeat_interleave(block[1], dim=-1)[..., :rows, :columns]
    return (weight.float() * scales).to(dtype)
