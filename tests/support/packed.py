"""Tiny checkpoints in MXFP4 and FP8, laid out as gpt-oss, Ministral 3 and Qwen3 are, each with a plain twin."""

import itertools
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.models import edit_config, save_model

_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_FP8 = {"quant_method": "fp8", "modules_to_not_convert": ["lm_head"]}
_BLOCK = 24


def _mxfp4(name, weight):
    """Along an expert's inputs, 32 values share a power of two. The first of two values is a byte's low half."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    powers = torch.randint(-5, -2, codes.shape[:-1])
    stored = {"blocks": codes[..., 0::2] + 16 * codes[..., 1::2], "scales": powers + 127}
    values = (_E2M1[codes] * 2.0 ** powers[..., None]).flatten(2).mT
    return {f"{name}_{part}": each.to(torch.uint8) for part, each in stored.items()}, values


def _fp8_by_tensor(name, weight):
    if not (name.endswith("_proj.weight") and "language_model" in name):
        return {name: weight}, weight
    scale = weight.abs().max() / 400
    narrow = (weight / scale).to(torch.float8_e4m3fn)
    of_activations = {name.replace(".weight", ".activation_scale"): torch.tensor(0.1, dtype=torch.bfloat16)}
    return {name: narrow, f"{name}_scale_inv": scale} | of_activations, narrow.float() * scale.float()


def _fp8_by_block(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    narrow, values = (weight * 200).to(torch.float8_e4m3fn), torch.empty(weight.shape)
    scales = (1 + torch.rand([-(-size // _BLOCK) for size in weight.shape])) / 300
    for row, column in itertools.product(*map(range, scales.shape)):
        block = slice(row * _BLOCK, (row + 1) * _BLOCK), slice(column * _BLOCK, (column + 1) * _BLOCK)
        values[block] = narrow[block].float() * scales[row, column]
    return {name: narrow, f"{name}_scale_inv": scales}, values


PACKED = {
    "gpt_oss": (_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, {"intermediate_size": 64}),
    "mistral3": (_fp8_by_tensor, _FP8 | {"activation_scheme": "static", "weight_block_size": None}, {}),
    "qwen3_moe": (
        _fp8_by_block,
        _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]},
        {"hidden_size": 48, "moe_intermediate_size": 24},
    ),
}


def save_packed(folder, twin, family):
    """In two shards, which part a weight from its scales."""
    pack, quantization, sizes = PACKED[family]
    shutil.copytree(save_model(twin, family, torch.bfloat16, **sizes), folder)
    stored, plain = {}, {}
    for name, weight in load_file(Path(twin, "model.safetensors")).items():
        pieces, values = pack(name, weight)
        stored, plain[name] = stored | pieces, values.bfloat16().contiguous()
    save_file(plain, Path(twin, "model.safetensors"), {"format": "pt"})
    Path(folder, "model.safetensors").unlink()
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(stored)}
    for file in {*files.values()}:
        save_file({name: stored[name] for name in stored if files[name] == file}, Path(folder, file), {"format": "pt"})
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return edit_config(folder, quantization_config=quantization, **{"dtype": None} if family == "gpt_oss" else {})
