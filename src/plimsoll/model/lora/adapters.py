"""LoRA through peft. The adapters go into the model in place, so it stays the transformers model that it was."""

import copy
import hashlib
import json
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from plimsoll.config.settings import Settings
from plimsoll.errors import InputError, first_line, missing_extra
from plimsoll.model.linear_layers import unfuse_mamba
from plimsoll.model.lora.targets import ALL_LINEAR, called, peft_targets, targets_fix
from plimsoll.model.lora.token_rows import TOKEN_ROWS, add_token_rows
from plimsoll.model.network import seed_for
from plimsoll.model.ops.frozen_experts import take_over_experts
from plimsoll.model.quantization.four_bit import FourBit, asked_of, held_as, showing_shapes
from plimsoll.model.tables import Tables, is_tied
from plimsoll.storage.files import sha256_of

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_FOLDER_REVISION = "sha256-"
_PEFTS_ROWS = "token_adapter.trainable_tokens_delta"

_TARGETING = ("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern")
_OF_THE_LAYERS = ("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", *_TARGETING)
_HARMLESS = (
    "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out", "task_type", "eva_config",
    "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version",
)  # fmt: skip
_STARTS_THAT_KEEP_THE_BASE = (False, "gaussian", "eva", "orthogonal")


def require_peft(feature: str) -> None:
    if find_spec("peft") is None:
        raise missing_extra(feature, "peft", "lora")


