"""`plimsoll sync`: any folder to a repo and back.

The folder keeps the table of its last sync. By that, a version that the other side has never seen is told from an old
one, and is not replaced unasked.
"""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import ClassVar, NoReturn

from pydantic import ValidationError, field_validator

from plimsoll.errors import CheckpointError, InputError
from plimsoll.hub.credentials import is_credential
from plimsoll.hub.folders import FolderUpload, download, read_contents
from plimsoll.hub.repo import Repo
from plimsoll.storage.contents import Contents, Files, ProgressCallback, silently
from plimsoll.storage.files import DamageError, FileEntry
from plimsoll.storage.ownership import replace_file

log = logging.getLogger(__name__)

_MOST_NAMES_SHOWN = 5


class Workspace(Contents):
    FILE: ClassVar[str] = ".plimsoll-sync.json"

    @field_validator("files")
    @classmethod
    def _refuse_hidden(cls, files: dict[str, FileEntry]) -> dict[str, FileEntry]:
        """No push makes such a name, and a pull must not write into the likes of .git."""
        if any(part.startswith(".") for name in files for part in PurePosixPath(name).parts):
            raise ValueError("a hidden file is named")
        return files


def push(folder: Path, repo: Repo, force: bool = False, progress: ProgressCallback = silently) -> FolderUpload:
    """Make the repo hold the folder's files. Those that were synced, and have been deleted since, go there too."""
    with _explained(folder, repo):
        workspace, known = _survey(folder, progress), _last_synced(folder)
        repo.ensure_writable()
        upload = FolderUpload.plan(repo, folder, workspace)
        if not force:
            unseen = [n for n, entry in upload.previous.items() if entry not in (known.get(n), workspace.files.get(n))]
            _refuse_to_lose(unseen, f"{repo.name} has files that {folder} has not seen", "Pull first")
            _refuse_to_lose(upload.users_files(), f"{repo.name} has files that no finished push made", "Rename yours")
        upload.run("Sync a folder", progress=progress)
        replace_file(folder / Workspace.FILE, workspace.to_bytes())
    return upload


def pull(folder: Path, repo: Repo, force: bool = False, progress: ProgressCallback = silently) -> Files:
    """Gives the files that had to be fetched. Nothing in the folder is deleted."""
    with _explained(folder, repo):
        head = repo.head()
        workspace, known = read_contents(repo, Workspace, head), _last_synced(folder)
        if workspace is None:
            raise InputError(f"No folder has been synced to {repo.name}.", "Check the name, or let the push finish.")
        if folders := [name for name in workspace.files if (folder / name).is_dir()]:
            raise InputError(f"{folder / folders[0]} is a folder here, and a file in {repo.name}.", "Move it away.")
        here = {name: FileEntry.of(folder / name) for name in workspace.files if (folder / name).exists()}
        edited = [] if force else [name for name in here if here[name] not in (known.get(name), workspace.files[name])]
        # An edit of a file that the repo still has as it was is no conflict: it waits for the next push.
        conflicts = [name for name in edited if workspace.files[name] != known.get(name)]
        _refuse_to_lose(conflicts, f"{folder} has its own versions of files in {repo.name}", "Move them away")
        wanted = {name: e for name, e in workspace.files.items() if here.get(name) != e and name not in edited}
        download(repo, head, wanted, folder, progress)
        replace_file(folder / Workspace.FILE, workspace.to_bytes())
    if edited:
        log.warning("Changed here since the last sync, and kept: %s. --force replaces them.", _some(edited))
    return wanted


@contextmanager
def _explained(folder: Path, repo: Repo) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise CheckpointError(f"In {repo.name}, {error}.", "Push the folder again from where it is intact.") from None
    except OSError as error:
        raise InputError(
            f"Cannot sync {folder}: {error}.", "Check the path, the permissions and the free space."
        ) from None


def _survey(folder: Path, progress: ProgressCallback) -> Workspace:
    sizes, files, done = {path: path.stat().st_size for path in _visible_files(folder)}, {}, 0
    if not sizes:
        raise InputError(f"{folder} has no files to push.", "Check that it is the right folder.")
    total = sum(sizes.values())
    for path, size in sizes.items():
        files[path.relative_to(folder).as_posix()] = FileEntry.of(path)
        done += size
        progress("Hashing", done, total)
    try:
        return Workspace(files=files)
    except ValidationError as error:
        raise InputError(f"A repo cannot hold a file called {error.errors()[0]['input']!r}.", "Rename it.") from None


def _visible_files(folder: Path) -> list[Path]:
    """Hidden names are where secrets, repositories and environments live."""

    def fail(error: OSError) -> NoReturn:
        raise error

    files, passed_over = [], []
    for parent, folders, names in os.walk(folder, onerror=fail):
        for name in sorted(folders + names):
            path = Path(parent, name)
            is_plain = not is_credential(path) if path.is_file() else path.is_dir() and not path.is_symlink()
            if name.startswith(".") or not is_plain:
                passed_over.append(path.relative_to(folder).as_posix())
            elif name in names:
                files.append(path)
        folders[:] = [name for name in folders if not name.startswith(".")]
    if passed_over := [name for name in passed_over if name != Workspace.FILE]:
        log.info("Left out, being hidden, a credential, special, or a link to a folder: %s.", _some(passed_over))
    return sorted(files)


def _last_synced(folder: Path) -> Files:
    try:
        return Workspace.read(folder / Workspace.FILE).files if (folder / Workspace.FILE).exists() else {}
    except DamageError as error:
        log.warning("In %s, %s, so the folder counts as never synced.", folder, error)
        return {}


def _refuse_to_lose(names: list[str], cause: str, remedy: str) -> None:
    if names:
        raise InputError(f"{cause}: {_some(names)}.", f"{remedy}, or overwrite them with --force.")


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = len(listed) - _MOST_NAMES_SHOWN
    return ", ".join(listed[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
