"""From what a user wrote, in flags, keywords or a config file, to `Settings`. Other trainers' spellings work too."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from plimsoll.config.documents import Section, read_sections, unparsable
from plimsoll.config.recipes import RUNS, file_or_recipe
from plimsoll.config.settings import ABOUT, FLAGS, WARMUPS, Settings, flag, plain_name, reason_of
from plimsoll.errors import InputError


class Alias(NamedTuple):
    name: str
    value: str | None = None
    """If there is one, the alias takes none: it stands for `name` with this."""


ALIASES = {
    "train": {
        "root": Alias("data"),
        "source": Alias("data"),
        "block": Alias("seq_len"),
        "learning_rate": Alias("lr"),
        "steps": Alias("max_steps"),
        "target_tokens": Alias("tokens"),
        "save_dir": Alias("out"),
        "amp": Alias("precision", "auto"),
        "fp8_only": Alias("precision", "fp8"),
    },
    "generate": {
        "ckpt": Alias("model"),
        "max_new": Alias("max_new_tokens"),
        "amp": Alias("precision", "auto"),
        "fp8_only": Alias("precision", "fp8"),
    },
}
# Only suggested, and not accepted: docs/migrating.md says where their meanings differ.
_TRAINERS_NAMES = {
    "per_device_train_batch_size": "micro_batch",
    "gradient_accumulation_steps": "accum",
    "gradient_checkpointing": "grad_ckpt",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "model_name_or_path": "model",
    "max_length": "seq_len",
    "lr_scheduler_type": "schedule",
    "dataset_name": "data",
    "warmup_ratio": "warmup_frac",
    "save_steps": "save_every_steps",
    "save_strategy": "save_every_epochs",
    "early_stopping_patience": "early_stop",
    "load_best_model_at_end": "keep_best",
    "push_to_hub": "hub_repo",
    "save_total_limit": "keep",
    "eval_steps": "val_every",
    "resume_from_checkpoint": "resume",
    "bf16": "precision",
    "fp16": "precision",
    "deepspeed": "engine",
    "lora_r": "lora_rank",
    "router_aux_loss_coef": "balance_weight",
    "hub_model_id": "hub_repo",
}


def other_names(name: str, aliases: Mapping[str, Alias]) -> list[str]:
    """Those that take a value, as `name` does."""
    return [other for other, alias in aliases.items() if alias == Alias(name)]


def canonical_name(spelling: str) -> str:
    return meaning_of(spelling).name


def meaning_of(spelling: str) -> Alias:
    """The schema's name for a flag or a key, however its words are joined, and the value that it stands for."""
    name = plain_name(spelling)
    if name in FLAGS or name in ALIASES["train"]:
        return ALIASES["train"].get(name, Alias(name))
    close = [_TRAINERS_NAMES[name]] if name in _TRAINERS_NAMES else get_close_matches(name, FLAGS, n=1)
    raise InputError(
        f"There is no setting called {spelling!r}.",
        f"Did you mean {flag(close[0])}?"
        if close
        else "`plimsoll train --help` lists the settings, and docs/migrating.md has those of other trainers.",
    )


def parse_settings(values: Mapping[str, object]) -> Settings:
    """Validate what a user wrote. `None` means that a setting was left out."""
    named = {canonical_name(key): value for key, value in values.items()}
    try:
        return Settings.model_validate({name: value for name, value in named.items() if value is not None})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        cause = f"{flag(name)} cannot be {named[name]!r}: {reason_of(error)}."
        raise InputError(cause, f"Correct {flag(name)}. {ABOUT[name].help}") from None


def load_settings(config: str | Path | None, overrides: Mapping[str, object], encoding: str | None = None) -> Settings:
    """The settings of the file or recipe `config`, and `overrides`. Their --encoding goes before `encoding`."""
    if config is not None and overrides.get("encoding"):
        encoding = parse_settings({"encoding": overrides["encoding"]}).encoding
    from_file = {} if config is None else _read_config(file_or_recipe(config, RUNS), encoding)
    named = _by_name(overrides.items(), "The settings")
    if any(named.get(name) is not None for name in WARMUPS):
        from_file |= dict.fromkeys(WARMUPS)
    return parse_settings(from_file | named)


def _read_config(path: Path, encoding: str | None) -> dict[str, object]:
    pairs = read_sections(path, encoding)
    for name, value in pairs:
        if isinstance(value, Section) or (isinstance(value, list) and any(isinstance(each, list) for each in value)):
            raise unparsable(path, f"`{name}` is nested, and settings are flat, with no sections")
    return _by_name(pairs, str(path))


def _by_name(pairs: Iterable[tuple[Any, Any]], origin: str) -> dict[str, object]:
    values: dict[str, object] = {}
    weak: dict[str, object] = {}
    for key, value in pairs:
        name, implied = meaning_of(str(key))
        if implied is not None and str(value).lower() in ("none", "false", "no", "off", "0"):
            continue
        if implied == "auto":
            # It leaves the choice open, so it does not contradict a flag that makes it.
            weak[name] = implied
        elif name in values:
            raise InputError(f"{origin}: {flag(name)} is given twice.", "Keep one of the two.")
        else:
            values[name] = implied or value
    return weak | values
