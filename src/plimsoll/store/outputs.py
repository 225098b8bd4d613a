"""What a run writes for its user, beside its checkpoints: making way for it, and `final/`."""

import logging
import uuid
from collections.abc import Sequence
from pathlib import Path

from plimsoll.errors import InputError
from plimsoll.storage.files import (
    files_under,
    move_into_place,
    write_atomically,
)
from plimsoll.store.layout import (
    CHECKPOINTS,
    EVENTS,
    FINAL,
    METRICS,
    POINTER,
    PROBE,
    REPORT,
    SEGMENTS,
    SUMMARY,
)
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import has_events

log = logging.getLogger(__name__)


def require_no_foreign_files(store: LocalStore) -> None:
    """A run would overwrite them, and one may even be its data."""
    if store.catalogue().holds_a_run or has_events(store.root):
        return
    paths = (store.root / name for name in (METRICS, EVENTS, REPORT, FINAL))
    if taken := [path.name for path in paths if path.exists() and path.stat().st_size]:
        raise InputError(
            f"{store.root} holds no run, but has {' and '.join(taken)}, which a run would overwrite.",
            "Give another --out.",
        )


def make_way(store: LocalStore) -> None:
    """For a new run. What an earlier one has left is set aside, and not deleted."""
    holds_a_run = store.catalogue().holds_a_run
    if has_events(store.root) and not (holds_a_run or (store.root / FINAL).exists()):
        # A launch that died before its first checkpoint has left nothing worth keeping.
        for name in (METRICS, REPORT, EVENTS):
            (store.root / name).unlink(missing_ok=True)
    # The pointer goes last. Until then a kill leaves an error to look into, and not a silent step 0.
    stored = (SEGMENTS, CHECKPOINTS, POINTER) if holds_a_run else ()
    paths = (store.root / name for name in (FINAL, REPORT, EVENTS, METRICS, *stored))
    _set_aside(store, [path.name for path in paths if path.exists() and (path.name != METRICS or path.stat().st_size)])


def replace_final(store: LocalStore, finished: Path) -> None:
    """What the new export does not supersede is somebody's own, and is set aside."""
    final = store.root / FINAL
    old = [path.relative_to(final) for path in files_under(final)]
    if (final / SUMMARY).exists():
        old = [name for name in old if not ((finished / name).exists() or name.match("model*.safetensors*"))]
    _set_aside(store, [f"{FINAL}/{name}" for name in old])
    move_into_place(finished, final)


def write_probe(store: LocalStore, content: bytes) -> None:
    write_atomically(store.root / PROBE, content)


def _set_aside(store: LocalStore, names: Sequence[str]) -> None:
    folder = store.root / f"replaced-{uuid.uuid4().hex[:8]}"
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (store.root / name).rename(folder / name)
    if names:
        moved = f"{', '.join(names)} from {store.root}"
        log.warning("Moved %s to %s. Delete that when you no longer need it.", moved, folder)
