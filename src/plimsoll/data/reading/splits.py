"""Which of the files in a folder or a repo make up a split.

The conventions are those of `datasets`. Its loader is not used: that lists a repo once for each pattern, and casts rows
to one schema. Its rules for naming splits have no public form that takes a list, so this module uses a private API.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from plimsoll.errors import InputError, first_line

CARD = "README.md"
TRAIN = "train"
ALL = "all"
"""As in `datasets`, no split may be called so: it stands for all of them."""
_VALIDATION = ("validation", "valid", "val", "dev")
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\s*---\s*?\n(.*?)\n---", re.DOTALL)


class MissingSplitError(InputError):
    splits: Sequence[str] = ()
    """Those that there are."""


class UndividedError(MissingSplitError):
    """A split was asked for, of files that are not divided into any."""


def has_configs(card: bytes, name: str) -> bool:
    return bool(_metadata(card, name).get("configs"))


def files_of_split(name: str, paths: Sequence[str], card: bytes, config: str | None, split: str) -> list[str]:
    splits = splits_of(name, paths, card, config)
    everything = sorted({path for files in splits.values() for path in files})
    wanted = [split, *_VALIDATION] if split in _VALIDATION else [split]
    if chosen := next(filter(None, map(({ALL: everything} | splits).get, wanted)), None):
        return chosen
    # `datasets` calls files that belong to no split `train`.
    is_divided = list(splits) != [TRAIN] or any(map(_TRAIN.search, paths))
    error = (MissingSplitError if is_divided else UndividedError)(
        f"{name} has no files for a split called {split!r}. Its splits are: {', '.join(splits)}.",
        "Choose one with --data-split, or name the files with a glob.",
    )
    error.splits = list(splits)
    raise error


def _metadata(card: bytes, name: str) -> dict[str, Any]:
    """The Hub has cards in UTF-8. Their prose is not used, so it may be in anything."""
    front_matter = _FRONT_MATTER.match(card.decode("utf-8-sig", errors="replace").replace("\r\n", "\n"))
    try:
        values = yaml.safe_load(front_matter[1]) if front_matter else None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
        raise InputError(f"The {CARD} of {name} cannot be parsed: {problem}", "Name the files with a glob.") from None
    return values if isinstance(values, dict) else {}


def splits_of(name: str, paths: Sequence[str], card: bytes, config: str | None) -> dict[str, list[str]]:
    """The files of each split. The card's `configs` names them, or else the files' own names do."""
    # Imported here, since `datasets` takes seconds to load.
    from datasets.data_files import _get_data_files_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    try:
        chosen = _choose_config(name, MetadataConfigs.from_dataset_card_data(_metadata(card, name)), config)
        folder = str(chosen.get("data_dir") or ".")
        if declared := chosen.get("data_files"):
            patterns = sanitize_patterns(declared)
        else:
            patterns = _get_data_files_patterns(lambda pattern: _matching([pattern], folder, paths))
    except (ValueError, TypeError, FileNotFoundError) as error:
        raise InputError(
            f"Cannot tell the splits of {name}: {first_line(error)}", "Correct its card, or name the files with a glob."
        ) from None
    return {str(split): _matching(globs, folder, paths) for split, globs in patterns.items()}


def _choose_config(name: str, configs: Any, wanted: str | None) -> dict[str, Any]:
    if not configs and wanted in (None, "default"):
        return {}
    by_name: dict[str, dict[str, Any]] = {str(title): config for title, config in configs.items()}
    if (config := by_name.get(wanted or str(configs.get_default_config_name()))) is not None:
        return config
    problem = f"has no config called {wanted!r}" if wanted else "has no default config"
    listed = ", ".join(list(by_name)[:20]) + (", and more" if len(by_name) > 20 else "")
    raise InputError(
        f"{name} {problem}. Its configs are: {listed or 'default'}.", "Choose one of them with --data-config."
    )


def _matching(globs: Iterable[str], folder: str, paths: Sequence[str]) -> list[str]:
    from fsspec.utils import glob_translate  # type: ignore[import-untyped]

    regex = re.compile("|".join(glob_translate(posixpath.normpath(f"{folder}/{each}")) for each in globs))
    return list(filter(regex.match, paths))
