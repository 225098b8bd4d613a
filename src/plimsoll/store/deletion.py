"""Deleting from a run's folder only what a manifest names, and only while that is as Plimsoll wrote it."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plimsoll.storage.files import DamageError, FileEntry, discard, sha256_of
from plimsoll.storage.ownership import set_aside
from plimsoll.store.catalogue import Stored
from plimsoll.store.layout import MANIFEST

log = logging.getLogger(__name__)

# Training waits for a pruning, so a larger file is hashed only if the file system says that it was touched.
_ALWAYS_HASHED_BYTES = 16 << 20


def delete_checkpoint(root: Path, stored: Stored) -> bool:
    """Tells whether it went. One that is reached by a link of its own was put elsewhere in order to be kept."""
    folder = root / stored.path
    manifest = folder / MANIFEST
    if folder.is_symlink() or not manifest.is_file() or sha256_of(manifest) != stored.manifest_sha256:
        return False
    named = {folder / name: entry for name, entry in stored.manifest.files.items()}
    found = {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()} - {manifest}
    written = manifest.stat().st_mtime_ns
    ours = {path for path in found & named.keys() if _is_unchanged(path, named[path], written)}
    if ours == found:
        discard(folder)
        return True
    # Damage cannot be told from somebody's edit.
    changed = sorted(path for path in (found & named.keys()) - ours if not path.is_symlink())
    set_aside(root, [path.relative_to(root).as_posix() for path in changed])
    # The manifest goes last, so that the next pruning finishes one that was cut short.
    for path in (*ours, manifest):
        path.unlink()
    with suppress(OSError):
        folder.rmdir()
    if folder.exists():
        log.info("Step %d is pruned. %s stays, for the files that you put there.", stored.manifest.step, folder)
    return True


def delete_segments(root: Path, names: Iterable[str]) -> None:
    """A segment's name ends in the beginning of its hash."""
    for path in (root / name for name in names):
        if path.is_file() and not path.is_symlink() and sha256_of(path).startswith(path.stem.partition("-")[2]):
            path.unlink()


def _is_unchanged(path: Path, entry: FileEntry, written: int) -> bool:
    status = path.lstat()
    if path.is_symlink() or status.st_size != entry.size:
        return False
    if entry.size > _ALWAYS_HASHED_BYTES and status.st_ctime_ns <= written:
        return True
    with suppress(DamageError):
        entry.check(path)
        return True
    return False
