"""A run's copy on the Hub: which copy a resume takes, and what is uploaded when."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from plimsoll.errors import CheckpointError
from plimsoll.hub.pace import Pace
from plimsoll.hub.repo import without_progress_bars
from plimsoll.hub.retries import HubError
from plimsoll.storage.files import DamageError, write_atomically
from plimsoll.store.catalogue import Candidate, Catalogue, Verified, VerifiedOnHub, first_intact
from plimsoll.store.final import push_final
from plimsoll.store.layout import EVENTS, PROBE
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import record_event
from plimsoll.store.remote import COMMITS_PER_PUSH, HubStore
from plimsoll.store.retention import Retention

log = logging.getLogger(__name__)

# Until a push has been timed. It covers the way up and the way back.
_ASSUMED_BYTES_PER_SECOND = 10e6
_FOR_REPORTS = (EVENTS, PROBE)


@dataclass(frozen=True)
class PendingUpload:
    checkpoint: Verified
    generation: int
    is_proven: bool
    """Its weights are known to be good, so it may make others redundant."""


class Uploader:
    """A thread that uploads while training goes on. It runs no collective, and changes no checkpoint here.

    Uploads wait for their turn in the `pace`, unless somebody waits for them.
    """

    def __init__(self, push: Callable[[Sequence[PendingUpload]], None], keep_best: bool, pace: Pace) -> None:
        self._push, self._pace = push, pace
        self._milestones_and_best = Retention(0, keep_best)
        self._lock = threading.Lock()
        self._waiting: list[PendingUpload] = []
        self._current: list[PendingUpload] = []
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._is_awaited = self._has_held_back = False

    @property
    def pending(self) -> list[Verified]:
        with self._lock:
            return [each.checkpoint for each in (*self._current, *self._waiting)]

    def submit(self, upload: PendingUpload) -> None:
        """It takes the place of those that still wait, but for milestones and the best."""
        self._raise_if_fatal()
        with self._lock:
            kept = self._worth_pushing([*self._waiting, upload])
            for index, each in enumerate(self._waiting):
                if self._current and index not in kept and each.checkpoint != upload.checkpoint:
                    steps = (upload.checkpoint.manifest.step, each.checkpoint.manifest.step)
                    log.warning("Uploads are slower than saves: step %d goes next, and step %d is not pushed.", *steps)
            self._waiting = [*(each for index, each in enumerate(self._waiting) if index in kept), upload]
            if self._thread is None:
                self._failure = None
        self.poll()

    def withdraw(self, after_step: int) -> None:
        with self._lock:
            self._waiting = [each for each in self._waiting if each.checkpoint.manifest.step <= after_step]

    def poll(self) -> None:
        """Start what has waited for its turn."""
        self._raise_if_fatal()
        with self._lock:
            if self._thread is None and self._failure is None and self._take_next():
                # A daemon, so that a run which has failed need not wait for it.
                self._thread = threading.Thread(target=self._work, name="plimsoll-push", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Until nothing is left to push, which draws on the commits that are kept for that. Raises what prevents it."""
        self._is_awaited = True
        try:
            self.poll()
            if thread := self._thread:
                thread.join()
        finally:
            self._is_awaited = False
        if self._failure is not None:
            raise self._failure

    def _raise_if_fatal(self) -> None:
        """An outage is not: the checkpoint is safe on the disk, and the next push may fare better."""
        if self._failure is not None and not isinstance(self._failure, HubError):
            raise self._failure

    def _worth_pushing(self, queue: Sequence[PendingUpload]) -> set[int]:
        """Indices into it."""
        manifests = {index: each.checkpoint.manifest for index, each in enumerate(queue)}
        return self._milestones_and_best.survivors(manifests) | {len(queue) - 1}

    def _take_next(self) -> bool:
        """One by one, the pointer advances sooner. Without room for that, all go in one push, so no backlog grows."""
        self._current = []
        if not self._waiting:
            return False
        if not (room := self._pace.room()) and not self._is_awaited:
            self._explain_the_wait()
            return False
        count = 1 if room >= len(self._waiting) else len(self._waiting)
        self._current, self._waiting = self._waiting[:count], self._waiting[count:]
        self._pace.spend()
        return True

    def _explain_the_wait(self) -> None:
        if not self._has_held_back:
            log.info(
                "The Hub limits commits, so the newest checkpoint is pushed only every %.0f s.", self._pace.interval
            )
        self._has_held_back = True

    def _work(self) -> None:
        while True:
            try:
                self._push(self._current)
            except Exception as error:
                if not self._goes_on_after(error):
                    return
            with self._lock:
                if not self._take_next():
                    self._thread = None
                    return

    def _goes_on_after(self, error: Exception) -> bool:
        """With a newer checkpoint, if one is waiting. Otherwise the failed ones wait for the next `submit`."""
        if isinstance(error, HubError):
            step = self._current[-1].checkpoint.manifest.step
            log.warning("Step %d is not on the Hub. %s %s", step, error.cause, error.fix)
        with self._lock:
            queue = [*self._current, *self._waiting]
            if isinstance(error, HubError) and min(self._worth_pushing(queue)) >= len(self._current):
                return True
            self._waiting, self._current, self._thread, self._failure = queue, [], None, error
            return False


