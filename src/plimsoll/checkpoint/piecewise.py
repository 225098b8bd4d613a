"""A model in fp32 that is never whole in memory: each tensor is made from mapped files when it is needed."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from plimsoll.checkpoint.naming import Layout, Renamer
from plimsoll.checkpoint.plain_loading import without_gpu_kernels
from plimsoll.errors import InputError
from plimsoll.model.lora.token_rows import TOKEN_ROWS
from plimsoll.model.network import named_state
from plimsoll.model.quantization.decoding import decoded

LazyTensors = Mapping[str, Callable[[], Tensor]]
"""What makes each of a model's stored tensors. A tied one has only its first name."""

SHARD_BYTES = 2 * 10**9


def on_demand(tensors: Mapping[str, Tensor]) -> LazyTensors:
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def pieces_of(model: PreTrainedModel, adapt: Callable[[PreTrainedModel], object] | None = None) -> LazyTensors:
    """Of a model in any precision or in 4 bits, plus the LoRA layers and the rows that `adapt` puts into it."""
    stored, layers = named_state(model.requires_grad_(False)), defaultdict[int, list[Any]](list)
    if adapt is not None:
        from peft.tuners.lora import LoraLayer

        adapt(model)
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layers[id(getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")))].append(layer)
            elif hasattr(layer, TOKEN_ROWS):
                layers[id(layer.weight)] = [layer]
    return {name: partial(_merged, tensor, layers[id(tensor)]) for name, tensor in stored.items()}


@torch.no_grad()
def _merged(stored: Tensor, layers: list[Any]) -> Tensor:
    tensor = narrow = stored.data
    if (state := getattr(stored, "quant_state", None)) is not None:
        tensor = decoded(tensor, state)
    tensor = tensor.to(torch.float32, copy=bool(layers)) if tensor.is_floating_point() else tensor
    # For a router's experts, peft rounds the change to the precision that it finds the weight in.
    stored.data = tensor
    for layer in layers:
        if hasattr(layer, TOKEN_ROWS):
            tensor[layer.token_ids] = layer.token_rows
        else:
            tensor += layer.get_delta_weight("default")
    stored.data = narrow
    return tensor


def filled(empty: PreTrainedModel, pieces: LazyTensors) -> PreTrainedModel:
    for name, tensor in named_state(empty).items():
        tensor.data.copy_(pieces[name]())
    return empty


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """To 16 bits stochastically, and alike every time.

    A fine-tune moves most weights by less than half the gap between two values of bf16. Rounding to nearest would put
    those back where the base had them. This keeps every change in expectation, and a layer sums over thousands.
    """
    if tensor.dtype == dtype or dtype not in (torch.bfloat16, torch.float16):
        return tensor.to(dtype)
    narrow, chances = tensor.to(dtype).contiguous(), _chances()
    for exact, nearest in zip(*(each.reshape(-1).split(len(chances)) for each in (tensor, narrow)), strict=True):
        left_over = exact.float() - nearest
        other = nearest.nextafter((left_over.sign() * torch.finfo(dtype).max).to(dtype))
        is_other = left_over.abs() > chances[: len(exact)] * (other.float() - nearest).abs()
        nearest.copy_(other.where(is_other, nearest))
    return narrow


@cache
def _chances() -> Tensor:
    """A prime number, so that no two rows of a matrix get the same. Drawing one for each weight takes longer."""
    return torch.rand(1_000_003, generator=torch.Generator().manual_seed(0), device="cpu")


def narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = rounded(tensor, dtype)
    if dtype == torch.float16 and narrow.numel() and not all(end.isfinite() for end in narrow.aminmax()):
        raise InputError(f"{name} has values beyond the range of fp16.", "Use --dtype bf16 or fp32.")
    return narrow


def save_pieces(
    skeleton: PreTrainedModel, pieces: LazyTensors, carried: Mapping[str, Tensor], layout: Layout, to: Path
) -> None:
    """In the dtypes of the whole model's skeleton and the `layout` of its base. What is `carried` stays as it is."""
    renamer = Renamer(skeleton, layout)
    untouched = {renamer.in_the_model(key) for key in carried}
    forms = {name: skeleton.get_parameter_or_buffer(name) for name in pieces if name not in untouched}
    forms = {name: form.float() if renamer.is_kept_in_fp32(name) else form for name, form in forms.items()}
    # The configs, and any code of the model's own.
    skeleton.save_pretrained(to, state_dict={})
    shards, files = list(_shards(forms | dict(carried))), dict[str, str]()
    for number, names in enumerate(shards, start=1):
        file = SAFE_WEIGHTS_NAME if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        shard = renamer.as_stored({n: narrowed(n, pieces[n](), forms[n].dtype) for n in names if n in forms})
        shard |= {key: carried[key] for key in names if key not in forms}
        save_file(shard, to / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
        del shard
    if len(shards) > 1:
        size = sum(tensor.nbytes for tensor in (*forms.values(), *carried.values()))
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (to / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")


def _shards(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if names and size + tensor.nbytes > SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names


class _Made(nn.Module):
    def __init__(self, make: Callable[[], Tensor]) -> None:
        super().__init__()
        self._make = make

    def forward(self, _empty: Tensor) -> Tensor:
        return self._make()


def running_on(pieces: LazyTensors, empty: PreTrainedModel) -> PreTrainedModel:
    """Have a model whose weights were never written, and so take no memory, make each one whenever it uses it."""
    first_names = {id(tensor): name for name, tensor in named_state(empty).items()}
    for name, buffer in empty.named_buffers():
        if name in pieces:
            buffer.copy_(pieces[name]())
    for name, parameter in list(empty.named_parameters(remove_duplicate=False)):
        owner, _, role = name.rpartition(".")
        made = _Made(pieces.get(name) or pieces[first_names[id(parameter)]])
        parametrize.register_parametrization(empty.get_submodule(owner), role, made, unsafe=True)
    empty.forward = without_gpu_kernels()(empty.forward)
    return empty.eval()
