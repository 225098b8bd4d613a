"""From a list of data sets, each with its own options, to our settings, most of which hold for all sources."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from plimsoll.data.reading.source import Source, is_hub_name
from plimsoll.migration.rules import KeyRule, NoCounterpartError, Rules, Values, text, to
from plimsoll.migration.translation import Translation

_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_OF_SPLIT_SOURCES = ("data_config", "data_split")
_OF_ALL_SOURCES = ("max_rows", "text_field", "prompt_field", "response_field")
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev")


def _split(value: Any) -> Values:
    match = re.fullmatch(r"([\w.-]+)(?:\[(?:0%?)?:([1-9]\d*%?)\])?", text(value))
    if match is None:
        raise NoCounterpartError(f"{value} has no counterpart; the first rows of one split do, as in train[:20%]")
    split, rows = match.groups()
    limit = {} if rows in (None, "100%") else {"max_rows": rows if rows.endswith("%") else int(rows)}
    return ({} if split == "train" else {"data_split": split}) | limit


SPLIT = KeyRule(_split)
CHAT_FIELD = KeyRule(lambda name: {} if name in _CHAT_FIELDS else {"text_field": text(name)})
LOAD_DATASET: Rules = {
    "path": to("path", text),
    "name": to("data_config"),
    "split": SPLIT,
    "revision": to("data_revision"),
    "data_files": to("files", lambda files: tuple(map(text, files if isinstance(files, list) else [files]))),
}
"""The arguments of `datasets.load_dataset`."""


def train_on(translation: Translation, sources: list[Values]) -> None:
    located = [(path, source) for source in sources for path in _paths(translation, source)]
    if not located:
        return
    values = translation.values
    # There a source that is listed twice is trained on twice. Here it would be read once.
    weights: dict[tuple[str, str | None], float] = defaultdict(float)
    for path, source in located:
        weights[path, source.get("data_revision")] += source.get("weight", 1.0)
    values["data"] = [path for path, _ in weights]
    if set(weights.values()) != {1.0}:
        values["data_weights"] = list(weights.values())
    with_splits = [source for path, source in located if Source(path).may_have_splits]
    for name in (*_OF_SPLIT_SOURCES, *_OF_ALL_SOURCES):
        share(translation, name, with_splits if name in _OF_SPLIT_SOURCES else sources)
    revisions = [revision for path, revision in weights if is_hub_name(path)]
    if any(revisions):
        values["data_revision"] = ",".join(revision or "main" for revision in revisions)
    if "max_rows" in values and len(located) > len(sources):
        translation.problems[sources[0]["place"]] = "rows cannot be counted across several files; join them"


def share(translation: Translation, name: str, sources: list[Values]) -> None:
    """The sources must agree on it."""
    for source in sources:
        if source.get(name) != sources[0].get(name):
            translation.problems[source["place"]] = (
                f"it needs another `{name}` than {sources[0]['place']}, and a run has one for all its data; "
                "`plimsoll mix` joins such sources"
            )
        elif name in source:
            translation.values[name] = source[name]


def validate_on(translation: Translation, sources: list[Values]) -> None:
    """No setting names the split of --val-data. The weights do not depend on it, so that is no reason to refuse."""
    for source in sources:
        for path in _paths(translation, source):
            is_whole = not Source(path).may_have_splits and "max_rows" not in source
            has_config = source.get("data_config") == translation.values.get("data_config")
            if is_whole or (has_config and source.get("data_split") in _VALIDATION_SPLITS):
                translation.values.setdefault("val_data", []).append(path)
            else:
                translation.notes.append(
                    f"There is no validation on {path}, of which only a validation split can be taken. "
                    "Set val_data to a file, or val_frac."
                )


def _paths(translation: Translation, source: Values) -> list[str]:
    path, files = source.get("path"), source.get("files")
    if path is None:
        translation.problems.setdefault(source["place"], "it has no path")
    elif not files:
        return [path]
    elif path in _LOADERS:
        return list(files)
    elif not is_hub_name(path):
        return [str(Path(path, file)) for file in files]
    else:
        translation.problems[f"{source['place']}.data_files"] = "files on the Hub cannot be picked; download them"
    return []