@dataclass(frozen=True)
class Lora:
    layers: Mapping[str, Any]
    """For peft's `LoraConfig`: where the adapters go, and their ranks and scales."""
    whole: tuple[str, ...] = ()
    """The modules whose own weights train."""
    rows: Mapping[str, list[int]] = field(default_factory=dict)
    """For the embeddings and the head, the tokens whose rows train. A tied head shares those of the embeddings."""
    four_bit: FourBit | None = None

    @classmethod
    def of(cls, settings: Settings, skeleton: PreTrainedModel) -> Self:
        assert settings.lora_rank is not None
        alpha, tables = settings.lora_alpha or 2.0 * settings.lora_rank, Tables.of(skeleton)
        lora = cls(
            {"r": settings.lora_rank, "lora_alpha": alpha}, tuple(getattr(tables, p) for p in settings.lora_also)
        )
        return lora.under(settings, skeleton.config).targeting(settings.lora_targets, skeleton)

    @classmethod
    def of_adapter(cls, config: Mapping[str, Any], tables: Tables) -> Self:
        """From what peft keeps in adapter_config.json."""
        tokens = config.get("trainable_token_indices") or {}
        tokens = tokens if isinstance(tokens, dict) else {tables.embeddings: tokens}
        rows = {table: ids for name, ids in tokens.items() for table in called(name, tables)}
        layers = {name: config[name] for name in _OF_THE_LAYERS if name in config}
        return cls(layers, tuple(config.get("modules_to_save") or ()), rows)

    def under(self, settings: Settings, base: PreTrainedConfig) -> Self:
        """With what the run decides, and not the adapter."""
        require_peft("--lora-rank")
        four_bit = held_as(base, asked_of(vars(settings)))
        if four_bit and find_spec("bitsandbytes") is None:
            raise missing_extra("--load-in-4bit" if settings.load_in_4bit else "A 4-bit base", "bitsandbytes", "qlora")
        return replace(self, layers={**self.layers, "lora_dropout": settings.lora_dropout}, four_bit=four_bit)

    def targeting(self, targets: Collection[str], skeleton: PreTrainedModel) -> Self:
        """These layers and no others. With none, the usual ones."""
        layers = {name: value for name, value in self.layers.items() if name not in _TARGETING}
        return replace(self, layers=layers | peft_targets(targets, skeleton))

    def training_tokens(self, ids: Collection[int], skeleton: PreTrainedModel) -> Self:
        """So that both the embeddings and the head can learn them. peft allows no rows in a table with an adapter."""
        if not ids:
            return self
        tables, adapted = Tables.of(skeleton), self._tried_on(skeleton)
        frozen = [name for name in tables if not _trains(adapted.get_submodule(name))]
        if is_tied(skeleton) and len(frozen) == 1:
            return self._also_targeting(frozen, skeleton)
        owners = frozen[:1] if is_tied(skeleton) else frozen
        return replace(self, rows={name: [*dict.fromkeys([*self.rows.get(name, ()), *sorted(ids)])] for name in owners})

    def with_distinct_rows(self, tables: Tables) -> Self:
        """For two matrices whose config calls them tied. peft would tie their rows, unless their tokens differ."""
        ids = self.rows.get(tables.embeddings)
        if not ids or ids != self.rows.get(tables.head):
            return self
        another = min({*range(len(ids) + 1)} - {*ids})
        return replace(self, rows={**self.rows, tables.head: [*ids, another]})

    def attach(self, model: PreTrainedModel, dtype: torch.dtype | None) -> None:
        """Freeze `model`, and add what trains, in `dtype`. The values are for the engine to set."""
        tables, tied, whole = Tables.of(model), is_tied(model), self._whole_modules(model)
        self._inject(model)
        take_over_experts(model)
        unfuse_mamba(model)
        for name in whole:
            _unfreeze(model, name)
        for name, ids in self.rows.items():
            if not (tied and name == tables.head):
                _add_rows([model.get_submodule(each) for each in (tables if tied else [name])], ids)
        for parameter in model.parameters():
            if parameter.requires_grad and dtype is not None:
                parameter.data = parameter.data.to(dtype)
        for module in model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                # peft would widen every input to the adapter's fp32, only for autocast to narrow it again.
                module.cast_input_dtype_enabled = self.four_bit is not None

    def adapter_config(self, adapted: PreTrainedModel, base: str, revision: str | None) -> dict[str, Any]:
        """What peft keeps in adapter_config.json."""
        config = self._spelled_out(adapted)
        return config | {
            # peft loads no adapter that has both.
            "lora_dropout": 0.0 if config["target_parameters"] else config["lora_dropout"],
            "modules_to_save": self._whole_modules(adapted) or None,
            "trainable_token_indices": dict(self.rows) or None,
            "base_model_name_or_path": str(Path(base).resolve()) if Path(base).is_dir() else base,
            "revision": revision,
            "inference_mode": True,
        }

    @property
    def tokens(self) -> list[int]:
        """Those whose rows train."""
        return min(self.rows.values(), key=len, default=[])

    def described(self, adapted: PreTrainedModel) -> str:
        layers = {_short_name(name, layer) for name, layer in _adapters(adapted).items()}
        whole = ", ".join(sorted({name.rpartition(".")[2] for name in self.whole}))
        scale = f"alpha {self.layers['lora_alpha']:g}" + " (rsLoRA)" * bool(self.layers.get("use_rslora"))
        return f"rank {self.layers['r']}, {scale}, on {', '.join(sorted(layers))}" + f", and all of {whole}" * bool(
            whole
        )

    def _inject(self, model: PreTrainedModel) -> None:
        import peft

        is_transposed = any(isinstance(module, Conv1D) for module in model.modules())
        layers = copy.deepcopy(dict(self.layers))
        # peft's own forward has no dropout for experts, so it would refuse any.
        dropout = layers.pop("lora_dropout", 0.0)
        config = peft.LoraConfig(**layers, fan_in_fan_out=is_transposed, task_type="CAUSAL_LM")
        try:
            with warnings.catch_warnings(), showing_shapes(model):
                # A merge unties them.
                warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
                peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            raise InputError(f"LoRA cannot adapt this model: {first_line(error)}", targets_fix(model)) from None
        for layer in _adapters(model).values() if dropout else ():
            layer.lora_dropout["default"] = nn.Dropout(dropout)

    def _whole_modules(self, model: PreTrainedModel) -> list[str]:
        modules, tables = dict(model.named_modules()), Tables.of(model)
        names = {name for each in self.whole for name in called(each, modules)}
        return sorted(names.union(tables) if is_tied(model) and names.intersection(tables) else names)

    def _tried_on(self, skeleton: PreTrainedModel) -> PreTrainedModel:
        adapted = copy.deepcopy(skeleton)
        with torch.device("meta"):
            self.attach(adapted, dtype=None)
        return adapted

    def _spelled_out(self, adapted: PreTrainedModel) -> dict[str, Any]:
        """peft's whole config. Its own list of targets may be shortened to names that would take in the experts."""
        values = adapted.peft_config["default"].to_dict()
        config = {name: sorted(value) if isinstance(value, set) else value for name, value in values.items()}
        return config | {name: value for name, value in self.layers.items() if value and value != ALL_LINEAR}

    def _also_targeting(self, names: Collection[str], skeleton: PreTrainedModel) -> Self:
        config = self._spelled_out(self._tried_on(skeleton))
        if isinstance(targets := config["target_modules"] or [], str):
            config["target_modules"] = "|".join([f"(?:{targets})", *map(re.escape, names)])
        else:
            config["target_modules"] = sorted({*targets, *names})
        return replace(self, layers={name: config[name] for name in _OF_THE_LAYERS})


