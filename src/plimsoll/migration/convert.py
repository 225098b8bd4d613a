"""Which trainer a config is of, its way through that trainer's table, and the result as TOML."""

import json
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import tomlkit

from plimsoll.config.documents import FlatConfig, read_document
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import FLAGS, plain_name
from plimsoll.console import printable
from plimsoll.errors import InputError
from plimsoll.migration import axolotl, llama_factory, trl
from plimsoll.migration.rules import Rules, Values
from plimsoll.migration.settling import settle
from plimsoll.migration.translation import Translation
from plimsoll.plan.doctor.configs import is_plimsolls, with_deepspeed_file

_WIDTH = 118


@dataclass(frozen=True)
class OtherTrainer:
    name: str
    signs: frozenset[str]
    rules: Rules
    defaults: Values
    finish: Callable[[Translation], None]
    """Finds the data, and does whatever else takes more than one key."""
    model_key: str
    data_key: str


# The first with a sign in the config: each has some keys of the next.
_TRAINERS = (
    OtherTrainer("axolotl", axolotl.SIGNS, axolotl.RULES, axolotl.DEFAULTS, axolotl.finish, "base_model", "datasets"),
    OtherTrainer(
        "LLaMA-Factory",
        llama_factory.SIGNS,
        llama_factory.RULES,
        llama_factory.DEFAULTS,
        llama_factory.finish,
        "model_name_or_path",
        "dataset",
    ),
    OtherTrainer("TRL", trl.SIGNS, trl.RULES, trl.DEFAULTS, trl.finish, "model_name_or_path", "dataset_name"),
)


class UnconvertibleError(InputError):
    def __init__(self, path: Path, problems: Mapping[str, str]) -> None:
        listed = "".join(f"\n  {key}: {why}" for key, why in problems.items())
        fix = "Change these in the file or with --set KEY=VALUE. To go without one, give --set KEY=null."
        super().__init__(f"{path} would not be the same run:{listed}", fix)
        self.problems = problems


@dataclass(frozen=True)
class Imported:
    toml: str
    notes: list[str]
    """They are in `toml` too."""


def convert(path: Path, overrides: FlatConfig, gpus: int | None = None, encoding: str | None = None) -> Imported:
    """`overrides` are by their keys, and `gpus` are those that their run had."""
    document = read_document(path, encoding)
    kept = {key: value for key, value in document.items() if key.partition(".")[0] not in overrides}
    document, remarks = with_deepspeed_file(kept | overrides, path.parent, encoding)
    trainer = _trainer_of(document, path)
    translation = Translation(path, notes=remarks)
    translation.values = trainer.defaults | translation.read(document, trainer.rules)
    trainer.finish(translation)
    settle(translation, gpus)
    if "model" not in translation.values:
        translation.problems.setdefault(trainer.model_key, "it is missing")
    if "data" not in translation.values and not any("dataset" in key for key in translation.problems):
        translation.problems[trainer.data_key] = "it is missing"
    if translation.problems:
        raise UnconvertibleError(path, translation.problems)
    return Imported(_as_toml(trainer, translation), translation.notes)


def _trainer_of(document: FlatConfig, path: Path) -> OtherTrainer:
    keys = {plain_name(key) for key in document}
    if is_plimsolls(keys) and keys <= FLAGS.keys():
        raise InputError(f"{path} is a config of Plimsoll's already.", f"Run `plimsoll train --config {path}`.")
    for trainer in _TRAINERS:
        if keys & trainer.signs:
            return trainer
    raise InputError(
        f"{path} is not a config of axolotl, LLaMA-Factory or TRL.",
        "Give one that has `base_model` or `model_name_or_path`.",
    )


def _as_toml(trainer: OtherTrainer, translation: Translation) -> str:
    settings = parse_settings({name: value for name, value in translation.values.items() if name in FLAGS})
    with_defaults(settings, world_size=1)  # For its checks.
    document = tomlkit.document()
    _comment(document, f"Imported from {translation.path.name}, with the defaults of {trainer.name}.")
    for note in translation.notes:
        _comment(document, f"Note: {note}")
    for _, group in groupby(settings.given().items(), key=lambda item: FLAGS[item[0]].group):
        document.add(tomlkit.nl())
        for name, value in group:
            # A config has no sections, so an object is JSON text.
            document.add(name, json.dumps(value) if isinstance(value, dict) else value)
    document.add(tomlkit.nl())
    for key, why in translation.dropped.items():
        _comment(document, f"Dropped {key}: {why}.")
    return tomlkit.dumps(document).rstrip() + "\n"


def _comment(document: tomlkit.TOMLDocument, text: str) -> None:
    for line in textwrap.wrap(printable(text), _WIDTH, break_on_hyphens=False):
        document.add(tomlkit.comment(line))
