"""Writing and hashing files so that a crash at any moment leaves the old state or the new one."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ASIDE_PREFIX = ".partial-"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextmanager
def aside(parent: Path) -> Iterator[Path]:
    """An unused path in `parent`. Whatever is still there at the end, not having been moved into place, is removed."""
    parent.mkdir(parents=True, exist_ok=True)
    path = parent / f"{_ASIDE_PREFIX}{uuid.uuid4().hex}"
    try:
        yield path
    finally:
        _remove(path)


def move_into_place(finished: Path, destination: Path) -> None:
    """Sync a file or a folder that was written aside, and give it its name."""
    for path in [*finished.rglob("*"), finished]:
        sync(path)
    if destination.is_dir():
        discard(destination)
    finished.replace(destination)
    sync(destination.parent)


def write_atomically(path: Path, content: bytes) -> None:
    with aside(path.parent) as partial:
        partial.write_bytes(content)
        move_into_place(partial, path)


def discard(folder: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under a real name."""
    with aside(folder.parent) as doomed:
        folder.replace(doomed)


def sweep(parent: Path) -> None:
    """Remove what a killed process left aside. The caller must be the only writer of `parent`."""
    for path in parent.glob(f"{_ASIDE_PREFIX}*"):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
