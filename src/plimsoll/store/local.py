"""A run's checkpoints on a local disk: write aside, sync, rename, verify, point, read back, prune."""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from plimsoll.errors import CheckpointError, InputError
from plimsoll.storage.files import (
    DamageError,
    FileEntry,
    aside,
    files_under,
    move_into_place,
    read_small,
    sweep,
    write_atomically,
)
from plimsoll.storage.locks import locked
from plimsoll.store.base import Store
from plimsoll.store.catalogue import (
    Catalogue,
    GoneError,
    Manifest,
    Pointer,
    Reference,
    Stored,
    Verified,
    VerifiedOnHub,
    first_intact,
    unused_path,
    verify,
)
from plimsoll.store.deletion import delete_checkpoint, delete_segments
from plimsoll.store.layout import (
    CHECKPOINT_PATH,
    CHECKPOINTS,
    EVENTS,
    MANIFEST,
    METRICS,
    OWNER,
    POINTER,
    SEGMENT_PATH,
    SEGMENTS,
)
from plimsoll.store.logs import read_events
from plimsoll.store.retention import Retention, best_by_validation_set

log = logging.getLogger(__name__)

# The workers of a run that was just killed may take a moment to be gone.
_LOCK_WAIT_SECONDS = 2


class LocalStore(Store[Verified]):
    PLACE = "disk"

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self.root = root
        self.generation_elsewhere = 0
        """The highest that another copy of the run has used. The next one here is above it."""
        self._current: Verified | None = None
        self._generation_here: int | None = None
        self._by_name: dict[str, Stored] = {}
        """Each manifest is read once, so that a save costs the same beside any number of them."""
        self._has_pruned = False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the folder's only writer."""
        with ExitStack() as stack:
            try:
                self.root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.root / ".lock", _LOCK_WAIT_SECONDS))
            except TimeoutError:
                raise InputError(
                    f"Another run is using {self.root}.", "Stop that one, or give another --out."
                ) from None
            except OSError as error:
                raise InputError(f"Cannot write to {self.root}: {error.strerror}.", "Give another --out.") from None
            for folder in (self.root, self.root / CHECKPOINTS, self.root / SEGMENTS):
                if folder.is_symlink() and not folder.exists():
                    raise InputError(
                        f"{folder} is a link to {folder.readlink()}, which does not exist.",
                        "Mount or create that, or remove the link.",
                    )
                if folder != self.root and folder.is_symlink():
                    _claim_linked(folder)
                sweep(folder)
            self._require_own_pointer()
            events = (self.root / EVENTS).resolve()
            # After `cp -al`, a line would be appended in the other folder too.
            if events.is_file() and events.stat().st_nlink > 1:
                write_atomically(events, events.read_bytes())
            yield

    def catalogue(self) -> Catalogue:
        names = _names_in(self.root / CHECKPOINTS)
        holds_a_run = (self.root / POINTER).exists() and not self._has_foreign_pointer()
        known = {name: each for name, each in self._by_name.items() if name in names}
        for name in sorted(names - known.keys()):
            if CHECKPOINT_PATH.fullmatch(path := f"{CHECKPOINTS}/{name}") and (self.root / path / MANIFEST).exists():
                holds_a_run = True
                with suppress(DamageError, CheckpointError):
                    known[name] = Stored.parse(path, read_small(self.root / path / MANIFEST))
        self._by_name = known
        checkpoints = sorted(known.values(), key=lambda each: -each.manifest.generation)
        return Catalogue(self.name, holds_a_run or bool(known), self.pointer(), checkpoints)

    def _has_foreign_pointer(self) -> bool:
        """A pointer that is only damaged has a run's other files beside it."""
        has_a_run = any((self.root / name).exists() for name in (CHECKPOINTS, EVENTS))
        return (self.root / POINTER).exists() and not has_a_run and self.pointer() is None

    def _require_own_pointer(self) -> None:
        if self._has_foreign_pointer():
            raise InputError(
                f"{self.root} holds no run, but has {POINTER}, which a run would overwrite.", "Give another --out."
            )

    def pointer(self) -> Pointer | None:
        try:
            return Pointer.read(self.root / POINTER)
        except DamageError:
            return None

    def read(self, path: str) -> bytes | None:
        return read_small(self.root / path) if (self.root / path).exists() else None

    def copy(self, path: str, entry: FileEntry, to: Path) -> None:
        if not (self.root / path).is_file():
            raise DamageError(f"{path} is missing")
        to.parent.mkdir(parents=True, exist_ok=True)
        entry.check(Path(shutil.copyfile(self.root / path, to)))

    def metric_lines(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), (self.root / METRICS).open("rb") as lines:
            yield from lines

    def verify(self, reference: Reference) -> Verified:
        if not (self.root / reference.path).exists():
            handed_over = (each for each in read_events(self.root, "prune") if each.get("reason") == "handed over")
            if any(each.get("manifest_sha256") == reference.manifest_sha256 for each in handed_over):
                raise GoneError("--prune has left it on the Hub only")
            raise GoneError("its folder is missing")
        return verify(self.root / reference.path, reference.manifest_sha256)

    def newest(self) -> Verified | None:
        """The checkpoint to continue from. `None` means that the run has none, never that they are all damaged."""
        catalogue = self.catalogue()
        if not catalogue.holds_a_run:
            return None
        return first_intact(catalogue.candidates(), lambda each: self.continue_from(each.reference), self.name)

    def named(self, path: Path) -> Verified:
        """The checkpoint that --resume names, here or elsewhere, by its own folder or by its run's."""
        try:
            checkpoint = verify(path) if (path / MANIFEST).exists() else LocalStore(path).newest()
        except DamageError as error:
            raise CheckpointError(f"The checkpoint {path} is damaged: {error}.", "Give --resume another.") from None
        if checkpoint is None:
            raise CheckpointError(
                f"There is no checkpoint at {path}.",
                "Give --resume a checkpoint, a run's folder, `auto` or `never`. A run on the Hub goes to --hub-repo.",
            )
        here = self.catalogue()
        if here.run_id() not in (None, checkpoint.manifest.run_id):
            raise CheckpointError(f"{self.root} holds another run than {path} does.", "Give a new --out.")
        if here.pointer and here.pointer.step > checkpoint.manifest.step:
            steps = (here.pointer.step, checkpoint.manifest.step)
            log.warning(
                "%s is at step %d, and goes back to step %d. Without --resume it would go on.", self.root, *steps
            )
        return checkpoint

    def continue_from(self, reference: Reference) -> Verified:
        try:
            self._current = self.verify(reference)
        except DamageError:
            self.give_up([reference.path], "damaged")
            raise
        return self._current

    def begin(self) -> None:
        """Before a launch's first save."""
        catalogue = self.catalogue()
        self.give_up(catalogue.abandoned())
        self.remember_unfit(self.root, catalogue.checkpoints)

    def commit(self, write: Callable[[Path], Manifest]) -> Verified:
        """Have `write` fill a folder, and make that the run's checkpoint. On any failure the old one stands.

        The manifest that it gives lists the files that were hashed, synced and read back already, by their writers.
        """
        with aside(self.root / CHECKPOINTS) as partial:
            partial.mkdir()
            draft = write(partial)
            paths = {path.relative_to(partial).as_posix(): path for path in files_under(partial)}
            files = {name: draft.files.get(name) or FileEntry.of(path) for name, path in paths.items()}
            # It rises by the steps done, so that of two copies the newer is the one with more work in it, and not the
            # one that was saved more often.
            steps = draft.step - (self._current.manifest.step if self._current else 0)
            manifest = draft.model_copy(update={"files": files, "generation": self._generation() + max(1, steps)})
            manifest.require_whole()
            (partial / MANIFEST).write_bytes(manifest.to_bytes())
            return self._point_to(self._install(partial, manifest.step, read_back=draft.files), manifest.generation)

    def adopt(self, source: Store[Any], reference: Reference, generation: int) -> Verified:
        """Copy a checkpoint from another store, with its metrics, and make it the run's."""
        generation = max(generation, self.catalogue().generation + 1)
        return self._point_to(self._copy_from(source, reference), generation)

    def bring_best(self, source: Store[Any], of: Manifest) -> None:
        """Copy the earlier checkpoint that `of` has for its best, if `source` still has it."""
        earlier = {each.path: each for each in source.catalogue().of_run(of.run_id) if each.manifest.step < of.step}
        manifests = {path: each.manifest for path, each in earlier.items()} | {"": of}
        best = earlier.get(best_by_validation_set(manifests).get(of.validation_sha, ""))
        if best is not None and self.catalogue().find(best.manifest_sha256) is None:
            try:
                self._copy_from(source, best.reference)
            except DamageError as error:
                log.warning("The best checkpoint, %s/%s, is damaged: %s.", source.name, best.path, error)

    def roll_back(self, run_id: str, last_good_step: int) -> Verified | None:
        """Point to the newest intact checkpoint up to that step, if there is one, and give up those after it."""
        for stored in self.fit(run_id):
            if stored.manifest.step <= last_good_step:
                with suppress(DamageError):
                    good, own = self.verify(stored.reference), self.catalogue().of_run(run_id)
                    self.give_up(each.path for each in own if each.manifest.step > good.manifest.step)
                    self.remember_unfit(self.root, own)
                    self._current = None
                    return self._point_to(good, self._generation() + 1)
        return None

    def fit(self, run_id: str) -> list[Stored]:
        return [each for each in self.catalogue().of_run(run_id) if each.path not in self._unfit]

    def prune(self, proof: Verified, retention: Retention, spare: Collection[str] = ()) -> list[Stored]:
        """`spare` holds manifests' hashes."""
        if self._has_pruned and not self._unfit and len(self._by_name) <= retention.keep:
            return []
        redundant = self._redundant(self.catalogue().of_run(proof.manifest.run_id), retention)
        return self._delete(redundant, {proof.manifest_sha256, *spare}, proof.manifest, "superseded")

    def hand_over(self, proof: VerifiedOnHub, spare: Collection[str]) -> list[Stored]:
        """Delete the local copy of what the Hub now holds, and everything older."""
        own = self.catalogue().of_run(proof.manifest.run_id)
        older = [each for each in own if each.manifest.generation <= proof.manifest.generation]
        return self._delete(older, spare, proof.manifest, "handed over")

    def _delete(self, doomed: list[Stored], spare: Collection[str], current: Manifest, reason: str) -> list[Stored]:
        deleted = []
        for each in doomed:
            if each.manifest_sha256 not in spare and delete_checkpoint(self.root, each):
                self._record(self.root, "prune", each, self._unfit.pop(each.path, reason))
                self._by_name.pop(Path(each.path).name, None)
                deleted.append(each)
        self._delete_segments({name for each in deleted for name in each.manifest.metrics}, current)
        return deleted

    def _delete_segments(self, names: set[str], current: Manifest) -> None:
        """Those of `names` that no checkpoint needs, and the first time also what a killed launch has left."""
        if not self._has_pruned:
            there = (f"{SEGMENTS}/{name}" for name in _names_in(self.root / SEGMENTS))
            names, self._has_pruned = names | set(filter(SEGMENT_PATH.fullmatch, there)), True
        if names := names - current.metrics.keys():
            delete_segments(self.root, names.difference(*(each.manifest.metrics for each in self._by_name.values())))

    def _copy_from(self, source: Store[Any], reference: Reference) -> Verified:
        manifest = source.stored(reference).manifest
        with aside(self.root / CHECKPOINTS) as partial:
            for name, entry in manifest.files.items():
                source.copy(f"{reference.path}/{name}", entry, partial / name)
            (partial / MANIFEST).write_bytes(source.read(f"{reference.path}/{MANIFEST}") or b"")
            for name, entry in manifest.metrics.items():
                # Lost history is reported when the log is rebuilt. It is no reason to refuse good weights.
                with suppress(DamageError), aside(self.root / SEGMENTS) as segment:
                    source.copy(name, entry, segment)
                    move_into_place(segment, self.root / name)
            return self._install(partial, manifest.step, reference.manifest_sha256)

    def _install(
        self, finished: Path, step: int, manifest_sha256: str | None = None, read_back: Collection[str] = ()
    ) -> Verified:
        path = unused_path(step, lambda path: os.path.lexists(self.root / path))
        move_into_place(finished, self.root / path)
        self._unfit.pop(path, None)
        verified = verify(self.root / path, manifest_sha256, read_back)
        self._by_name[verified.folder.name] = self._stored(verified)
        return verified

    def _point_to(self, verified: Verified, generation: int) -> Verified:
        previous = self._stored(self._current).reference if self._current else None
        pointer = self._pointer_to(self._stored(verified), generation, previous)
        write_atomically(self.root / POINTER, pointer.to_bytes())
        if self.pointer() != pointer:
            raise DamageError(f"{POINTER} does not read back as it was written")
        self._current, self._generation_here = verified, generation
        return verified

    def _stored(self, verified: Verified) -> Stored:
        return Stored(self._path_of(verified.folder), verified.manifest, verified.manifest_sha256)

    def _path_of(self, folder: Path) -> str:
        return folder.relative_to(self.root).as_posix()

    def _generation(self) -> int:
        return max(self._generation_here or self.catalogue().generation, self.generation_elsewhere)


def _claim_linked(link: Path) -> None:
    """`cp -r` of a run copies the link, and each of the two would then prune what the other needs."""
    root, record = link.parent.resolve(), link / OWNER
    owner = Path(os.fsdecode(read_small(record))) if record.exists() else None
    if owner is not None and (owner / link.name).resolve() == link.resolve():
        if owner.exists() and not owner.samefile(root):
            raise InputError(
                f"{link} leads to {link.resolve()}, which the run in {owner} uses. Each would prune the other's files.",
                "Link it to a folder of its own. To copy a run with what its links lead to, use `cp -rL`.",
            )
        return
    try:
        write_atomically(record, bytes(root))
    except OSError as error:
        raise InputError(f"Cannot write to {link}: {error.strerror}.", "Link it to another folder.") from None


def _names_in(folder: Path) -> set[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return set(os.listdir(folder))  # noqa: PTH208 (a Path for each of thousands of names is slow)
    return set()
