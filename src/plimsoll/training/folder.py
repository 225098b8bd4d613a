"""The run's folder: who may write to it, what it continues from, and whether it has room."""

import errno
import logging
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from plimsoll.checkpoint.state import Records
from plimsoll.config.units import counted, format_size
from plimsoll.errors import CheckpointError, InputError
from plimsoll.store.files import sweep
from plimsoll.store.local import CHECKPOINTS, LocalStore
from plimsoll.store.manifest import MANIFEST, Verified, verify
from plimsoll.store.metrics import METRICS, SEGMENTS, MetricsLog
from plimsoll.store.pointer import POINTER
from plimsoll.store.records import DamageError

log = logging.getLogger(__name__)

FINAL = "final"
SUMMARY = "run_summary.json"
# The workers of a run that was just killed may take a moment to be gone.
_LOCK_WAIT_SECONDS = 2


@dataclass(frozen=True)
class Origin:
    """The checkpoint that this start continues from."""

    checkpoint: Verified
    records: Records


class RunFolder:
    """Only the lead rank touches it, so the other nodes need no shared disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = LocalStore(path)
        self.metrics = MetricsLog(path)
        self._lock = FileLock(path / ".lock", timeout=_LOCK_WAIT_SECONDS)

    def claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another run is using {self.path}.", "Stop that one, or give another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.", "Give another --out.") from None
        for folder in (self.path, self.path / CHECKPOINTS, self.path / SEGMENTS):
            sweep(folder)

    def release(self) -> None:
        self._lock.release()

    def find_origin(self, resume: str) -> Origin | None:
        if resume == "never":
            return None
        with self.explaining_faults("read a checkpoint"):
            checkpoint = self.store.newest() if resume == "auto" else self._named_checkpoint(Path(resume).expanduser())
            return Origin(checkpoint, Records.read(checkpoint.folder)) if checkpoint else None

    def begin(self, origin: Origin | None) -> None:
        """Make the folder show the run as it was at its origin."""
        with self.explaining_faults("prepare the folder"):
            if origin is not None:
                manifest, home = origin.checkpoint.manifest, origin.checkpoint.folder.resolve().parent.parent
                self.metrics.rewind(manifest.step, manifest.metrics, home)
                return
            if self.store.holds_a_run() or (self.path / FINAL).exists():
                self._set_aside()
            self.metrics.rewind(0, {}, self.path)

    def require_space(self, run_id: str, checkpoint_bytes: int, checkpoints: int, final_bytes: int) -> None:
        needed = checkpoints * checkpoint_bytes + final_bytes - self.store.stored_bytes(run_id)
        free = shutil.disk_usage(self.path).free
        if max(needed, checkpoint_bytes) > free:
            raise CheckpointError(
                f"The disk of {self.path} has {format_size(free)} free, and the run needs "
                f"{format_size(max(needed, checkpoint_bytes))} more: {counted(checkpoints, 'checkpoint')} of "
                f"{format_size(checkpoint_bytes)} at a time, and {format_size(final_bytes)} for {FINAL}/.",
                "Free some space, lower --keep, or give an --out on a larger disk.",
            )

    @contextmanager
    def explaining_faults(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, DamageError) as error:
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
            raise CheckpointError(
                f"Cannot {action} in {self.path}: {error}. Checkpoints from before are untouched.",
                f"{'Free some space' if is_full else 'Check the disk'}, and run the same command again.",
            ) from None

    def _named_checkpoint(self, path: Path) -> Verified:
        try:
            checkpoint = verify(path) if (path / MANIFEST).exists() else LocalStore(path).newest()
        except DamageError as error:
            raise CheckpointError(f"The checkpoint {path} is damaged: {error}.", "Give --resume another.") from None
        if checkpoint is None:
            raise CheckpointError(
                f"There is no checkpoint at {path}.", "Give --resume a checkpoint, a run's folder, `auto` or `never`."
            )
        if self.store.run_id() not in (None, checkpoint.manifest.run_id):
            raise CheckpointError(f"{self.path} holds another run than {path} does.", "Give a new --out.")
        return checkpoint

    def _set_aside(self) -> None:
        refuge = self.path / f"replaced-{uuid.uuid4().hex[:8]}"
        refuge.mkdir()
        # The pointer goes last. Until then a kill leaves an error to look into, and not a silent step 0.
        for name in (FINAL, METRICS, SEGMENTS, CHECKPOINTS, POINTER):
            if (self.path / name).exists():
                (self.path / name).rename(refuge / name)
        log.warning("What %s held has moved to %s. Delete that when you no longer need it.", self.path, refuge)
