"""Finding, restoring, saving and pruning a run's checkpoints, on the disk and on the Hub.

All ranks make the same calls. Each writes and reads tensors for itself where it sees the folder, and the lead does all
the rest. A save is written by threads, from snapshots, where host memory has room for them. It is *proven* once a
healthy step has followed it. Only then is it uploaded, and only then are older ones pruned.
"""

import errno
import logging
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from torch import Tensor

from plimsoll.checkpoint.log_probs import REFERENCE, write_log_probs
from plimsoll.checkpoint.state import Checkpoint, Records, Scaler, StoredSettings, TrainState
from plimsoll.checkpoint.tensors import StoredTensors, Written, listing, state_name, weight_names
from plimsoll.checkpoint.trial import TextTrial
from plimsoll.config.resolve import run_folder, storable
from plimsoll.config.settings import Settings
from plimsoll.config.units import FP32_BYTES, counted
from plimsoll.console import announce
from plimsoll.data.sampling.steps import Cursor
from plimsoll.engine.base import Engine, WeightSource
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import CheckpointError
from plimsoll.storage.files import DamageError
from plimsoll.store.catalogue import Manifest, NoneIntactError, Verified
from plimsoll.store.layout import CHECKPOINTS, POINTER, TRIAL
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog, last_launch, record_event
from plimsoll.store.mirror import HubMirror
from plimsoll.store.outputs import make_way, require_no_foreign_files
from plimsoll.store.remote import HubStore
from plimsoll.store.retention import Retention
from plimsoll.store.space import require_disk_space
from plimsoll.training.continuing import earlier_checkpoint
from plimsoll.training.launches import place_of
from plimsoll.training.recording import TrialRecorder
from plimsoll.training.saving import Staging
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

# Until a save has been timed: a slow disk, written and then read twice.
_ASSUMED_BYTES_PER_SECOND = 50e6


@dataclass(frozen=True)
class _InBackground:
    staging: Staging
    writing: Future[Written]


