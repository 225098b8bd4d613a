"""Whether the disk of a run's folder holds what the run will write."""

import shutil
from pathlib import Path

from plimsoll.config.units import counted, format_size
from plimsoll.errors import CheckpointError
from plimsoll.store.layout import CHECKPOINTS, FINAL
from plimsoll.store.local import LocalStore


def require_disk_space(store: LocalStore, run_id: str, n_bytes: int, count: int, final_bytes: int) -> None:
    """For `count` checkpoints of `n_bytes` at a time, of which some may be there already."""
    stored = sum(each.manifest.size for each in store.catalogue().of_run(run_id))
    # It may be a link to another disk.
    place = store.root / CHECKPOINTS if (store.root / CHECKPOINTS).is_symlink() else store.root
    is_apart = place.stat().st_dev != store.root.stat().st_dev
    needed = max(n_bytes, count * n_bytes + (0 if is_apart else final_bytes) - stored)
    for_checkpoints = f"{counted(count, 'checkpoint')} of {format_size(n_bytes)} at a time"
    for_final = f"{format_size(final_bytes)} for {FINAL}/"
    _require_free(place, needed, for_checkpoints if is_apart else f"{for_checkpoints}, and {for_final}")
    if is_apart:
        _require_free(store.root, final_bytes, for_final)


def _require_free(folder: Path, needed: int, purpose: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(
            f"The disk of {folder} has {format_size(free)} free, and the run needs {format_size(needed)} more: "
            f"{purpose}.",
            "Free some space, keep fewer checkpoints, or give an --out on a larger disk.",
        )
