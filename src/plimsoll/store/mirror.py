"""A run's copy on the Hub: which copy a resume takes, and what is uploaded when."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from plimsoll.config.units import format_size
from plimsoll.errors import CheckpointError, InputError
from plimsoll.hub.pace import Pace
from plimsoll.hub.repo import without_progress_bars
from plimsoll.hub.retries import HubError
from plimsoll.storage.files import DamageError, write_atomically
from plimsoll.store.catalogue import Candidate, Catalogue, Verified, VerifiedOnHub, first_intact
from plimsoll.store.final import push_final
from plimsoll.store.layout import EVENTS, POINTER, PROBE, SUMMARY
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import is_event, merged_events, read_events, record_event
from plimsoll.store.outputs import run_id_in
from plimsoll.store.remote import COMMITS_PER_PUSH, HubStore
from plimsoll.store.retention import Retention
from plimsoll.store.uploader import PendingUpload, Uploader

log = logging.getLogger(__name__)

# Until a push has been timed. It covers the way up and the way back.
_ASSUMED_BYTES_PER_SECOND = 10e6
_FREE_PRIVATE_BYTES = 100 * 10**9
# The files that go up for reports, each with what tells it from a user's file of that name.
_FOR_REPORTS = {
    EVENTS: lambda content: is_event(content.partition(b"\n")[0]),
    PROBE: lambda content: b'"estimate_bytes"' in content,
}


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
        self._has_found_damage = self._is_private = False

    def newest(self) -> Verified | None:
        local, remote = self.local.catalogue(), self._connect()
        if not remote.holds_a_run:
            self._require_nothing_foreign(local.run_id())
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
        else:
            self._require_nothing_foreign(run_id)

    def check_quota(self, n_bytes: int) -> None:
        """The Hub does not tell an account's quota, and a paid one is larger, so this cannot refuse."""
        if self._is_private and n_bytes > _FREE_PRIVATE_BYTES:
            log.warning(
                "%s will hold up to %s, and a free account has 100 GB of private storage. Past its quota, pushes "
                "fail. To need less, lower --hub-keep or keep fewer milestones.",
                self._hub.name,
                format_size(n_bytes),
            )

    def begin(
        self, origin: Verified | None, retention: Retention, every_steps: int = 1, hands_over: bool = False
    ) -> None:
        """`hands_over` deletes the local copies of what the Hub holds."""
        self._retention, self._every_steps, self._hands_over = retention, every_steps, hands_over
        self._cleanup.enter_context(without_progress_bars())
        self._uploader = Uploader(self._push, retention.keep_best, self._pace)
        self._hub.remember_unfit(self.local.root, self._remote.checkpoints)
        for event in read_events(self.local.root, "commits"):
            with suppress(LookupError, TypeError):
                self._pace.spend(event["count"], event["time"])
        # Only a commit proves that the token can write. Where room is short, earlier launches have just proved it.
        if self._pace.room() > 1:
            self._hub.repo.commit("Start", self._extras())
            self._pace.spend(1)
            record_event(self.local.root, "commits", origin.manifest.step if origin else 0, count=1)
        if origin is None:
            return
        if self._is_current_on_hub(origin):
            self.pushed_step = origin.manifest.step
        else:
            self._catch_up(origin)
        if self._has_found_damage:
            # So that whoever reads the repo next is not sent to the damaged one.
            with suppress(HubError):
                self._uploader.wait()

    def offer(self, checkpoint: Verified) -> None:
        """A healthy step has followed this checkpoint. If it is due, it is uploaded in the background."""
        manifest = checkpoint.manifest
        is_due = manifest.step % self._every_steps == 0 or manifest.milestone
        may_be_best = self._retention.keep_best and manifest.val_loss is not None
        if is_due or (may_be_best and checkpoint.manifest_sha256 in self._milestones_and_best(manifest.run_id)):
            self._submit(checkpoint, is_proven=True)

    def pending(self) -> set[str]:
        """The manifests' hashes of what is on its way, and so must stay on the disk."""
        return {checkpoint.manifest_sha256 for checkpoint in self._uploader.pending}

    def poll(self) -> None:
        """Between steps, while no save is under way."""
        self._uploader.poll()
        while self._to_hand_over:
            proof = self._to_hand_over.pop(0)
            on_hub = {each.manifest_sha256 for each in self._remote.checkpoints}
            only_here = self._milestones_and_best(proof.manifest.run_id) - on_hub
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
            self._hub.remember_unfit(self.local.root, self._remote.checkpoints)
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
        self._is_private = self._hub.repo.ensure_writable()
        self._note(self._hub.take_over())
        return self._remote

    def _require_nothing_foreign(self, run_id: str | None) -> None:
        """Of a repo that holds no run yet."""
        hub = self._hub
        foreign = [name for name, is_ours in _FOR_REPORTS.items() if (text := hub.read(name)) and not is_ours(text)]
        if foreign := foreign + [POINTER] * (POINTER in hub.top_level()):
            raise InputError(
                f"{hub.name} holds no run, but has {' and '.join(foreign)}, which a run would overwrite.",
                "Give another --hub-repo.",
            )
        if hub.holds_a_model() and (run_id is None or run_id != run_id_in(hub.read(SUMMARY))):
            raise InputError(
                f"{hub.name} holds a model that is not from this run. With the run in it, one name would mean both.",
                "Give another --hub-repo.",
            )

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
                # The Hub's copy ends at its last push, and later launches need what this folder has learnt since.
                own = self.local.read(EVENTS) if local.holds_a_run else None
                write_atomically((self.local.root / EVENTS).resolve(), merged_events(events, own or b""))
        return checkpoint

    def _download(self, candidate: Candidate) -> Verified:
        log.info("Downloading step %d from %s.", candidate.reference.step, self._hub.name)
        try:
            return self.local.adopt(self._hub, candidate.reference, candidate.generation)
        except DamageError:
            self._hub.give_up([candidate.reference.path], "damaged")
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
        pointer = self.local.pointer()
        is_named = pointer is not None and pointer.manifest_sha256 == checkpoint.manifest_sha256
        generation = pointer.generation if pointer and is_named else checkpoint.manifest.generation
        self._uploader.submit(PendingUpload(checkpoint, generation, is_proven))

    def _push(self, uploads: Sequence[PendingUpload]) -> None:
        """On the uploader's thread. The pointer goes to the last."""
        started, upload = time.monotonic(), uploads[-1]
        step, earlier = upload.checkpoint.manifest.step, [each.checkpoint for each in uploads[:-1]]
        # Ahead of them, since the Hub also counts those of a push that a kill cuts short.
        record_event(self.local.root, "commits", step, count=COMMITS_PER_PUSH)
        proof = self._hub.push(upload.checkpoint, self.local.root, upload.generation, self._extras(), earlier)
        self.pushed_step = step
        record_event(self.local.root, "push", step)
        try:
            if upload.is_proven:
                self._hub.prune(proof, self._retention, self.local.root)
        except HubError as error:
            log.warning("Step %d is on the Hub, but older ones stay until the next push. %s", step, error.cause)
        self._note(self._hub.inventory.catalogue())
        if upload.is_proven and self._hands_over:
            self._to_hand_over.append(proof)
        self._push_seconds = (time.monotonic() - started) / len(uploads)

    def _extras(self) -> dict[str, bytes]:
        found = {name: self.local.read(name) for name in _FOR_REPORTS}
        return {name: content for name, content in found.items() if content and _FOR_REPORTS[name](content)}


def _by_generation(*catalogues: Catalogue) -> list[Candidate]:
    """Best first, and each checkpoint once, however many copies there are."""
    unique: dict[str, Candidate] = {}
    for candidate in sorted((each for one in catalogues for each in one.candidates()), key=lambda c: -c.generation):
        unique.setdefault(candidate.reference.manifest_sha256, candidate)
    return list(unique.values())
