"""The data files that a path or a glob stands for."""

import glob
import logging
from pathlib import Path

from plimsoll.config.units import counted
from plimsoll.data.reading.files import KNOWN_FORMATS, DataFile, LocalFile, format_of, suffix_of
from plimsoll.data.reading.splits import CARD, choose_files, is_data
from plimsoll.errors import InputError

log = logging.getLogger(__name__)


def local_files(name: str, config: str | None, split: str | None) -> list[DataFile]:
    path = Path(name).expanduser()
    if path.is_dir():
        paths = _files_matching("**", path)
        _mention_strangers(name, paths)
        card = b""
        if CARD in paths:
            with LocalFile(path / CARD).open() as file:
                card = file.read()
        return [LocalFile(path / each) for each in choose_files(name, paths, card, config, split)]
    if config is not None or split is not None:
        raise InputError(
            f"{name} is not a folder or a data set, so it has no config or split.",
            "Drop --data-config and --data-split.",
        )
    if path.is_file():
        _require_known_format(path)
        return [LocalFile(path)]
    paths = _files_matching(str(path), None)
    _mention_strangers(name, paths)
    if files := [LocalFile(Path(each)) for each in paths if is_data(Path(each).name)]:
        return list(files)
    problem = "matches no data file" if glob.has_magic(name) else "is not a file or a folder here"
    raise InputError(f"{name} {problem}.", f"Give {KNOWN_FORMATS} files, or a data set on the Hub as OWNER/NAME.")


def _files_matching(pattern: str, folder: Path | None) -> list[str]:
    # Unlike pathlib's, this glob takes absolute patterns, follows links, and passes over hidden files.
    found = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    return sorted(each for each in found if Path(folder or "", each).is_file())


def _require_known_format(path: Path) -> None:
    suffix = suffix_of(path.name)
    if suffix and format_of(path.name) is None:
        advice = {".xlsx": "Save it as CSV.", ".xls": "Save it as CSV.", ".zip": "Unpack it.", ".tar": "Unpack it."}
        raise InputError(
            f"Cannot read {path}: {suffix} is not a known kind of data file.",
            advice.get(suffix, f"Give a file of {KNOWN_FORMATS}. Name it .txt if it is plain text."),
        )


def _mention_strangers(name: str, paths: list[str]) -> None:
    if others := [path for path in paths if format_of(path) is None]:
        log.warning("%s: passing over %s of no known kind, such as %s.", name, counted(len(others), "file"), others[0])
