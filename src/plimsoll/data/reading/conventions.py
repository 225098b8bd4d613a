"""The Hub's conventions for laying out a data set, as `datasets` has them, applied to a list of paths.

Its loader is not used: that lists a repo once for each pattern, and casts rows to one schema. Its rules for naming
splits have no public form that takes a list, so this is the one module that uses a private API of it.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

from datasets.data_files import _get_data_files_patterns, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from fsspec.utils import glob_translate  # type: ignore[import-untyped]

from plimsoll.errors import InputError, first_line


def splits_of(name: str, paths: Sequence[str], card: dict[str, Any], config: str | None) -> dict[str, list[str]]:
    """The files of each split. The card's `configs` names them, or else the files' own names do."""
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
    regex = re.compile("|".join(glob_translate(posixpath.normpath(f"{folder}/{each}")) for each in globs))
    return list(filter(regex.match, paths))
