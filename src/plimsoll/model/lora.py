"""LoRA through peft. The adapters go into the model in place, so it stays the transformers model that it was."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from plimsoll.config.settings import Settings
from plimsoll.errors import InputError, first_line, missing_extra
from plimsoll.model.network import seed_for
from plimsoll.storage.files import sha256_of

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ALL_LINEAR = "all-linear"
_FOLDER_REVISION = "sha256-"


def require_peft(feature: str) -> None:
    if find_spec("peft") is None:
        raise missing_extra(feature, "peft", "lora")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    dropout: float
    four_bit: bool

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        if settings.lora_rank is None:
            return None
        require_peft("--lora-rank")
        if settings.load_in_4bit and find_spec("bitsandbytes") is None:
            raise missing_extra("--load-in-4bit", "bitsandbytes", "qlora")
        alpha, targets = settings.lora_alpha or 2.0 * settings.lora_rank, settings.lora_targets or (_ALL_LINEAR,)
        return cls(settings.lora_rank, alpha, targets, settings.lora_dropout, settings.load_in_4bit)

    def attach(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        """Freeze `model`, and add adapters of `dtype`. Their values are for the engine to set."""
        import peft
        from transformers.pytorch_utils import Conv1D

        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            lora_dropout=self.dropout,
            target_modules=_ALL_LINEAR if self.targets == (_ALL_LINEAR,) else list(self.targets),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            task_type="CAUSAL_LM",
        )
        self._require_targets(model)
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            raise InputError(f"LoRA cannot adapt this model: {first_line(error)}", _targets_fix(model)) from None
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
        for module in model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                # peft would widen every input to the adapter's fp32, only for autocast to narrow it again.
                module.cast_input_dtype_enabled = self.four_bit
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # At its first validation on such a CPU, a 4-bit layer would repack for a kernel that has no backward.
                module.support_avx512bf16_for_cpu = False

    def loading_options(self, dtype: torch.dtype) -> dict[str, Any]:
        if not self.four_bit:
            return {}
        options = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
        config = BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{name}": v for name, v in options.items()})
        return {"quantization_config": config}

    def _require_targets(self, model: PreTrainedModel) -> None:
        """peft is content if any one of them matches."""
        names = [f".{name}" for name, _ in model.named_modules()]
        for target in self.targets:
            if target != _ALL_LINEAR and not any(name.endswith(f".{target}") for name in names):
                raise InputError(
                    f"The model has no layer called {target!r}, so there is nothing to train.", _targets_fix(model)
                )


def _targets_fix(model: PreTrainedModel) -> str:
    layers = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
    }
    return f"Give --lora-targets some of {', '.join(sorted(layers))}; or leave it out, for all but the head."


def initial_adapter(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """One factor is zero, so the model starts as its base. As with new weights, each has a generator of its own."""
    if ".lora_B." in name or ".lora_embedding_A." in name:
        return torch.zeros(shape)
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_for(seed, name)))


def adapter_config(model: PreTrainedModel, base: str, revision: str | None) -> dict[str, Any]:
    """What peft keeps in adapter_config.json."""
    values = model.peft_config["default"].to_dict()
    values = {name: sorted(value) if isinstance(value, set) else value for name, value in values.items()}
    where = str(Path(base).resolve()) if Path(base).is_dir() else base
    return values | {"base_model_name_or_path": where, "revision": revision, "inference_mode": True}


def as_peft_stores_them(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"base_model.model.{name.replace('.default', '')}": tensor for name, tensor in weights.items()}


def as_the_model_names_them(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        re.sub(r"\.lora_\w+", r"\g<0>.default", name.removeprefix("base_model.model.")): tensor
        for name, tensor in weights.items()
    }


def base_revision(base: str, earlier: str | None) -> str:
    """The commit of a model on the Hub, which stays the `earlier` one; or a hash of a folder's weights and config."""
    if Path(base).is_dir():
        revision = f"{_FOLDER_REVISION}{_weights_sha(Path(base))}-{_config_sha(Path(base))}"
    elif earlier and earlier.startswith(_FOLDER_REVISION):
        raise InputError(
            f"The adapter's base model was the folder {base}, which is not there.",
            f"Put it back, or link to where it is now: ln -s NEW_PLACE {base}",
        )
    else:
        revision = earlier or Path(cached_file(base, "config.json")).parent.name
    # Format 1 began with the weights' hash alone.
    if earlier is not None and not revision.startswith(earlier):
        part = "config or code" if earlier.rpartition("-")[0] == revision.rpartition("-")[0] != "" else "weights"
        raise InputError(
            f"The adapter was trained on another revision of its base model: the {part} of {base} differ.",
            "Put the base model back as it was: an adapter is of no use on another.",
        )
    return revision


def _weights_sha(folder: Path) -> str:
    files = sorted(path for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern))
    return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()


def _config_sha(folder: Path) -> str:
    """Of its values, however they are laid out, and of the model's own code."""
    values = PreTrainedConfig.get_config_dict(folder)[0]
    values = {name: value for name, value in values.items() if name != "transformers_version" and name[:1] != "_"}
    code = [sha256_of(path) for path in sorted(folder.glob("*.py"))] if "auto_map" in values else []
    return hashlib.sha256(json.dumps([values, code], sort_keys=True).encode()).hexdigest()[:16]
