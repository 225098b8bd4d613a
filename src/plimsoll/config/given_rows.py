"""The name that stands in the settings for rows given in Python: `data@` and a hash of them, on any machine."""

import re
from collections.abc import Sequence
from pathlib import Path

from plimsoll.config.settings import Settings
from plimsoll.errors import InputError

TAKING_ROWS = ("data", "val_data")

_DIGITS = 16
_NAME = re.compile(rf"({'|'.join(TAKING_ROWS)})@[0-9a-f]{{{_DIGITS}}}")


def name_of_rows(setting: str, sha256: str) -> str:
    return f"{setting}@{sha256[:_DIGITS]}"


def names_rows(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def rows_folder(cache: Path) -> Path:
    return cache / "rows"


def file_of_rows(name: str, cache: Path) -> Path:
    return rows_folder(cache) / f"{name[-_DIGITS:]}.jsonl"


def require_same_rows(of_ranks: Sequence[Settings]) -> None:
    """All ranks read what the lead names, so a program that has dealt its rows out would train on one share."""
    for setting in TAKING_ROWS:
        if len({tuple(filter(names_rows, getattr(each, setting) or ())) for each in of_ranks}) > 1:
            raise InputError(
                f"The ranks were given different rows as `{setting}`.",
                "Give each of them all the rows, in one order. Plimsoll shuffles them and deals them out.",
            )
