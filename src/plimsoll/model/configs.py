"""A model's configuration: a new one, one from its files, and why there may be none to load."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from packaging.version import InvalidVersion, Version
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from plimsoll.config.presets import Geometry
from plimsoll.config.settings import MOST_LAYERS
from plimsoll.errors import InputError, first_line
from plimsoll.model.alibi import ALIBI, LowRankAlibiConfig
from plimsoll.model.families import is_wrapper
from plimsoll.model.lora.adapters import ADAPTER_CONFIG
from plimsoll.store.layout import POINTER

_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")


def new_config(
    geometry: Geometry, head_rank: int | None, vocabulary: int, seq_len: int, tokenizer: PreTrainedTokenizerBase | None
) -> PreTrainedConfig:
    """Of a Llama, or with a `head_rank` of the low-rank ALiBi decoder."""
    return (LlamaConfig if head_rank is None else LowRankAlibiConfig)(
        num_hidden_layers=geometry.layers,
        hidden_size=geometry.hidden,
        num_attention_heads=geometry.heads,
        num_key_value_heads=geometry.kv_heads,
        head_dim=head_rank,
        intermediate_size=geometry.ffn,
        vocab_size=vocabulary,
        max_position_embeddings=seq_len,
        tie_word_embeddings=True,
        bos_token_id=None if tokenizer is None else tokenizer.bos_token_id,
        eos_token_id=None if tokenizer is None else tokenizer.eos_token_id,
    )


def load_config(source: str | Path, trust_remote_code: bool, revision: str | None = None) -> PreTrainedConfig:
    try:
        values, _ = PreTrainedConfig.get_config_dict(source, revision=revision)
        _require_within_limits(values, source)
        if values.get("model_type") == ALIBI:
            # The code that such an export brings along is a copy of Plimsoll's own.
            return LowRankAlibiConfig.from_dict({name: each for name, each in values.items() if name != "auto_map"})
        if values.get("model_type") == "gemma3n" and find_spec("timm") is None:
            raise InputError(f"transformers needs timm for the vision tower of {source}.", "Run: pip install timm")
        with _naming_the_version(values, source):
            config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code, revision=revision)
    except (OSError, ValueError) as error:
        raise unloadable(source, error) from None
    # Some wrappers name it only for their text tower.
    config.dtype = config.dtype or config.get_text_config().dtype
    return config


def stored_config(folder: Path, origin: str | None, trust_remote_code: bool) -> PreTrainedConfig:
    """That of a checkpoint. It holds none of a model's own code, so any such comes from the `origin`."""
    values, _ = PreTrainedConfig.get_config_dict(folder)
    is_known = values.get("model_type") in CONFIG_MAPPING
    if origin is None or "auto_map" not in values or (is_known and not trust_remote_code):
        return load_config(folder, trust_remote_code=False)
    config = type(load_config(origin, trust_remote_code)).from_dict(values)
    config.name_or_path = origin
    return config


def _require_within_limits(values: Mapping[str, Any], source: str | Path) -> None:
    """Before the config is built, since that may make a list with an entry for each layer."""
    for name, value in values.items():
        if isinstance(value, dict):
            _require_within_limits(value, source)
        elif name in _DEPTHS and isinstance(value, int) and value > MOST_LAYERS:
            raise InputError(
                f"{source} has {value:,} layers, and the limit is {MOST_LAYERS}.",
                f"Check `{name}` in its config.",
            )


@contextmanager
def _naming_the_version(values: Mapping[str, Any], source: str | Path) -> Iterator[None]:
    """Where transformers fails because the model, or its text tower, is newer than it."""
    try:
        yield
    except (ValueError, KeyError):
        kinds = [part.get("model_type") for part in (values, values.get("text_config") or {})]
        if "auto_map" in values or not (new := [kind for kind in kinds if kind and kind not in CONFIG_MAPPING]):
            raise
        installed, saved_by = transformers.__version__, _if_newer(values.get("transformers_version"))
        # A model that came out before transformers had it names a version that is too old.
        wanted = f">={saved_by}" if saved_by else f">{installed}"
        raise InputError(
            f"{source} is of the model type {new[0]}, which transformers {installed} does not know.",
            f"Run: pip install -U 'transformers{wanted}'",
        ) from None


def _if_newer(saved_by: object) -> Version | None:
    with suppress(InvalidVersion):
        if (release := Version(Version(str(saved_by)).base_version)) > Version(transformers.__version__):
            return release
    return None


def unbuildable(config: PreTrainedConfig, source: str, error: Exception) -> InputError:
    """A later transformers may write values into a config, such as a kind of rotary embedding, that this one lacks."""
    saved_by = _if_newer(config.transformers_version)
    # An attention kernel and a model's own code are the user's to choose.
    if saved_by is None or isinstance(error, ImportError) or re.search("attention|remote_code", str(error), re.I):
        return unloadable(source, error)
    return InputError(
        f"{source} was saved by transformers {saved_by}, and {transformers.__version__} cannot build it: "
        f"{first_line(error)}",
        f"Run: pip install -U 'transformers>={saved_by}'",
    )


def auto_class(config: PreTrainedConfig) -> Any:
    """The one that loads it whole. As a causal LM, a wrapper would lose its other towers, or not load at all."""
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def position_limit(config: PreTrainedConfig) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def last_position(config: PreTrainedConfig) -> int:
    """The most tokens that it can take at all. A table of positions ends, while rotary ones and ALiBi go on."""
    goes_on = config.model_type == ALIBI or getattr(config.get_text_config(), "rope_parameters", None)
    return sys.maxsize if goes_on else position_limit(config) or sys.maxsize


def unloadable(source: str | Path, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(f"{source} comes with its own Python code.", "Read that code, then give --trust-remote-code.")
    if Path(source, ADAPTER_CONFIG).exists():
        return InputError(
            f"{source} is a LoRA adapter.",
            f"Merge it first: plimsoll export {source} --merge --out DIR. Or, to train the adapter further, give it to "
            "--warmstart-from, with its base as --model and its --lora-rank.",
        )
    if Path(source, POINTER).exists():
        return InputError(
            f"{source} is a run, not a model.", f"Give {source}/final, or what `plimsoll export` makes of it."
        )
    if str(source).startswith((".", "/")) and not Path(source).exists():
        return InputError(f"There is no folder {source}.", "Check the path, or give a Hub id as OWNER/NAME.")
    if "attention" in first_line(error).lower():
        return InputError(f"{source} cannot use this attention kernel: {first_line(error)}", "Leave --attn at auto.")
    return InputError(
        f"Cannot load {source} as a causal language model: {first_line(error)}",
        "Give --model a Hub id or a folder that transformers loads. A gated model needs `hf auth login` first, and a "
        "run's repo needs `plimsoll export`.",
    )
