"""Which step a run stands for: its newest, or under --keep-best its best. That may be on the disk or on the Hub."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub

from plimsoll.checkpoint.run_summary import RunSummary, final_summary
from plimsoll.checkpoint.state import Progress, StoredSettings
from plimsoll.errors import CheckpointError, DivergedError, InputError
from plimsoll.hub.retries import HubError
from plimsoll.storage.files import DamageError
from plimsoll.storage.ownership import Receipt, followed
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Candidate, Manifest, Pointer
from plimsoll.store.layout import EVENTS, FINAL, POINTER, PROGRESS, SETTINGS, SUMMARY
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import events_in, last_launch, read_events
from plimsoll.store.places import FolderPlace
from plimsoll.store.remote import HubStore

log = logging.getLogger(__name__)

BEST = "its best by validation loss"
_PATIENCE_SECONDS = 60.0
_PATIENCE_TO_LOOK_SECONDS = 2.0


@dataclass(frozen=True)
class KeptStep:
    store: Store[Any]
    candidate: Candidate
    manifest: Manifest | None
    """`None` if it is damaged."""

    @property
    def step(self) -> int:
        return self.candidate.reference.step

    @property
    def sha256(self) -> str:
        return self.candidate.reference.manifest_sha256


class RunSteps:
    """A folder's Hub repo is asked whether the run has gone on elsewhere, and for a step that the folder lacks."""

    def __init__(self, store: Store[Any]) -> None:
        self.store, self._catalogue = store, store.catalogue()

    def final_for(self, step: int | None) -> RunSummary | None:
        """That of the folder's `final/`, if it holds that step, or without one the step that the run stands for."""
        if not isinstance(self.store, LocalStore) or (summary := self._final) is None:
            return None
        folder = self.store.root / FINAL
        is_whole = all((folder / name).exists() for name in Receipt.files_in(folder))
        if step is None:
            best = summary.best_step if summary.settings.get("keep_best") else None
            is_meant = self.is_current(summary) and best in (None, summary.steps)
        else:
            is_meant = (summary.run_id, summary.steps) == (self._catalogue.run_id(), step)
        return summary if is_whole and is_meant else None

    def is_current(self, final: RunSummary) -> bool:
        newest = self._catalogue.pointer or next((each.reference for each in self._catalogue.checkpoints), None)
        return (newest is None or newest.manifest_sha256 == final.manifest_sha256) and not self._further

    def has_here(self, step: int | None) -> bool:
        """Whether the store itself has the checkpoint of that step, or of the one that the run stands for."""
        if step is None and (self._further or not self._has_newest):
            return False
        step = step if step is not None else self._best_of(self._here)
        return step is None or any(each.step == step for each in self._here)

    def at(self, step: int) -> list[KeptStep]:
        kept = self._here if self.has_here(step) else [*self._here, *self._on_hub]
        if not (found := [each for each in kept if each.step == step]):
            final = self._final
            steps = sorted({each.step for each in kept} | ({final.steps} if final else set()))
            fix = f"Give --step one of: {', '.join(map(str, steps))}." if steps else "Give another run."
            raise InputError(f"{self.store.name} has no checkpoint of step {step:,}.", fix)
        return found

    def preferred(self) -> list[KeptStep]:
        """In the order in which to try them."""
        if not (kept := self._for_default):
            final = self._final
            earlier = f" Its {FINAL}/ is of step {final.steps:,}, which --step {final.steps} takes." if final else ""
            raise CheckpointError(
                f"{self.store.name} holds a run, but not its newest checkpoint.",
                f"Give the run's Hub repo, or restore a copy of the checkpoint.{earlier}",
            )
        if (best := self._best_of(kept)) is not None:
            held_out = next((each.manifest.validation_sha for each in kept if each.manifest), None)
            kept = sorted(kept, key=lambda each: (each.step != best, _loss(each.manifest, held_out)))
        if self._was_diverging(kept[0]):
            steps = ", ".join(map(str, sorted({each.step for each in kept})))
            raise DivergedError(
                f"{self.store.name} was diverging at step {kept[0].step:,}, so those weights may be ruined.",
                f"Train with a lower --lr. Or choose a checkpoint, by its folder or by --step: {steps}.",
            )
        return kept

    def role_of(self, kept: KeptStep) -> str:
        role = "its newest intact checkpoint"
        if (best := self._best_of(self._for_default)) is not None:
            role = BEST if kept.step == best else f"the best that is kept, as step {best:,} is not"
        if (published := _published_in(self.store)) and published.manifest_sha256 != kept.sha256:
            return f"{role}, and not the step {published.steps:,} that is published there"
        return role

    @property
    def _for_default(self) -> list[KeptStep]:
        if self.has_here(None):
            return self._here
        newest = self._further or self._catalogue.pointer
        last, everywhere = newest.step if newest else math.inf, [*self._here, *self._on_hub]
        kept = [each for each in everywhere if each.step <= last] or everywhere
        # Two machines may each have made that step.
        sha256 = newest and newest.manifest_sha256
        return sorted(kept, key=lambda each: (-each.step, each.sha256 != sha256))

    @property
    def _has_newest(self) -> bool:
        pointer = self._catalogue.pointer
        return bool(self._here) and (pointer is None or self._here[0].step == pointer.step)

    @cached_property
    def _final(self) -> RunSummary | None:
        return final_summary(self.store) if isinstance(self.store, LocalStore) else None

    @cached_property
    def _here(self) -> list[KeptStep]:
        return list(_kept_in(self.store))

    @cached_property
    def _on_hub(self) -> list[KeptStep]:
        name = isinstance(self.store, LocalStore) and _last_hub_repo(self.store)
        there = _kept_in(HubStore(name, _PATIENCE_SECONDS)) if name else ()
        return [each for each in there if each.manifest and each.manifest.run_id == self._catalogue.run_id()]

    @cached_property
    def _further(self) -> Pointer | None:
        """The Hub's pointer, if a resume in this folder would follow it."""
        own = self._catalogue.pointer
        return _further_on_hub(self.store, own) if own and isinstance(self.store, LocalStore) else None

    def _was_diverging(self, kept: KeptStep) -> bool:
        """The steps before its save were not finite, or the run diverged and had nothing earlier to go back to."""
        with suppress(DamageError):
            trouble = Progress.parse(_read(kept, PROGRESS), PROGRESS).health.trouble
            logs = [store.read(EVENTS) or b"" for store in {self.store, kept.store}]
            events = events_in(b"\n".join(logs).splitlines(), "diverge")
            is_named = kept.sha256 in (each.get("manifest_sha256") for each in events)
            return is_named or (trouble is not None and trouble.skipped > trouble.overflowed)
        return False

    def _best_of(self, kept: list[KeptStep]) -> int | None:
        """By the newest that can be read. `None` without --keep-best."""
        for each in kept:
            with suppress(DamageError):
                if not StoredSettings.parse(_read(each, SETTINGS), SETTINGS).settings.get("keep_best"):
                    return None
                return Progress.parse(_read(each, PROGRESS), PROGRESS).best_step
        return None


