"""The files in a folder or behind a glob, however they are linked, and which of them Plimsoll wrote itself."""

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from plimsoll.data.reading.data_files import format_of
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.errors import InputError
from plimsoll.storage.ownership import Receipt
from plimsoll.store import layout
from plimsoll.store.logs import has_events

EVERYTHING = ("**",)

_UNLISTED = (".", "__", "lost+found")
_OF_A_RUN = re.compile(
    "|".join(map(re.escape, (layout.POINTER, layout.METRICS, layout.EVENTS, layout.PROBE, layout.REPORT)))
    + rf"|({layout.CHECKPOINTS}|{layout.SEGMENTS}|{layout.FINAL}|replaced-\w+|tensorboard|wandb)/.*"
)
_EVAL_RESULT = re.compile(r"(.*/)?(evals/[0-9a-f]{16}/.*|[0-9a-f]{16}/.*-[0-9a-f]{12}\.json)")
_END_OF_A_REPORT = re.compile(rb"<footer>Plimsoll .*<!-- seal: [0-9a-f]{64} -->", re.DOTALL)
_END_BYTES = 1 << 12
# Of a mix, a mix that is being built, a saved model, a Kaggle job, and tokenized data in a cache.
_SIGNS = ("mix-manifest.json", ".building", PromptFormat.FILE, Receipt.FILE, "shards/shards.json")


def root_and_pattern(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The folder that a name starts from, and the parts of the glob that has to match within it."""
    if path.is_dir():
        return path, EVERYTHING
    plain = list(itertools.takewhile(lambda part: not glob.has_magic(part), path.parts[:-1]))
    return Path(*plain), path.parts[len(plain) :]


def files_matching(root: Path, pattern: Sequence[str]) -> list[str]:
    """Relative to `root`, and without hidden ones. A link that leads nowhere is among them."""
    return sorted({path.relative_to(root).as_posix() for path in _matches(root, pattern, set()) if not path.is_dir()})


def _matches(folder: Path, pattern: Sequence[str], followed: set[Path]) -> Iterator[Path]:
    """The `**` of `glob` would go round a loop of links, and pass over a folder that it cannot read."""
    if not pattern:
        yield folder
    elif not folder.is_dir():
        return
    elif pattern[0] == "**":
        yield from _matches(folder, pattern[1:] or ["*"], followed)
        for child in _subfolders(folder, followed):
            yield from _matches(child, pattern, followed)
    else:
        for name in glob.glob(pattern[0], root_dir=folder):  # noqa: PTH207
            yield from _matches(folder / name, pattern[1:], followed)


def _subfolders(folder: Path, followed: set[Path]) -> Iterator[Path]:
    """Each link is followed once, and none to a folder that it lies in."""
    try:
        with os.scandir(folder) as entries:
            names = sorted(each.name for each in entries if os.path.isdir(each))  # noqa: PTH112
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.", "Check its permissions.") from None
    for child in (folder / name for name in names if not name.startswith(_UNLISTED)):
        if child.is_symlink():
            link = folder.resolve() / child.name
            if link in followed or link.is_relative_to(child.resolve()):
                continue
            followed.add(link)
        yield child


def without_outputs(root: Path, paths: Iterable[str], ours: Collection[Path]) -> list[str]:
    """Less the runs, models, results, mixes and caches within `root`. `ours` are about to become such."""
    reserved = {folder.resolve() for folder in ours}

    @cache
    def is_output(folder: Path) -> bool:
        if folder == root:
            return False
        has_sign = any(os.path.exists(folder / sign) for sign in _SIGNS)  # noqa: PTH110
        return is_output(folder.parent) or has_sign or _is_a_run(folder) or folder.resolve() in reserved

    # A run may share its folder with its data.
    is_shared = _is_a_run(root) or root.resolve() in reserved
    kept = (path for path in paths if not (_EVAL_RESULT.fullmatch(path) or (is_shared and _OF_A_RUN.fullmatch(path))))
    return [path for path in kept if not (is_output((root / path).parent) or _is_a_report(root / path))]


def _is_a_report(path: Path) -> bool:
    """It may have any name. An edited one has lost its seal, and not its last line."""
    with suppress(OSError):
        if format_of(path.name) is None and path.is_file():
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _END_BYTES))
                return bool(_END_OF_A_REPORT.search(file.read()))
    return False


def require_no_data_in(out: Path, root: Path, paths: Iterable[str]) -> None:
    """Data in a folder that becomes a run's would be passed over with the rest of it."""
    folder, top = out.resolve(), root.resolve()
    if folder == top or not folder.is_relative_to(top) or _is_a_run(out):
        return
    prefix = f"{folder.relative_to(top).as_posix()}/"
    for path in paths:
        if path.startswith(prefix) and format_of(path) and not _OF_A_RUN.fullmatch(path.removeprefix(prefix)):
            raise InputError(
                f"{root / path} lies in the run's folder, where nothing is read as data.", "Give another --out."
            )


def _is_a_run(folder: Path) -> bool:
    signs = (folder / layout.POINTER, folder / layout.CHECKPOINTS)
    return has_events(folder) or all(map(os.path.exists, signs))
