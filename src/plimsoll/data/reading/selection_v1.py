"""Which files a run with `split_version` 1 reads. Others would make it another run, so this must never change."""

import glob
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from plimsoll.data.reading.data_files import format_of
from plimsoll.data.reading.splits import TRAIN, files_of_split, has_configs, splits_of

_HINT_OF_A_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)|-of-")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.\w+|(config|state|dataset_(info|infos|dict))\.json", re.IGNORECASE)


def matching(root: Path, pattern: Sequence[str]) -> list[str]:
    found = glob.glob("/".join(pattern), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(each for each in found if (root / each).is_file())


def of_glob(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if _is_data(Path(path).name)]


def of_folder(name: str, paths: Iterable[str], card: bytes, config: str | None, split: str | None) -> list[str]:
    data = sorted(filter(_is_data, paths))
    if not data:
        return data
    if not (config or split or has_configs(card, name)):
        is_divided = any(map(_HINT_OF_A_SPLIT.search, data))
        if not is_divided or 2 * sum(map(len, splits_of(name, data, card, None).values())) <= len(data):
            return data
    return files_of_split(name, data, card, config, split or TRAIN)


def of_repo(name: str, paths: Iterable[str], card: bytes, config: str | None, split: str | None) -> list[str]:
    data = of_folder(name, paths, card, config, split or TRAIN)
    commonest = dict(Counter(map(format_of, data)).most_common(1))
    return [path for path in data if format_of(path) in commonest]


def _is_data(path: str) -> bool:
    parts = path.split("/")
    is_hidden = any(part.startswith((".", "__")) for part in parts)
    return format_of(path) not in (None, "excel") and not is_hidden and not _NOT_DATA.fullmatch(parts[-1])
