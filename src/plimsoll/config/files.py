"""Config files: TOML, YAML or JSON, with the names of the flags."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from plimsoll.config.documents import Section, read_sections, unparsable
from plimsoll.config.settings import Settings, flag, meaning_of, parse_settings
from plimsoll.errors import InputError


def load_settings(config: str | Path | None, overrides: Mapping[str, object], encoding: str | None = None) -> Settings:
    """The settings of the file `config`, if any, and `overrides`. `encoding` is that file's own."""
    from_file = {} if config is None else _read_config(Path(config), encoding)
    return parse_settings(from_file | _by_name(overrides.items(), "The settings"))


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
