"""`--warmstart-from`: a new run that begins with what fits of an earlier model's weights."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from plimsoll.checkpoint.saved import SavedModel, open_model
from plimsoll.config.presets import BYTE_TOKENIZER
from plimsoll.config.settings import GEOMETRY, Settings
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.data.reading.source import is_hub_name
from plimsoll.engine.base import Engine
from plimsoll.errors import InputError
from plimsoll.model.alibi import ALIBI
from plimsoll.model.blueprint import Blueprint

log = logging.getLogger(__name__)

_IN_A_CONFIG = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_WRITE_TO_THE_RESIDUAL = ("o_proj.weight", "down_proj.weight")
_WORKINGS = ("model_type", "rope_parameters", "rms_norm_eps", "hidden_act", "head_dim", "tie_word_embeddings")
_MOST_LISTED = 20


def shaped_by_earlier_model(given: Settings) -> Settings:
    """With no model flags, the new model has the earlier one's shape and tokenizer. With --x2, twice its layers."""
    has_shape = given.model or given.preset or any(getattr(given, name) for name in (*GEOMETRY, "head_rank"))
    if given.warmstart_from is None or (has_shape and not given.x2):
        return given
    earlier = open_model(given.warmstart_from, given.trust_remote_code)
    values = given.given() if has_shape else _settings_of(earlier, given.warmstart_from) | given.given()
    if given.x2:
        values["layers"] = 2 * earlier.blueprint.config.get_text_config().num_hidden_layers
        if given.layers not in (None, values["layers"]):
            raise InputError(f"--x2 gives {values['layers']} layers, not --layers {given.layers}.", "Drop --layers.")
    return Settings.model_validate(values)


def warm_start(settings: Settings, blueprint: Blueprint, engine: Engine) -> None:
    """The lead reads the earlier model, and passes its tensors on one by one."""
    ranks, earlier = engine.ranks, dict[str, Tensor]()

    def read() -> dict[str, tuple[int, ...]]:
        saved = open_model(str(settings.warmstart_from), settings.trust_remote_code)
        is_alike = saved.is_adapter if blueprint.lora else saved.manifest is not None and not saved.is_adapter
        _warn_of_other_workings(saved.blueprint.config, blueprint.config)
        earlier.update(saved.weights() if is_alike else saved.load(torch.float32).state_dict())
        return {name: tuple(tensor.shape) for name, tensor in earlier.items()}

    shapes = ranks.on_lead(read)
    matching = [name for name, shape in blueprint.shapes.items() if shapes.get(name) == shape]
    if not matching:
        raise InputError(
            f"No tensor of {settings.warmstart_from} has the name and the shape of one of this model's.",
            "Give a model of the same family and width, or leave out the model flags to take its shape.",
        )
    engine.load_weights(lambda name: ranks.from_lead(lambda: earlier[name]), matching)
    if settings.x2:
        # The added layers then pass their input through, so the new model begins where the earlier one ended.
        silent = [name for name in blueprint.shapes if name not in shapes and name.endswith(_WRITE_TO_THE_RESIDUAL)]
        engine.load_weights(lambda name: torch.zeros(blueprint.shapes[name]), silent)
    announce(
        "Warm start", f"{len(matching):,} of {counted(len(blueprint.shapes), 'tensor')}, from {settings.warmstart_from}"
    )
    _list("not in it", blueprint.shapes.keys() - shapes.keys())
    _list("of another shape", (blueprint.shapes.keys() & shapes.keys()) - set(matching))
    _list("with no place here", shapes.keys() - blueprint.skeleton.state_dict().keys())


def _settings_of(earlier: SavedModel, name: str) -> dict[str, Any]:
    config = earlier.blueprint.config
    if config.model_type not in ("llama", ALIBI):
        raise InputError(f"{name} is a {config.model_type}, which cannot be built new.", "Give it to --model instead.")
    shape = {setting: getattr(config, key) for setting, key in zip(GEOMETRY, _IN_A_CONFIG, strict=True)}
    rank = {"head_rank": config.head_dim} if config.model_type == ALIBI else {}
    return shape | rank | {"tokenizer": _tokenizer_of(earlier, name)}


def _tokenizer_of(earlier: SavedModel, name: str) -> str:
    """Where the earlier run took it from, if that is still there, since a checkpoint's folder may be pruned."""
    source: str = earlier.settings.get("tokenizer") or name
    return source if source == BYTE_TOKENIZER or is_hub_name(source) or Path(source).is_dir() else str(earlier.folder)


def _warn_of_other_workings(earlier: PreTrainedConfig, new: PreTrainedConfig) -> None:
    if differing := [name for name in _WORKINGS if getattr(earlier, name, None) != getattr(new, name, None)]:
        log.warning(
            "The earlier model differs in %s, so its weights will not work here as they did. --model keeps all of it.",
            ", ".join(differing),
        )


def _list(reason: str, names: Iterable[str]) -> None:
    """The same tensor of several layers is one line."""
    counts = Counter(re.sub(r"\.\d+\.", ".*.", name) for name in sorted(names))
    for pattern, count in list(counts.items())[:_MOST_LISTED]:
        announce("", f"{reason}: {pattern}" + (f" ({count})" if count > 1 else ""))
    if len(counts) > _MOST_LISTED:
        announce("", f"{reason}: {len(counts) - _MOST_LISTED} more")
