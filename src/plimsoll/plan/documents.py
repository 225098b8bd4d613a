"""JSON, YAML and TOML files that may have sections, read as values by dotted name."""

import json
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from plimsoll.config.text import config_text
from plimsoll.errors import InputError

Document = dict[str, Any]

_MOST_FIELDS = 100_000


class _Section(list[tuple[str, Any]]):
    """Pairs and not a dict, so that a name that is given twice is noticed."""


def read_document(path: Path) -> Document:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"Cannot tell the format of {path}.", "Name a config file .json, .yaml or .toml.")
    text = config_text(path)
    document: Document = {}
    try:
        root = parse(text)
        if not isinstance(root, _Section):
            raise ValueError("expected names and their values")
        for name, value in _flatten(root):
            if name in document or len(document) > _MOST_FIELDS:
                raise ValueError(f"{name} is given twice" if name in document else "it has too many fields")
            document[name] = value
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be parsed: {' '.join(str(error).split())}", "Correct the file.") from None
    return document


def plain_name(field: str) -> str:
    """A field's name, whatever its case and however its words are joined."""
    return "_".join(field.lower().replace("-", " ").split())


def _flatten(section: _Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section:
        if isinstance(value, _Section | dict):
            yield from _flatten(value if isinstance(value, _Section) else _Section(value.items()), f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _from_yaml(node: yaml.Node | None) -> object:
    """Scalars stay text, for a schema to read: YAML 1.1 itself takes `6e-4` for a string and `no` for false."""
    if isinstance(node, yaml.MappingNode):
        merged = [_from_yaml(value) for key, value in node.value if key.tag.endswith(":merge")]
        own = _Section((str(key.value), _from_yaml(value)) for key, value in node.value if key.value != "<<")
        inherited = [pair for section in merged if isinstance(section, _Section) for pair in section]
        return _Section([*(pair for pair in inherited if pair[0] not in dict(own)), *own])
    if isinstance(node, yaml.SequenceNode):
        return [item.value for item in node.value if isinstance(item, yaml.ScalarNode)]
    return None if node is None or node.tag.endswith(":null") else node.value


_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": lambda text: json.loads(text, object_pairs_hook=_Section),
    ".toml": lambda text: _Section(tomllib.loads(text).items()),
    **dict.fromkeys((".yaml", ".yml"), lambda text: _from_yaml(yaml.compose(text, Loader=yaml.SafeLoader))),
}