class HubMirror:
    """Its public methods are in the order of a launch."""

    def __init__(self, local: LocalStore, hub: HubStore) -> None:
        self.local, self._hub = local, hub
        self.pushed_step: int | None = None
        self._retention, self._every_steps, self._hands_over = Retention(1), 1, False
        self._pace = Pace(COMMITS_PER_PUSH)
        self._uploader = Uploader(self._push, keep_best=False, pace=self._pace)
        self._cleanup = ExitStack()
        self._remote = Catalogue(hub.name, False, None, [])
        """As it was at the launch, or after the last push."""
        self._to_hand_over: list[VerifiedOnHub] = []
        self._push_seconds: float | None = None
        self._has_found_damage = False

    def newest(self) -> Verified | None:
        local, remote = self.local.catalogue(), self._connect()
        if not (local.holds_a_run or remote.holds_a_run):
            return None
        if run_id := local.run_id():
            self._require_same_run(run_id)
        candidates = _by_generation(local, remote)
        return first_intact(candidates, lambda each: self._obtain(each, local), f"{local.where}, with {remote.where},")

    def admit(self, run_id: str | None) -> None:
        """Raise if this run, or with `None` a new one, would overwrite another on the Hub."""
        if self._connect().holds_a_run:
            self._require_same_run(run_id)

    def begin(
        self, origin: Verified | None, retention: Retention, every_steps: int = 1, hands_over: bool = False
    ) -> None:
        """`hands_over` deletes the local copies of what the Hub holds."""
        self._retention, self._every_steps, self._hands_over = retention, every_steps, hands_over
        self._cleanup.enter_context(without_progress_bars())
        self._pace.recall(self.local.read(EVENTS) or b"")
        self._uploader = Uploader(self._push, retention.keep_best, self._pace)
        # Only a commit proves that the token can write. The events have a new line at every launch.
        self._hub.repo.commit("Start", self._extras())
        if origin is None:
            return
        if self._is_current_on_hub(origin):
            self.pushed_step = origin.manifest.step
        else:
            self._catch_up(origin)
        if self._has_found_damage:
            # Only a pointer that has gone back tells a later launch not to count the damaged one among those kept.
            with suppress(HubError):
                self._uploader.wait()

    def offer(self, checkpoint: Verified) -> None:
        """A healthy step has followed this checkpoint. If it is due, it is uploaded in the background."""
        is_due = checkpoint.manifest.step % self._every_steps == 0
        if is_due or checkpoint.manifest_sha256 in self._milestones_and_best(checkpoint.manifest.run_id):
            self._submit(checkpoint, is_proven=True)

    def pending(self) -> set[str]:
        """The manifests' hashes of what is on its way, and so must stay on the disk."""
        return {checkpoint.manifest_sha256 for checkpoint in self._uploader.pending}

    def poll(self) -> None:
        """Between steps, while no save is under way."""
        self._uploader.poll()
        while self._to_hand_over:
            proof = self._to_hand_over.pop(0)
            only_here = {
                sha for sha in self._milestones_and_best(proof.manifest.run_id) if self._remote.find(sha) is None
            }
            self.local.hand_over(proof, spare=only_here | self.pending() - {proof.manifest_sha256})

    def seconds_to_upload(self, n_bytes: int) -> float:
        return (1 + len(self._uploader.pending)) * (self._push_seconds or n_bytes / _ASSUMED_BYTES_PER_SECOND)

    def roll_back(self, run_id: str, last_good_step: int) -> Verified | None:
        self._uploader.withdraw(after_step=last_good_step)
        with suppress(HubError):
            self._uploader.wait()
        self._uploader.withdraw(after_step=last_good_step)
        self._to_hand_over.clear()
        self._fetch_newest_up_to(last_good_step, run_id)
        good, pointer = self.local.roll_back(run_id, last_good_step), self._remote.pointer
        if good is not None and pointer is not None and pointer.step > good.manifest.step:
            self._hub.give_up(each.path for each in self._remote.checkpoints if each.manifest.step > good.manifest.step)
            self._submit(good, is_proven=False)
            with suppress(HubError):
                self._uploader.wait()
        return good

    def upload_now(self, checkpoint: Verified, is_healthy: bool) -> None:
        """Returns once the Hub's copy is verified."""
        self._submit(checkpoint, is_proven=is_healthy)
        try:
            self._uploader.wait()
        except HubError as error:
            safe = f"Step {checkpoint.manifest.step:,} is verified in {self.local.root}, but is not on the Hub."
            raise type(error)(f"{safe} {error.cause}", error.fix) from None

    def holds(self, step: int) -> bool:
        return step == self.pushed_step or any(each.manifest.step == step for each in self._remote.checkpoints)

    def conclude(self, final: Path | None) -> None:
        """Nothing will read the last checkpoint any more."""
        if final is not None:
            push_final(self._hub, final)
        self.poll()

    def close(self) -> None:
        self._hub.repo.abandon()
        self._cleanup.close()

    def _connect(self) -> Catalogue:
        self._hub.repo.ensure_writable()
        self._note(self._hub.take_over())
        return self._remote

    def _note(self, remote: Catalogue) -> None:
        self._remote, self.local.generation_elsewhere = remote, remote.generation

    def _require_same_run(self, run_id: str | None) -> None:
        if run_id is None:
            raise CheckpointError(
                f"{self._hub.name} holds a run, which --resume never would overwrite.",
                "Give another --hub-repo, or continue that run with --resume auto.",
            )
        if self._remote.run_id() not in (None, run_id):
            raise CheckpointError(
                f"{self._hub.name} holds another run ({self._remote.run_id()}) than this one ({run_id}).",
                "To continue the Hub's run, give a new --out. To continue this one, give another --hub-repo.",
            )

    def _obtain(self, candidate: Candidate, local: Catalogue) -> Verified:
        """From the disk if it is intact there, and otherwise from the Hub."""
        sha256, is_remote = candidate.reference.manifest_sha256, candidate.where == self._hub.name
        here, there = local.find(sha256), self._remote.find(sha256)
        if there is None and (here is not None or not is_remote):
            return self.local.continue_from(here.reference if here else candidate.reference)
        if here is not None:
            try:
                return self.local.continue_from(here.reference)
            except DamageError as error:
                log.warning(
                    "The checkpoint %s is damaged: %s. Taking the Hub's copy.", self.local.root / here.path, error
                )
        checkpoint = self._download(replace(candidate, reference=there.reference) if there else candidate)
        with suppress(DamageError):
            if events := self._hub.read(EVENTS):
                write_atomically(self.local.root / EVENTS, events)
        return checkpoint

    def _download(self, candidate: Candidate) -> Verified:
        log.info("Downloading step %d from %s.", candidate.reference.step, self._hub.name)
        try:
            return self.local.adopt(self._hub, candidate.reference, candidate.generation)
        except DamageError:
            self._hub.give_up([candidate.reference.path])
            self._has_found_damage = True
            # A redone step may have the same content, which the Hub believes that it holds.
            self._hub.method = "download"
            raise

    def _fetch_newest_up_to(self, step: int, run_id: str) -> None:
        """After a cold start, or with --prune, the checkpoint to go back to may be on the Hub alone."""
        have = max((each.manifest.step for each in self.local.fit(run_id) if each.manifest.step <= step), default=-1)
        for candidate in self._remote.candidates():
            if have < candidate.reference.step <= step:
                try:
                    self._download(candidate)
                    return
                except (DamageError, HubError) as error:
                    log.warning("Cannot go back to step %d of %s: %s", candidate.reference.step, self._hub.name, error)

    def _is_current_on_hub(self, checkpoint: Verified) -> bool:
        pointer, sha256 = self._remote.pointer, checkpoint.manifest_sha256
        return pointer is not None and pointer.manifest_sha256 == sha256 and self._remote.find(sha256) is not None

    def _catch_up(self, origin: Verified) -> None:
        """The last launch ended before it had pushed everything."""
        pushed = self._remote.pointer.generation if self._remote.pointer else 0
        kept = self._milestones_and_best(origin.manifest.run_id)
        for each in reversed(self.local.fit(origin.manifest.run_id)):
            if each.manifest_sha256 in kept and pushed < each.manifest.generation < origin.manifest.generation:
                with suppress(DamageError):
                    self._uploader.submit(
                        PendingUpload(self.local.verify(each.reference), each.manifest.generation, False)
                    )
        self._submit(origin, is_proven=False)

    def _milestones_and_best(self, run_id: str) -> set[str]:
        """Of both copies."""
        checkpoints = [*self._remote.of_run(run_id), *self.local.fit(run_id)]
        return replace(self._retention, keep=0).survivors({each.manifest_sha256: each.manifest for each in checkpoints})

    def _submit(self, checkpoint: Verified, is_proven: bool) -> None:
        pointer = self.local.catalogue().pointer
        is_named = pointer is not None and pointer.manifest_sha256 == checkpoint.manifest_sha256
        generation = pointer.generation if pointer and is_named else checkpoint.manifest.generation
        self._uploader.submit(PendingUpload(checkpoint, generation, is_proven))

    def _push(self, uploads: Sequence[PendingUpload]) -> None:
        """On the uploader's thread. The pointer goes to the last."""
        started, upload = time.monotonic(), uploads[-1]
        step, earlier = upload.checkpoint.manifest.step, [each.checkpoint for each in uploads[:-1]]
        proof = self._hub.push(upload.checkpoint, self.local.root, upload.generation, self._extras(), earlier)
        self.pushed_step = step
        record_event(self.local.root, "push", step)
        try:
            if upload.is_proven:
                self._hub.prune(proof, self._retention)
            self._note(self._hub.catalogue())
        except HubError as error:
            log.warning("Step %d is on the Hub, but older ones stay until the next push. %s", step, error.cause)
        if upload.is_proven and self._hands_over:
            self._to_hand_over.append(proof)
        self._push_seconds = (time.monotonic() - started) / len(uploads)

    def _extras(self) -> dict[str, bytes]:
        return {name: content for name in _FOR_REPORTS if (content := self.local.read(name))}


def _by_generation(*catalogues: Catalogue) -> list[Candidate]:
    """Best first, and each checkpoint once, however many copies there are."""
    unique: dict[str, Candidate] = {}
    for candidate in sorted((each for one in catalogues for each in one.candidates()), key=lambda c: -c.generation):
        unique.setdefault(candidate.reference.manifest_sha256, candidate)
    return list(unique.values())
