"""A run's checkpoints on a local disk: write aside, sync, rename, verify, point, read back, prune."""

import itertools
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from plimsoll.errors import CheckpointError
from plimsoll.store.files import aside, discard, files_under, move_into_place, sha256_of, write_atomically
from plimsoll.store.manifest import MANIFEST, Manifest, Verified, verify
from plimsoll.store.metrics import drop_segments
from plimsoll.store.pointer import POINTER, Pointer, Reference
from plimsoll.store.records import DamageError, FileEntry
from plimsoll.store.retention import Retention

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
_FOLDER_NAME = re.compile(r"step-\d{8,}(-\d+)?")


class LocalStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._writer_id = uuid.uuid4().hex
        self._current: Verified | None = None
        self._unfit: set[Path] = set()

    def holds_a_run(self) -> bool:
        """False only for a confirmed absence: no pointer, and no folder that was ever a finished checkpoint."""
        return (self.root / POINTER).exists() or any((folder / MANIFEST).exists() for folder in self._folders())

    def newest(self) -> Verified | None:
        """The checkpoint to continue from. `None` means that the run has none, never that they are all damaged."""
        if not self.holds_a_run():
            return None
        damage = []
        for folder, manifest_sha256 in self._candidates():
            try:
                self._current = verify(folder, manifest_sha256)
                return self._current
            except DamageError as error:
                self._unfit.add(folder)
                damage.append(f"\n  {folder.name}: {error}")
                log.warning("The checkpoint %s is damaged: %s. Trying the one before it.", folder, error)
        raise CheckpointError(
            f"{self.root} holds a run, but no checkpoint of it is intact.{''.join(damage)}",
            "Restore a copy of a checkpoint and give it to --resume, or start again with --resume never.",
        )

    def run_id(self) -> str | None:
        """Whose folder this is: the pointer's word, unless its own checkpoint says otherwise."""
        manifests = self._manifests()
        if pointer := self._pointer():
            folder = self.root / pointer.path
            intact = folder in manifests and sha256_of(folder / MANIFEST) == pointer.manifest_sha256
            return manifests[folder].run_id if intact else pointer.run_id
        run_ids = {manifest.run_id for manifest in manifests.values()}
        if len(run_ids) > 1:
            raise CheckpointError(
                f"{self.root} has checkpoints of {len(run_ids)} runs, and no readable {POINTER} to choose by.",
                "Give the checkpoint to continue from to --resume, with a new --out.",
            )
        return next(iter(run_ids), None)

    def commit(self, write: Callable[[Path], Manifest]) -> Verified:
        """Have `write` fill a folder, and make that the run's checkpoint. On any failure the old one stands."""
        with aside(self.root / CHECKPOINTS) as partial:
            partial.mkdir()
            draft = write(partial)
            files = {path.relative_to(partial).as_posix(): FileEntry.of(path) for path in files_under(partial)}
            manifest = draft.model_copy(update={"files": files, "generation": self._next_generation()})
            (partial / MANIFEST).write_bytes(manifest.to_bytes())
            folder = self._unused_folder(manifest.step)
            move_into_place(partial, folder)
        verified = verify(folder)
        self._point_to(verified, manifest.generation)
        return verified

    def retreat(self, run_id: str, last_good_step: int) -> Verified | None:
        """Point to the newest intact checkpoint up to `last_good_step`, if there is one."""
        own = self._of_run(run_id)
        for folder, manifest in own.items():
            if manifest.step <= last_good_step and folder not in self._unfit:
                with suppress(DamageError):
                    verified = verify(folder)
                    self._unfit |= {later for later in own if own[later].step > manifest.step}
                    self._current = None
                    self._point_to(verified, self._next_generation())
                    return verified
        return None

    def prune(self, verified: Verified, retention: Retention) -> None:
        """Delete what `verified` makes redundant. Nothing else deletes a checkpoint, or anything of another run."""
        own = self._of_run(verified.manifest.run_id)
        fit = {folder: manifest for folder, manifest in own.items() if folder not in self._unfit}
        for folder in own.keys() - retention.survivors(fit) - {verified.folder}:
            discard(folder)
        drop_segments(self.root, needed={name for manifest in self._manifests().values() for name in manifest.metrics})

    def stored_bytes(self, run_id: str) -> int:
        return sum(entry.size for manifest in self._of_run(run_id).values() for entry in manifest.files.values())

    def _candidates(self) -> Iterator[tuple[Path, str | None]]:
        """Folders to try, best first, each with the hash that its manifest must have, where that is known."""
        pointer = self._pointer()
        if pointer is None:
            log.warning("%s is missing or damaged, so the newest intact checkpoint is used.", self.root / POINTER)
        named = [reference for reference in (pointer, pointer and pointer.previous) if reference]
        hashes = {self.root / reference.path: reference.manifest_sha256 for reference in named}
        yield from hashes.items()
        for folder, manifest in self._of_run(self.run_id()).items():
            if folder not in hashes and (pointer is None or manifest.step <= pointer.step):
                yield folder, None

    def _point_to(self, verified: Verified, generation: int) -> None:
        pointer = Pointer(
            **self._reference(verified).model_dump(),
            run_id=verified.manifest.run_id,
            writer_id=self._writer_id,
            generation=generation,
            previous=self._current and self._reference(self._current),
        )
        write_atomically(self.root / POINTER, pointer.to_bytes())
        if self._pointer() != pointer:
            raise DamageError(f"{POINTER} does not read back as it was written")
        self._current = verified

    def _reference(self, verified: Verified) -> Reference:
        path = verified.folder.relative_to(self.root).as_posix()
        return Reference(step=verified.manifest.step, path=path, manifest_sha256=verified.manifest_sha256)

    def _pointer(self) -> Pointer | None:
        try:
            return Pointer.read(self.root / POINTER)
        except DamageError:
            return None

    def _next_generation(self) -> int:
        records = [*self._manifests().values(), self._pointer()]
        return 1 + max((record.generation for record in records if record), default=0)

    def _unused_folder(self, step: int) -> Path:
        """A redone step gets a new folder: the old one may be all that the pointer has."""
        names = itertools.chain([f"step-{step:08d}"], (f"step-{step:08d}-{n}" for n in itertools.count(2)))
        return next(path for name in names if not (path := self.root / CHECKPOINTS / name).exists())

    def _folders(self) -> list[Path]:
        return [path for path in (self.root / CHECKPOINTS).glob("step-*") if _FOLDER_NAME.fullmatch(path.name)]

    def _manifests(self) -> dict[Path, Manifest]:
        """Those that can be read, newest first."""
        manifests = {}
        for folder in self._folders():
            with suppress(DamageError, CheckpointError):
                manifests[folder] = Manifest.read(folder / MANIFEST)
        return dict(sorted(manifests.items(), key=lambda item: -item[1].generation))

    def _of_run(self, run_id: str | None) -> dict[Path, Manifest]:
        return {folder: manifest for folder, manifest in self._manifests().items() if manifest.run_id == run_id}
