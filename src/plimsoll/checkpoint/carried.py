"""What an export takes from the base as it is: the tensors that training never touches, and the names of the others.

Those tensors are a wrapper's other towers, and what transformers does not load but serving engines do, such as a layer
that predicts several tokens at once. A full fine-tune needs no base to resume, so its checkpoints carry them along.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from plimsoll.checkpoint.naming import Layout, Renamer, StoredForm, layout_of
from plimsoll.checkpoint.piecewise import pieces_of
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import is_wrapper
from plimsoll.model.quantization.four_bit import dequantized, is_stored_in_4bit
from plimsoll.model.towers import in_other_towers
from plimsoll.storage.files import Record

log = logging.getLogger(__name__)

CARRIED = "carried.safetensors"
_PLAIN = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool)


class _Header(Record):
    """The one entry of the file's metadata. Several would be written in any order."""

    layout: dict[str, StoredForm]


@dataclass(frozen=True)
class Carried:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Under their names in the base's files, from which they are mapped."""
    layout: Layout = field(default_factory=dict)

    @classmethod
    def of(cls, base: Blueprint) -> Self:
        """From its files."""
        if base.pretrained is None:
            return cls()
        model = base.whole_skeleton(torch.float32)
        renamer = Renamer(model)
        if not (is_wrapper(model.config) or renamer.converts or _skipped(model)) or _is_part_of_its_files(base):
            return cls()
        stored = dict(base.stored_tables.everything())
        if not stored and is_wrapper(model.config):
            raise InputError(f"The weights of {base.pretrained} cannot be found.", "Check the folder or the network.")
        names = {key: renamer.in_the_model(key) for key in stored}
        of_towers = in_other_towers(model, names.values())
        unloaded = _unloaded(model, {*names.values()} - of_towers)
        towers = {key: each for key, each in stored.items() if names[key] in of_towers and not base.whole}
        extras = {key: each for key, each in stored.items() if names[key] in unloaded}
        layout = layout_of({key: each for key, each in stored.items() if key not in towers and key not in extras})
        if not _are_plain(towers):
            towers = Renamer(model, layout_of(towers)).as_stored(_widened(base))
        if not _are_plain(extras):
            log.info("%s and its like are left out: they are quantized, and transformers skips them.", min(extras))
            extras = {}
        return cls(towers | extras, layout)

    @classmethod
    def read(cls, path: Path) -> Self:
        with safe_open(path, framework="pt") as file:
            header = _Header.parse(file.metadata()["plimsoll"].encode(), CARRIED)
        return cls(load_file(path), header.layout)

    def write(self, folder: Path) -> None:
        """The same bytes each time, which the Hub then stores once."""
        if self.tensors or self.layout:
            header = _Header(layout=dict(sorted(self.layout.items())))
            save_file(dict(self.tensors), folder / CARRIED, {"plimsoll": header.model_dump_json()})

    def updated_by(self, other: Self) -> Self:
        """With those of its tensors that fit."""
        forms = {key: each.shape for key, each in self.tensors.items()}
        fitting = {key: each for key, each in other.tensors.items() if forms.get(key) == each.shape}
        return replace(self, tensors={**self.tensors, **fitting})


def _skipped(model: PreTrainedModel) -> list[str]:
    """What transformers knows of and leaves in the files. It lists GLM's extra layer for the published depths only."""
    config, patterns = model.config.get_text_config(), [*(model._keys_to_ignore_on_load_unexpected or ())]
    for extra in range(getattr(config, "num_mtp_layers", None) or 0):
        patterns.append(rf"\.layers\.{config.num_hidden_layers + extra}\.")
    return patterns


def _unloaded(model: PreTrainedModel, names: set[str]) -> set[str]:
    """What is skipped within a module that does exist is a relic, such as GPT-2's causal mask."""
    patterns, modules = _skipped(model), dict(model.named_modules())
    homeless = (name for name in names if name.rpartition(".")[0] not in modules)
    return {name for name in homeless if any(re.search(pattern, name) for pattern in patterns)}


def _is_part_of_its_files(base: Blueprint) -> bool:
    """It is the text tower of a wrapper, loaded alone, and is exported so."""
    values, _ = PreTrainedConfig.get_config_dict(base.pretrained, revision=base.revision)
    return "text_config" in values and not is_wrapper(base.config)


def _widened(base: Blueprint) -> dict[str, Tensor]:
    """The other towers of a base that has them quantized."""
    model = replace(base, lora=None, whole=True).build_frozen(base.base_dtype, None, torch.device("cpu"), None)
    pieces = pieces_of(model if is_stored_in_4bit(base.config) else dequantized(model, str(base.pretrained)))
    return {name: pieces[name]().to(base.base_dtype) for name in sorted(in_other_towers(model, pieces))}


def _are_plain(tensors: Mapping[str, Tensor]) -> bool:
    """Quantized ones would mean nothing in an export, whose config names no quantization."""
    return all(tensor.dtype in _PLAIN for tensor in tensors.values())