def require_current_final(folder: Path, step: int | None, takes_step: bool = True) -> None:
    """If `folder` is the `final/` of a run, it has to hold the run's newest step, or the one asked for."""
    for final in {Path(os.path.normpath(folder.absolute())), followed(folder)}:
        store = LocalStore(final.parent)
        summary = final_summary(store) if final.name == FINAL and store.catalogue().holds_a_run else None
        if summary and step is None and not RunSteps(store).is_current(summary):
            run = os.path.relpath(store.root)
            fix = f"Give the run, {run}. If you do mean that step, add --step {summary.steps}."
            if not takes_step:
                fix = f"Give what `plimsoll export {run} --out DIR` makes. With --step {summary.steps} it is that step."
            raise InputError(f"{folder} holds step {summary.steps:,}, and its run has gone on since.", fix)


def require_one_model(name: str, is_adapted: bool) -> None:
    """For --model, which takes the model at a repo's top. If the repo holds a run too, both have to be the same."""
    if Path(name).expanduser().exists() or not _has_pointer(name):
        return
    hub = HubStore(name, _PATIENCE_SECONDS)
    if not (hub.catalogue().holds_a_run and hub.holds_a_model()):
        return
    if is_adapted:
        raise InputError(
            f"{name} holds a run, whose pruning rewrites the repo's history. An adapter would lose its base by that.",
            f"Give what `plimsoll export {name} --out DIR` makes, or publish the model to a repo of its own.",
        )
    published, meant = _published_in(hub), RunSteps(hub).preferred()[0]
    if published is None or published.manifest_sha256 != meant.sha256:
        model = f"a published model of step {published.steps:,}" if published else "a model from elsewhere"
        other = f" With --step {published.steps} it is the published one." if published else ""
        raise InputError(
            f"{name} holds both {model}, and a run that stands at another checkpoint, of step {meant.step:,}.",
            f"Give what `plimsoll export {name} --out DIR` makes.{other}",
        )


