"""A stored LoRA adapter: the base that it needs, and the model that the two make."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plimsoll.errors import CheckpointError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.lora.adapters import ADAPTER_CONFIG, Lora, base_revision, require_peft
from plimsoll.model.lora.token_rows import TOKEN_ROWS
from plimsoll.model.network import named_state
from plimsoll.model.quantization.four_bit import FourBit
from plimsoll.model.tables import Tables, is_tied

_AXIS_OF_TOKENS = {"weight": 0, "base_layer.weight": 0, "lora_embedding_A.default": 1, "lora_B.default.weight": 0}


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    stored: Mapping[str, Tensor]
    """Under the model's names."""
    is_own: bool
    """Plimsoll's own adapters only add to weights or replace them. Those from elsewhere may do whatever peft can."""
    trust_remote_code: bool

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / ADAPTER_CONFIG).read_bytes()))

    @cached_property
    def declared(self) -> Blueprint:
        """The base as its config has it, which takes no download of weights."""
        name = self.config["base_model_name_or_path"]
        revision = self.config.get("revision") and base_revision(name, self.config["revision"])
        return Blueprint.of_base(name, 0, self.trust_remote_code, revision).adapted_by(self.stored)

    @cached_property
    def base(self) -> Blueprint:
        """With rows for all of the adapter's tokens."""
        return replace(self.declared.as_stored(), vocabulary=self.vocabulary)

    @cached_property
    def merged(self) -> Blueprint:
        """A tied pair comes apart where the adapter changes the two in different ways."""
        embeddings, head = map(self._of_table, self._tables)
        is_shared = embeddings.keys() <= {TOKEN_ROWS, "weight"} and (
            torch.equal(embeddings["weight"], head["weight"])
            if "weight" in embeddings.keys() & head.keys()
            else head.keys() <= {"bias"} and (self.is_own or "weight" not in embeddings)
        )
        return self.base if is_shared else self.base.untied()

    @property
    def vocabulary(self) -> int:
        """The least that its tensors need."""
        sizes = [max(ids) + 1 for ids in self.lora.rows.values()]
        for parts in map(self._of_table, self._tables):
            sizes += [parts[part].shape[axis] for part, axis in _AXIS_OF_TOKENS.items() if part in parts]
        return max(sizes, default=0)

    @property
    def lora(self) -> Lora:
        return Lora.of_adapter(self.config, self._tables)

    def for_peft(self) -> dict[str, Tensor]:
        """peft gives each of a tied pair a copy of its own, if it is trained whole."""
        embeddings, head = (f"{name}.weight" for name in self._tables)
        lacks_head = self._tables.head in self.lora.whole and head not in self.stored
        return {**self.stored, **({head: self.stored[embeddings].clone()} if lacks_head else {})}

    def attach(self, base: PreTrainedModel, dtype: torch.dtype) -> None:
        """Put it beside the weights of `base`, as it was in training. `dtype` is that of the base."""
        require_peft("A LoRA adapter")
        if not self.is_own:
            self._wrap(base)
            return
        replace(self.lora, four_bit=FourBit.LINEAR).attach(base, dtype=None)
        for name, parameter in named_state(base).items():
            if name not in self.stored or self.stored[name].shape != parameter.shape:
                cause = f"The adapter in {self.folder} does not fit its {ADAPTER_CONFIG}, at {name}."
                raise CheckpointError(cause, "Export or download it again.")
            parameter.data = self.stored[name].to(parameter.device, torch.float32 if ".lora_" in name else dtype)
        base.requires_grad_(False)

    def merge_by_peft(self, base: PreTrainedModel) -> PreTrainedModel:
        head, was_tied = base.get_output_embeddings(), is_tied(base)
        wrapped = self._wrap(base)
        if was_tied and not is_tied(self.merged.skeleton):
            head.weight = torch.nn.Parameter(head.weight.data.clone(), requires_grad=False)
        model = wrapped.merge_and_unload()
        if is_tied(self.merged.skeleton):
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        return model

    def _wrap(self, base: PreTrainedModel) -> Any:
        from peft import PeftModel

        return PeftModel.from_pretrained(base, self.folder, torch_device="cpu")

    @cached_property
    def _tables(self) -> Tables:
        return Tables.of(self.declared.skeleton)

    def _of_table(self, module: str) -> dict[str, Tensor]:
        prefix = f"{module}."
        return {name.removeprefix(prefix): each for name, each in self.stored.items() if name.startswith(prefix)}
