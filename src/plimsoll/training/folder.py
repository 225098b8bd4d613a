"""The run's folder: what it continues from, where else it is kept, and whether it has room."""

import errno
import logging
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from plimsoll.checkpoint.state import Records
from plimsoll.config.resolve import run_folder
from plimsoll.config.settings import Settings
from plimsoll.config.units import counted, format_size
from plimsoll.errors import CheckpointError
from plimsoll.storage.files import DamageError, files_under, move_into_place
from plimsoll.store.catalogue import Verified, verify
from plimsoll.store.keeper import Keeper, Policy
from plimsoll.store.layout import CHECKPOINTS, EVENTS, FINAL, MANIFEST, METRICS, POINTER, REPORT, SEGMENTS, SUMMARY
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog, has_events
from plimsoll.store.mirror import HubKeeper
from plimsoll.store.remote import HubStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The checkpoint that this start continues from."""

    checkpoint: Verified
    records: Records


class RunFolder:
    """Only the lead rank touches it, so the other nodes need no shared disk."""

    def __init__(self, given: Settings) -> None:
        self.path = run_folder(given)
        self.store = LocalStore(self.path)
        self.metrics = MetricsLog(self.path)
        self.keeper = Keeper(self.store)
        if given.hub_repo is not None and not given.probe_only:
            self.keeper = HubKeeper(self.store, HubStore(given.hub_repo, given.hub_patience, given.hub_verify))

    def find_origin(self, resume: str) -> Origin | None:
        with self.explaining_faults("read a checkpoint"):
            if resume != "never":
                self.store.require_no_foreign_files()
            if resume == "auto":
                checkpoint = self.keeper.newest()
            else:
                checkpoint = None if resume == "never" else self._named_checkpoint(Path(resume).expanduser())
                self.keeper.admit(checkpoint.manifest.run_id if checkpoint else None)
            return Origin(checkpoint, Records.read(checkpoint.folder)) if checkpoint else None

    def rewind(self, origin: Origin | None) -> None:
        """Make the folder show the run as it was at its origin."""
        with self.explaining_faults("prepare the folder"):
            if origin is not None:
                manifest, home = origin.checkpoint.manifest, origin.checkpoint.folder.absolute().parent.parent
                self.metrics.rewind(manifest.step, manifest.metrics, home)
                return
            if has_events(self.path) and not (self.store.catalogue().holds_a_run or (self.path / FINAL).exists()):
                # A start that died before its first checkpoint has left nothing worth keeping.
                for name in (METRICS, REPORT, EVENTS):
                    (self.path / name).unlink(missing_ok=True)
            self._set_aside(self._names_in_use())
            self.metrics.rewind(0, {}, self.path)

    def begin_keeping(self, settings: Settings, pointed: Origin | None) -> None:
        with self.explaining_faults("prepare the folder"):
            self.keeper.begin(Policy.of(settings), pointed.checkpoint if pointed else None)

    def replace_final(self, finished: Path) -> None:
        """What the new export does not supersede is somebody's own, and is set aside."""
        final = self.path / FINAL
        old = [path.relative_to(final) for path in files_under(final)]
        if (final / SUMMARY).exists():
            old = [name for name in old if not ((finished / name).exists() or name.match("model*.safetensors*"))]
        self._set_aside([f"{FINAL}/{name}" for name in old])
        move_into_place(finished, final)

    def require_space(self, run_id: str, checkpoint_bytes: int, checkpoints: int, final_bytes: int) -> None:
        stored = sum(each.manifest.size for each in self.store.catalogue().of_run(run_id))
        needed = max(checkpoint_bytes, checkpoints * checkpoint_bytes + final_bytes - stored)
        free = shutil.disk_usage(self.path).free
        if needed > free:
            raise CheckpointError(
                f"The disk of {self.path} has {format_size(free)} free, and the run needs "
                f"{format_size(needed)} more: {counted(checkpoints, 'checkpoint')} of "
                f"{format_size(checkpoint_bytes)} at a time, and {format_size(final_bytes)} for {FINAL}/.",
                "Free some space, keep fewer checkpoints, or give an --out on a larger disk.",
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
        here = self.store.catalogue()
        if here.run_id() not in (None, checkpoint.manifest.run_id):
            raise CheckpointError(f"{self.path} holds another run than {path} does.", "Give a new --out.")
        if here.pointer and here.pointer.step > checkpoint.manifest.step:
            steps = (here.pointer.step, checkpoint.manifest.step)
            log.warning(
                "%s is at step %d, and goes back to step %d. Without --resume it would go on.", self.path, *steps
            )
        return checkpoint

    def _names_in_use(self) -> list[str]:
        # The pointer goes last. Until then a kill leaves an error to look into, and not a silent step 0.
        stored = (SEGMENTS, CHECKPOINTS, POINTER) if self.store.catalogue().holds_a_run else ()
        paths = (self.path / name for name in (FINAL, REPORT, EVENTS, METRICS, *stored))
        return [path.name for path in paths if path.exists() and (path.name != METRICS or path.stat().st_size)]

    def _set_aside(self, names: Sequence[str]) -> None:
        refuge = self.path / f"replaced-{uuid.uuid4().hex[:8]}"
        for name in names:
            (refuge / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(refuge / name)
        if names:
            moved = f"{', '.join(names)} from {self.path}"
            log.warning("Moved %s to %s. Delete that when you no longer need it.", moved, refuge)