def _has_pointer(repo: str) -> bool:
    # The library's errors have no common base. Loading the model reports them, unless it is in the cache.
    with suppress(Exception):
        return huggingface_hub.file_exists(repo, POINTER)
    return False


def _published_in(store: Store[Any]) -> RunSummary | None:
    with suppress(DamageError):
        return RunSummary.parse(store.read(SUMMARY) or b"", SUMMARY)
    return None


def _further_on_hub(store: LocalStore, own: Pointer) -> Pointer | None:
    """A copy of the folder stands for itself, and so does a run that has gone on without its repo."""
    place, name = FolderPlace.of(store.root), (last_launch(store.root).get("settings") or {}).get("hub_repo")
    if name is None or place.is_copy_elsewhere:
        return None
    hub = HubStore(name, _PATIENCE_TO_LOOK_SECONDS)
    try:
        there = Pointer.parse(hub.read(POINTER) or b"", POINTER)
    except DamageError:
        return None
    except HubError as error:
        # A finished run has to be of use with no network, and after its repo is deleted.
        log.warning("Going by %s alone, as its repo cannot tell if the run has gone on. %s", store.name, error.cause)
        return None
    if there.run_id != own.run_id or there.generation <= own.generation or there.manifest_sha256 == own.manifest_sha256:
        return None
    if place.has_lost_repo(hub.starts()):
        raise InputError(
            f"{store.name} is at step {own.step:,}, and a copy of it has gone on to step {there.step:,} in {name}.",
            f"For the copy's model, give {name}. For this folder's, add --step {own.step}.",
        )
    return there


def _kept_in(store: Store[Any]) -> Iterator[KeptStep]:
    catalogue = store.catalogue()
    for candidate in catalogue.candidates():
        stored = catalogue.find(candidate.reference.manifest_sha256)
        # After --prune, the pointer names one that is gone.
        if not isinstance(store, LocalStore) or (store.root / candidate.reference.path).exists():
            yield KeptStep(store, candidate, stored.manifest if stored else None)


def _read(kept: KeptStep, name: str) -> bytes:
    return kept.store.read(f"{kept.candidate.reference.path}/{name}") or b""


def _loss(manifest: Manifest | None, held_out: str | None) -> float:
    if manifest is None or manifest.val_loss is None or manifest.validation_sha != held_out:
        return math.inf
    return manifest.val_loss


def _last_hub_repo(store: LocalStore) -> str | None:
    """Also if the run has since gone on without it."""
    repos = [(start.get("settings") or {}).get("hub_repo") for start in read_events(store.root, "start")]
    return next(filter(None, reversed(repos)), None)
