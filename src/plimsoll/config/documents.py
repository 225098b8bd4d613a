"""The one parser of TOML, YAML and JSON files that people write: settings, recipes and other trainers' configs."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from plimsoll.config.settings import UTF8
from plimsoll.config.text import EncodingError, text_stream
from plimsoll.errors import InputError

FlatConfig = dict[str, Any]

_MOST_FIELDS = 100_000


class Section(list[tuple[str, Any]]):
    """Pairs and not a dict, so that a name that is given twice is noticed. A value may be a section, or hold some."""


def read_sections(path: Path, encoding: str | None = None) -> Section:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"Cannot tell the format of {path}.", "Name the file .toml, .yaml or .json.")
    try:
        root = parse(_without_pasted_marks(_read(path, encoding)))
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise unparsable(path, error) from None
    if not isinstance(root, Section):
        raise unparsable(path, "expected names and their values")
    return root


def unparsable(path: Path, problem: object) -> InputError:
    return InputError(f"{path} cannot be parsed: {' '.join(str(problem).split())}.", "Correct the file.")


def _read(path: Path, encoding: str | None) -> str:
    """A command has one --encoding, which may be meant for its data alone, so a config in UTF-8 is read as that."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    with suppress(EncodingError):
        return text_stream([content], str(path)).read()
    return text_stream([content], str(path), encoding or UTF8).read()


def _without_pasted_marks(text: str) -> str:
    """What copying from a web page adds: a Markdown fence, and no-break spaces before a value."""
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    return re.sub(r'(?m)^[\w\- \xa0"]*[:=][ \xa0]*', lambda start: start[0].replace("\xa0", " "), text)


def _parse_json(text: str) -> object:
    """Lines of comment and a comma after the last value are allowed, as editors allow them in their own settings."""
    text = re.sub(r",(?=\s*}\s*\Z)", "", re.sub(r"(?m)^[ \t]*//.*", "", text))
    return _in_sections(json.loads(text, object_pairs_hook=Section))


def _in_sections(value: object) -> object:
    """What is nested too deeply for a caller to walk through fails here."""
    if isinstance(value, dict | Section):
        pairs = value.items() if isinstance(value, dict) else value
        return Section((name, _in_sections(each)) for name, each in pairs)
    return [_in_sections(each) for each in value] if isinstance(value, list) else value


def _parse_yaml(text: str) -> object:
    """Scalars stay text, for a schema to read: YAML 1.1 itself takes `6e-4` for a string and `no` for false."""

    @cache  # Aliases repeat a node, any number of times.
    def value_of(node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return _merged(Section((str(name.value), value_of(each)) for name, each in node.value))
        if isinstance(node, yaml.SequenceNode):
            return [value_of(each) for each in node.value]
        return None if node.tag.endswith(":null") else node.value

    root = yaml.compose(text, Loader=yaml.SafeLoader)
    return Section() if root is None else value_of(root)


def _merged(section: Section) -> Section:
    """`<<` brings in the names of one section, or of a list of them, that are not here yet."""
    merged = Section(pair for pair in section if pair[0] != "<<")
    for sources in (value for name, value in section if name == "<<"):
        for source in sources if type(sources) is list else [sources]:
            if not isinstance(source, Section):
                raise ValueError("`<<` takes a section")
            known = dict(merged)
            merged.extend(pair for pair in source if pair[0] not in known)
    return merged


_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": lambda text: _in_sections(tomllib.loads(text)),
    ".json": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}


def read_document(path: Path, encoding: str | None = None) -> FlatConfig:
    """The values by dotted name."""
    return flattened(read_sections(path, encoding), path)


def flattened(section: Section, path: Path) -> FlatConfig:
    document: FlatConfig = {}
    for name, value in _flatten(section):
        if name in document or len(document) > _MOST_FIELDS:
            raise unparsable(path, f"{name} is given twice" if name in document else "it has too many fields")
        document[name] = value
    return document


def _flatten(section: Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section:
        if isinstance(value, Section):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