class Checkpointer:
    place: dict[str, Any]
    """Set by `claimed`."""
    recorder: TrialRecorder
    _spec: RunSpec
    _n_bytes: int
    """All are set by `begin`: the spec depends on what `find` finds."""

    def __init__(self, given: Settings, ranks: Ranks) -> None:
        self.folder, self._ranks = run_folder(given), ranks
        self.store, self._metrics = LocalStore(self.folder), MetricsLog(self.folder)
        self.mirror = None
        if given.hub_repo is not None and ranks.is_lead and not given.probe_only:
            hub = HubStore(given.hub_repo, given.hub_patience, given.hub_verify, given.public)
            self.mirror = HubMirror(self.store, hub)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="plimsoll-save")
        self._saved_step: int | None = None
        self._save_is_owed = False
        self._step_began: Cursor | None = None
        self._told: set[str] = set()
        self._reading = ExitStack()
        self._background: _InBackground | None = None
        # The rest is known to the lead alone.
        self.newest: Verified | None = None
        self.has_unproven_save = False
        self._in_flight: Future[None] | None = None
        self._save_seconds: float | None = None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the folder's only writer."""
        with ExitStack() as stack:
            self._ranks.on_lead(lambda: stack.enter_context(self.store.claimed()))
            stack.callback(self._reading.close)
            # Before a download brings the events of other folders.
            self.place = self._ranks.on_lead(lambda: place_of(self.folder))
            if self.mirror is not None:
                stack.callback(self.mirror.close)
            yield

    def find(self, resume: str, prefers_own: bool = False) -> Checkpoint | None:
        """The one to go on from, by --resume. `None` means a confirmed absence, and never damage."""

        def on_lead() -> Checkpoint | None:
            # Where its own are all damaged, the one that is named is the way out.
            with suppress(NoneIntactError):
                if prefers_own:
                    return self._find("auto")
            return self._find(resume)

        return self._ranks.on_lead(on_lead)

    def find_earlier(self, given: Settings) -> Checkpoint:
        """The one that --continue-from names. If that is on the Hub, a copy lasts until `take_optimizer_of`."""

        def on_lead() -> Checkpoint:
            with self.explaining_faults(f"read {given.continue_from} for the run"):
                return self._reading.enter_context(earlier_checkpoint(str(given.continue_from), self.folder))

        return self._ranks.on_lead(on_lead)

    def restore(self, checkpoint: Checkpoint, engine: Engine, has_weights: bool = False) -> TrainState:
        """Put the engine and metrics.jsonl back to a checkpoint, for a resume or a rollback.

        A resume `has_weights` already, from `weights_of`, because the checks before step 1 run on them.
        """
        if not has_weights:
            engine.load_weights(self.weights_of(checkpoint, self._spec.blueprint.shapes))
        self.take_optimizer_of(checkpoint, engine)
        self._go_on_from(checkpoint)
        records = checkpoint.records
        return TrainState(records.cursor, records.progress.model_copy(), checkpoint.files.manifest.val_loss)

    def take_optimizer_of(self, checkpoint: Checkpoint, engine: Engine) -> None:
        """Its state, and the loss scale. It is the last that is read of a checkpoint."""
        stored = StoredTensors(checkpoint.files.folder, checkpoint.files.manifest)
        read = self._reader(stored)
        engine.load_optimizer_state(
            lambda name: ((key, read(state_name(name, key))) for key in stored.state_keys(name))
        )
        self._reading.close()
        engine.load_scaler(checkpoint.records.scaler)

    def weights_of(self, checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> WeightSource:
        """Raises unless they have these shapes."""
        stored = StoredTensors(checkpoint.files.folder, checkpoint.files.manifest)
        self._ranks.on_lead(lambda: stored.check_shapes(shapes))
        return self._reader(stored)

    def require_space(self, spec: RunSpec, n_bytes: int) -> None:
        """A new checkpoint is whole before an old one goes, so the disk holds one more than are kept."""
        settings, total = spec.settings, spec.schedule.total_steps
        milestones = total // settings.milestone_steps if settings.milestone_steps else 0
        final_bytes = FP32_BYTES * spec.blueprint.n_stored + (0 if settings.lora_rank else spec.blueprint.tower_bytes)

        def at_once(others: int) -> int:
            return min(others + settings.keep_best, total) + 1

        def on_lead() -> None:
            # One that is on its way to the Hub stays, however many newer ones there are.
            here = settings.keep + (0 if settings.prune else milestones) + bool(settings.hub_repo)
            require_disk_space(self.store, spec.run_id, n_bytes, at_once(here), final_bytes)
            if self.mirror is not None:
                there = Retention.of(settings, on_hub=True).keep + milestones
                self.mirror.check_quota(at_once(there) * n_bytes + final_bytes)

        self._ranks.on_lead(on_lead)

    def start_afresh(self) -> None:
        def on_lead() -> None:
            with self.explaining_faults("prepare the folder"):
                make_way(self.store)
                self._metrics.rewind(0, {}, self.folder)

        self._ranks.on_lead(on_lead)

    def begin(self, spec: RunSpec, n_bytes: int, stored: Checkpoint | None) -> None:
        """Before the first save, of about `n_bytes`."""
        self._spec, self._n_bytes, settings = spec, n_bytes, spec.settings
        self.recorder = TrialRecorder(spec)

        def on_lead() -> None:
            with self.explaining_faults("prepare the folder"):
                self.store.begin()
                if stored and stored.is_named and settings.keep_best:
                    self.store.bring_best(LocalStore(_run_of(stored)), stored.files.manifest)
                if self.mirror is not None:
                    retention = Retention.of(settings, on_hub=True)
                    pointed = stored.files if stored and not stored.is_named else None
                    self.mirror.begin(pointed, retention, settings.push_every_steps or 1, settings.prune)

        self._ranks.on_lead(on_lead)

    def save_if_due(self, engine: Engine, state: TrainState, step_seconds: float, has_unproven_save: bool) -> None:
        """The last two are the lead's, so that all ranks come to one decision."""
        settings, progress, step = self._spec.settings, state.progress, state.cursor.step
        period = settings.save_every_sec
        by_clock = progress.seconds // period > (progress.seconds - step_seconds) // period
        by_steps = _is_multiple(step, settings.save_every_steps) or _is_multiple(step, settings.milestone_steps)
        by_epochs = self._epoch_periods(state.cursor) > self._epoch_periods(self._step_began)
        self._step_began = state.cursor
        is_best = settings.keep_best and progress.best_step == step
        is_due = self._save_is_owed or by_clock or by_steps or by_epochs or is_best
        # Nothing is pruned while the run is in trouble, so further saves wait, or they would fill the disk.
        self._save_is_owed = is_due and has_unproven_save and progress.health.trouble is not None
        if is_due and not self._save_is_owed:
            self.save(engine, state, in_background=True)

    def save(self, engine: Engine, state: TrainState, in_background: bool = False) -> None:
        progress = state.progress.model_copy(update={"save_seconds": self._save_seconds})
        settings = StoredSettings(settings=storable(self._spec.settings))
        records = Records(settings, state.cursor, progress, engine.scaler or Scaler())
        self._settle()
        self._ranks.on_lead(lambda: self.poll(progress.health.trouble is None))
        started, trial = time.monotonic(), self._ranks.each(lambda: self.recorder.record(engine))
        draft = self._ranks.on_lead(lambda: self._draft(records, state.val_loss))
        self.has_unproven_save = self._ranks.is_lead
        with ExitStack() as stack:
            staging = stack.enter_context(closing(self._staging(engine)))
            staging.meet(self.folder / CHECKPOINTS)
            self._tell_of_detour("Saves", staging.can_write.count(False), f"cannot write to its {self.folder}")
            commit = partial(self._commit, staging, draft, records, trial, started)
            if in_background and staging.has_room_for_snapshots():
                writing = self._thread.submit(staging.write_and_report, staging.snapshot())
                self._background = _InBackground(staging, writing)
                if self._ranks.is_lead:
                    self._in_flight = self._thread.submit(lambda: commit(staging.await_reports(writing.result())))
                stack.pop_all()
            else:
                parts = staging.write_now()
                self._ranks.on_lead(lambda: commit(parts))
        self._saved_step = state.cursor.step

    def poll(self, is_healthy: bool) -> None:
        """Not collective. Raise what went wrong in the background, and act on a save that is now proven."""
        if self._background is not None and self._background.writing.done():
            self._background.writing.result()
        if self._in_flight is not None and self._in_flight.done():
            in_flight, self._in_flight = self._in_flight, None
            in_flight.result()
        if self._in_flight is not None:
            return
        with self.explaining_faults("prune checkpoints"):
            if self.mirror is not None:
                self.mirror.poll()
            if is_healthy and self.has_unproven_save and self.newest is not None:
                if self.mirror is not None:
                    self.mirror.offer(self.newest)
                self._prune(self.newest)
                self.has_unproven_save = False

    def point_back(self, last_good_step: int) -> Checkpoint | None:
        """Move the pointer to the newest checkpoint that is no later than that step, if there is one."""

        def on_lead() -> Checkpoint | None:
            self.poll(is_healthy=False)
            with self.explaining_faults(f"update {POINTER}"):
                good = (self.mirror or self.store).roll_back(self._spec.run_id, last_good_step)
                if good is None and (pointer := self.store.pointer()):
                    # It may be from before the first bad step, and then nothing in it shows that.
                    record_event(self.folder, "diverge", pointer.step, manifest_sha256=pointer.manifest_sha256)
                self.newest = good or self.newest
                return Checkpoint(good, Records.read(good.folder)) if good else None

        self._settle()
        return self._ranks.on_lead(on_lead)

    def finish(self, engine: Engine, state: TrainState) -> None:
        """End the launch on a checkpoint of `state` that is verified, on the Hub too."""
        if self._saved_step != state.cursor.step:
            self.save(engine, state)
        self._settle()
        self._ranks.on_lead(lambda: self._upload_and_prune(is_healthy=state.progress.health.trouble is None))

    def finish_again(self, spec: RunSpec, checkpoint: Checkpoint) -> None:
        """The launch that completed the run may have died before it had uploaded or pruned."""
        self._go_on_from(checkpoint)
        self.begin(spec, checkpoint.files.manifest.size, checkpoint)
        before, repo = self._ranks.on_lead(lambda: last_launch(self.folder)), spec.settings.hub_repo
        is_elsewhere = repo is not None and before.get("inode") != self.place["inode"]
        if is_elsewhere or (before.get("settings") or {}).get("hub_repo") != repo:
            # The next launch inherits the repo from this line.
            facts = before | self.place | {"settings": storable(spec.settings)}
            self.record_event("start", checkpoint.records.cursor.step, **facts)
        self._ranks.on_lead(
            lambda: self._upload_and_prune(is_healthy=checkpoint.records.progress.health.trouble is None)
        )

    def stop_saving(self) -> None:
        """Also on the way out of a failure, a save that has begun is worth finishing."""
        with ExitStack() as stack:
            if self._background is not None:
                stack.enter_context(closing(self._background.staging)).abandon()
            self._thread.shutdown()

    def seconds_to_finish(self) -> float:
        """If `finish` began now. It may have to wait for the save in flight. Only the lead knows."""
        if not self._ranks.is_lead:
            return 0.0
        seconds = self._save_seconds or self._n_bytes / _ASSUMED_BYTES_PER_SECOND
        uploading = self.mirror.seconds_to_upload(self._n_bytes) if self.mirror else 0.0
        return (seconds if self._in_flight is None else 2 * seconds) + uploading

    def verified_steps(self) -> dict[str, int | None]:
        saved = self.newest.manifest.step if self.newest else None
        return {"saved": saved, "pushed": self.mirror.pushed_step if self.mirror else None}

    def record_event(self, event: Literal["start", "rollback"], step: int, **facts: object) -> None:
        self._ranks.on_lead(lambda: record_event(self.folder, event, step, **facts))

    @contextmanager
    def explaining_faults(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, DamageError) as error:
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
            raise CheckpointError(
                f"Cannot {action} in {self.folder}: {error}. Checkpoints from before are untouched.",
                f"{'Free some space' if is_full else 'Check the disk'}, and run the same command again.",
            ) from None

    def _epoch_periods(self, cursor: Cursor | None) -> int:
        """How often --save-every-epochs has gone by. Rounded first, since 0.3 / 0.1 is less than 3."""
        period = self._spec.settings.save_every_epochs
        return math.floor(round(self._spec.data.steps.epochs_at(cursor) / period, 9)) if period and cursor else 0

    def _find(self, resume: str) -> Checkpoint | None:
        with self.explaining_faults("read a checkpoint"):
            if resume != "never" and not self.store.catalogue().holds_a_run:
                require_no_foreign_files(self.store)
            if resume == "auto":
                files = (self.mirror or self.store).newest()
            else:
                files = None if resume == "never" else self.store.named(Path(resume).expanduser())
                if self.mirror is not None:
                    self.mirror.admit(files.manifest.run_id if files else None)
            return Checkpoint(files, Records.read(files.folder), is_named=resume != "auto") if files else None

    def _reader(self, stored: StoredTensors) -> WeightSource:
        """Unless all ranks see the files that the lead has verified, it reads each tensor and passes it on."""

        def read(name: str) -> Tensor:
            with self.explaining_faults("read a checkpoint"):
                return stored.read(name)

        self._reading.callback(stored.close)
        leads, *others = self._ranks.together(stored.identity)
        apart = sum(each != leads for each in others)
        self._tell_of_detour("Loading", apart, "cannot see its checkpoint")
        obtain = self._ranks.from_lead if apart else self._ranks.each
        return lambda name: obtain(lambda: read(name))

    def _go_on_from(self, checkpoint: Checkpoint) -> None:
        manifest, home = checkpoint.files.manifest, _run_of(checkpoint)
        self.newest, self._saved_step, self._step_began = checkpoint.files, manifest.step, checkpoint.records.cursor
        self._save_seconds = self._save_seconds or checkpoint.records.progress.save_seconds

        def on_lead() -> None:
            with self.explaining_faults("prepare the folder"):
                self._metrics.rewind(manifest.step, manifest.metrics, home)

        self._ranks.on_lead(on_lead)

    def _staging(self, engine: Engine) -> Staging:
        part = "" if self._ranks.is_lead else f"rank {self._ranks.rank}'s part of "
        explained = partial(self.explaining_faults, f"write {part}a checkpoint")
        return Staging(engine, self._spec.blueprint.buffer_names, explained)

    def _tell_of_detour(self, topic: str, ranks: int, cause: str) -> None:
        if ranks and topic not in self._told:
            announce(topic, f"through the first rank, because {counted(ranks, 'other rank')} {cause}")
            self._told.add(topic)

    def _settle(self) -> None:
        """Wait for the save in the background, if there is one. A fault on any rank is raised on all."""
        if (background := self._background) is not None:
            background.staging.tell(self._ranks.together(background.writing.result))
            self._ranks.on_lead(lambda: self._in_flight and self._in_flight.result())
            self._background = self._in_flight = None

    def _draft(self, records: Records, val_loss: float | None) -> Manifest:
        with self.explaining_faults("write a checkpoint"):
            segments = self._metrics.seal()
        return Manifest(
            run_id=self._spec.run_id,
            step=records.cursor.step,
            val_loss=val_loss,
            validation_sha=records.progress.validation_sha,
            milestone=_is_multiple(records.cursor.step, self._spec.settings.milestone_steps),
            metrics=segments,
        )

    def _commit(
        self,
        staging: Staging,
        draft: Manifest,
        records: Records,
        trial: TextTrial | None,
        started: float,
        parts: list[Written],
    ) -> None:
        """On the lead, and perhaps on the thread, so it runs no collective."""

        def write(folder: Path) -> Manifest:
            manifest = listing(draft, parts)
            if absent := self._spec.blueprint.shapes.keys() - weight_names(manifest):
                raise DamageError(f"no rank has written {min(absent)}")
            for name in manifest.files:
                (staging.folder / name).rename(folder / name)
            staging.close()
            records.write(folder)
            if trial is not None:
                (folder / TRIAL).write_bytes(trial.to_bytes())
            if self._spec.reference:
                write_log_probs(self._spec.reference, folder / REFERENCE)
            self._spec.model_files.write(folder)
            return manifest

        with self.explaining_faults("write a checkpoint"):
            self.newest = self.store.commit(write)
        record_event(self.folder, "checkpoint", draft.step)
        self._save_seconds = time.monotonic() - started

    def _upload_and_prune(self, is_healthy: bool) -> None:
        self.poll(is_healthy=False)
        assert self.newest is not None
        with self.explaining_faults("finish a checkpoint"):
            if self.mirror is not None:
                self.mirror.upload_now(self.newest, is_healthy)
            if is_healthy:
                self._prune(self.newest)

    def _prune(self, proof: Verified) -> None:
        self.store.prune(proof, Retention.of(self._spec.settings), spare=self.mirror.pending() if self.mirror else ())


def _run_of(checkpoint: Checkpoint) -> Path:
    return checkpoint.files.folder.absolute().parent.parent


def _is_multiple(step: int, cadence: int | None) -> bool:
    return cadence is not None and step > 0 and step % cadence == 0
