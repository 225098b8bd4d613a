"""What sources are called in metrics and in a mix's card. Those are published, so a name has no folder in it."""

from collections.abc import Iterable
from pathlib import Path

from plimsoll.data.reading.source import is_hub_name


def public_name(data: str) -> str:
    return data if is_hub_name(data) else Path(data).expanduser().absolute().name


def numbered_apart(wanted: Iterable[str]) -> list[str]:
    """One that is taken gets its place among them."""
    names: list[str] = []
    for name in wanted:
        unique = name
        while unique in names:
            unique = f"{unique} ({len(names) + 1})"
        names.append(unique)
    return names
