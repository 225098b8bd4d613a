"""Config files: TOML, YAML or JSON, with the names of the flags."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from plimsoll.config.settings import Settings, flag, meaning_of, parse_settings
from plimsoll.config.text import config_text
from plimsoll.errors import InputError

Pairs = list[tuple[Any, Any]]


def load_settings(config: str | Path | None, overrides: Mapping[str, object]) -> Settings:
    """The settings of the file `config`, if any, with `overrides` laid over them."""
    from_file = {} if config is None else _read_config(Path(config))
    return parse_settings(from_file | _by_name(overrides.items(), "The settings"))


def _read_config(path: Path) -> dict[str, object]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"Cannot tell the format of {path}.", "Name a config file .toml, .yaml or .json.")
    try:
        pairs = parse(config_text(path))
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be parsed: {' '.join(str(error).split())}", "Correct the file.") from None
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


def _parse_toml(text: str) -> Pairs:
    return list(tomllib.loads(text).items())


def _parse_json(text: str) -> Pairs:
    """Lines of comment and a comma after the last setting are allowed, as editors allow them in their own settings."""
    text = re.sub(r",(?=\s*}\s*\Z)", "", re.sub(r"(?m)^[ \t]*//.*", "", text))
    if not text.lstrip().startswith("{"):
        raise ValueError("expected an object of settings")
    pairs: Pairs = json.loads(text, object_pairs_hook=list)
    return pairs


def _parse_yaml(text: str) -> Pairs:
    """Scalars stay text, for the schema to read: YAML 1.1 itself takes `6e-4` for a string and `010` for eight."""
    root = yaml.compose(text, Loader=yaml.SafeLoader)
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("expected `name: value` lines")
    return [(key.value, _yaml_value(value)) for key, value in root.value]


def _yaml_value(node: yaml.Node) -> object:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise ValueError(f"line {node.start_mark.line + 1}: settings are flat, with no sections")


_PARSERS: dict[str, Callable[[str], Pairs]] = {
    ".toml": _parse_toml,
    ".json": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
