"""JSON, YAML and TOML files that may have sections, read as values by dotted name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plimsoll.config.documents import Section, read_sections, unparsable

Document = dict[str, Any]

_MOST_FIELDS = 100_000


def read_document(path: Path, encoding: str | None = None) -> Document:
    """The values by dotted name."""
    document: Document = {}
    for name, value in _flatten(read_sections(path, encoding)):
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