def beyond_plain_lora(config: Mapping[str, Any]) -> list[str]:
    """The options in an adapter_config.json that a `Lora` cannot keep."""
    import peft

    usual = peft.LoraConfig().to_dict()
    others = {name: value for name, value in config.items() if name not in (*_OF_THE_LAYERS, *_HARMLESS)}
    if others.get("init_lora_weights") in _STARTS_THAT_KEEP_THE_BASE:
        del others["init_lora_weights"]
    return [f"{name}={value}" for name, value in others.items() if value and value != usual.get(name)]


def _adapters(adapted: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in adapted.named_modules() if hasattr(layer, "lora_dropout")}


def _short_name(name: str, adapter: Any) -> str:
    module, parameter = name.replace(".base_layer", "").split("."), getattr(adapter, "parameter_name", "weight")
    own = ".".join(module[-2:] if module[-1].isdigit() else module[-1:])
    return own if parameter == "weight" else f"{own}.{parameter}"


def _trains(table: nn.Module) -> bool:
    """Whole, or through an adapter."""
    return any(parameter.requires_grad for name, parameter in table.named_parameters() if name != TOKEN_ROWS)


def _unfreeze(model: PreTrainedModel, name: str) -> None:
    parameters = dict(model.get_submodule(name).named_parameters())
    if any("lora_" in each for each in parameters):
        raise InputError(
            f"{name} cannot both train whole and have an adapter. Tied embeddings and their head are one matrix.",
            "Take it out of --lora-targets, or drop --lora-also.",
        )
    if any(hasattr(each, "quant_state") or not each.is_floating_point() for each in parameters.values()):
        raise InputError(f"{name} is quantized, so it cannot train whole.", "Give a base that is not, in 16 bits.")
    model.get_submodule(name).requires_grad_(True)


def _add_rows(tables: list[Any], ids: list[int]) -> None:
    # Not from the weight's shape, which is empty under ZeRO-3.
    width = getattr(tables[0], "embedding_dim", None) or tables[0].in_features
    rows = nn.Parameter(torch.zeros(len(ids), width, device=tables[0].weight.device))
    for table in tables:
        add_token_rows(table, ids, rows)


def initial_adapter(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """One factor is zero, so the model starts as its base. As with new weights, each has a generator of its own."""
    if ".lora_B." in name or ".lora_embedding_A." in name:
        return torch.zeros(shape)
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_for(seed, name)))


def as_peft_stores_them(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"base_model.model.{name.replace('.default', '').replace(TOKEN_ROWS, _PEFTS_ROWS)}": tensor
        for name, tensor in weights.items()
    }


def as_the_model_names_them(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def renamed(name: str) -> str:
        name = name.removeprefix("base_model.model.").replace(_PEFTS_ROWS, TOKEN_ROWS)
        return re.sub(r"\.lora_\w+", r"\g<0>.default", name)

    return {renamed(name): tensor for name, tensor in weights.items()}


def base_revision(base: str, earlier: str | None) -> str:
    """The commit of a model on the Hub, which stays the `earlier` one; or a hash of a folder's weights and config."""
    if Path(base).is_dir():
        revision = f"{_FOLDER_REVISION}{weights_sha(Path(base))}-{_config_sha(Path(base))}"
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


def weights_sha(folder: Path) -> str:
    files = sorted(path for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern))
    return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()


def _config_sha(folder: Path) -> str:
    """Of its values, however they are laid out, and of the model's own code."""
    values = PreTrainedConfig.get_config_dict(folder)[0]
    values = {name: value for name, value in values.items() if name != "transformers_version" and name[:1] != "_"}
    code = [sha256_of(path) for path in sorted(folder.glob("*.py"))] if "auto_map" in values else []
    return hashlib.sha256(json.dumps([values, code], sort_keys=True).encode()).hexdigest()[:16]
