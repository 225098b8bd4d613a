"""Which of the files in a folder or a repo are data, and which of those make up the split that is wanted.

The conventions are those of `datasets`. Its loader is not used: that lists a repo once for each pattern, and casts rows
to one schema. Its rules for naming splits have no public form that takes a list, so this module uses a private API.
"""

import logging
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import yaml

from plimsoll.config.units import counted
from plimsoll.data.reading.data_files import KNOWN_FORMATS, format_of
from plimsoll.errors import InputError, first_line

log = logging.getLogger(__name__)

CARD = "README.md"
_VALIDATION = ("validation", "valid", "val", "dev")
_HINT_OF_A_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)|-of-")
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.\w+|(config|state|dataset_(info|infos|dict))\.json", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\s*---\s*?\n(.*?)\n---", re.DOTALL)


class UndividedError(InputError):
    """A split was asked for, of files that are not divided into any."""


def is_data(path: str) -> bool:
    parts = path.split("/")
    is_hidden = any(part.startswith((".", "__")) for part in parts)
    return format_of(path) is not None and not is_hidden and not _NOT_DATA.fullmatch(parts[-1])


def choose_files(name: str, paths: Collection[str], card: bytes, config: str | None, split: str | None) -> list[str]:
    """With no split asked for: `train` where the files are divided into splits, and otherwise all of them."""
    data, metadata = sorted(filter(is_data, paths)), _metadata(card, name)
    if not data:
        raise InputError(f"{name} has no data files.", f"Give one that has {KNOWN_FORMATS} files.")
    is_a_guess = not (config or split or metadata.get("configs"))
    if is_a_guess and not any(map(_HINT_OF_A_SPLIT.search, data)):
        return data
    splits = _splits_of(name, data, metadata, config)
    # Among a hundred notes, one that is called training.md is no split.
    if is_a_guess and 2 * sum(map(len, splits.values())) <= len(data):
        if held_out := [path for each, files in splits.items() if each != "train" for path in files]:
            log.warning("%s: all its files are read, also %s. A glob can leave some out.", name, held_out[0])
        return data
    wanted = [split, *_VALIDATION] if split in _VALIDATION else [split or "train"]
    chosen = next((splits[each] for each in wanted if splits.get(each)), None)
    if chosen is None:
        # `datasets` calls files that belong to no split `train`.
        is_divided = list(splits) != ["train"] or any(map(_TRAIN.search, data))
        raise (InputError if is_divided else UndividedError)(
            f"{name} has no files for a split called {wanted[0]!r}. Its splits are: {', '.join(splits)}.",
            "Choose one with --data-split, or name the files with a glob.",
        )
    if is_a_guess and len(chosen) < len(data):
        log.info("%s: reading its train split, %s of %s.", name, f"{len(chosen):,}", counted(len(data), "file"))
    return chosen


def _metadata(card: bytes, name: str) -> dict[str, Any]:
    """The Hub has cards in UTF-8. Their prose is not used, so it may be in anything."""
    front_matter = _FRONT_MATTER.match(card.decode("utf-8-sig", errors="replace").replace("\r\n", "\n"))
    try:
        values = yaml.safe_load(front_matter[1]) if front_matter else None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
        raise InputError(f"The {CARD} of {name} cannot be parsed: {problem}", "Name the files with a glob.") from None
    return values if isinstance(values, dict) else {}


def _splits_of(name: str, paths: Sequence[str], card: dict[str, Any], config: str | None) -> dict[str, list[str]]:
    """The files of each split. The card's `configs` names them, or else the files' own names do."""
    # Imported here, since `datasets` takes seconds to load.
    from datasets.data_files import _get_data_files_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    try:
        chosen = _choose_config(name, MetadataConfigs.from_dataset_card_data(card), config)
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
