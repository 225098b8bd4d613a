"""A stored run, in a folder or a Hub repo alike: opening it by what a user calls it, pulling it, and pruning it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from plimsoll.config.settings import Settings, repo_name
from plimsoll.errors import CheckpointError, InputError
from plimsoll.storage.files import DamageError
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Candidate, Catalogue, Stored, Verified, first_intact
from plimsoll.store.layout import POINTER, SETTINGS
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog
from plimsoll.store.outputs import require_no_foreign_files, require_no_model_in
from plimsoll.store.retention import Retention

# Somebody is waiting for the answer.
_PATIENCE_SECONDS = 30.0


def open_store(where: str | Path, patience: float = _PATIENCE_SECONDS) -> Store[Any]:
    """A folder if there is one of that name, or else a Hub repo."""
    folder = Path(where).expanduser()
    if folder.is_dir():
        return LocalStore(folder)
    if folder.parent != Path() and folder.parent.is_dir():
        raise InputError(
            f"There is no folder {where}.", f"For the Hub repo of that name, run this outside {Path.cwd()}."
        )
    try:
        repo_name(str(where))
    except ValueError:
        raise InputError(
            f"{where} is neither a folder nor the name of a Hub repo.", "Give a run's --out, or its OWNER/NAME."
        ) from None
    # Imported late, because it takes longer than all else that a folder needs.
    from plimsoll.store.remote import HubStore

    return HubStore(str(where), patience)


def catalogue_of_run(store: Store[Any]) -> Catalogue:
    catalogue = store.catalogue()
    if not catalogue.holds_a_run:
        raise CheckpointError(f"{store.name} holds no checkpoint.", "Give a run's --out, or its --hub-repo.")
    return catalogue


def candidates_at(store: Store[Any], step: int | None) -> list[Candidate]:
    """Those that a resume would try, in that order. With a `step`, only those of that step."""
    candidates = catalogue_of_run(store).candidates()
    chosen = [each for each in candidates if step in (None, each.reference.step)]
    if not chosen and step is not None:
        steps = ", ".join(str(step) for step in sorted({each.reference.step for each in candidates}))
        raise InputError(f"{store.name} has no checkpoint of step {step}.", f"Give --step one of: {steps}.")
    return chosen


def pull(source: Store[Any], out: Path, step: int | None) -> Verified:
    """Copy the newest intact checkpoint, or that of `step`, so that `out` resumes from it."""
    candidates, local = candidates_at(source, step), LocalStore(out)
    with local.claimed(), _explaining_faults(out):
        require_no_foreign_files(local)
        here = local.catalogue()
        if not here.holds_a_run:
            require_no_model_in(out)
        if here.run_id() not in (None, source.catalogue().run_id()):
            raise CheckpointError(f"{out} holds another run than {source.name} does.", "Give a new --out.")

        def adopt(candidate: Candidate) -> Verified:
            if here.pointer and here.pointer.step > candidate.reference.step:
                raise CheckpointError(
                    f"{out} is at step {here.pointer.step:,}, beyond the step {candidate.reference.step:,} to pull.",
                    "Give a new --out, so that the later work is not given up.",
                )
            adopted = local.adopt(source, candidate.reference, candidate.generation)
            if _own_retention(source, candidate.reference.path).keep_best:
                local.bring_best(source, adopted.manifest)
            return adopted

        pulled = first_intact(candidates, adopt, source.name)
        MetricsLog(out).rewind(pulled.manifest.step, pulled.manifest.metrics, out)
        return pulled


def prune(store: Store[Any], keep: int | None) -> list[Stored]:
    """Verify the pointer's checkpoint and as many others as are to stay, and only then delete the rest."""
    catalogue_of_run(store)
    with store.claimed() if isinstance(store, LocalStore) else nullcontext(), _explaining_faults(store.name):
        catalogue = store.catalogue()
        try:
            if catalogue.pointer is None:
                raise DamageError(f"{POINTER} cannot be read")
            proof = store.verify_for_pruning(catalogue.pointer.reference)
        except DamageError as error:
            raise CheckpointError(
                f"Nothing was pruned, because the newest checkpoint of {store.name} is gone or damaged: {error}.",
                "Resume the run, with its --hub-repo if it has one: it finds an intact checkpoint, and prunes later.",
            ) from None
        own = _own_retention(store, catalogue.pointer.path)
        retention = Retention(keep or own.keep, own.keep_best)
        _give_up_the_unusable(store, catalogue, retention.keep)
        return store.prune(proof, retention)


def _give_up_the_unusable(store: Store[Any], catalogue: Catalogue, keep: int) -> None:
    """So that neither a damaged checkpoint, nor one that a rollback left behind, takes the place of a good one."""
    store.give_up(catalogue.abandoned())
    intact = 1
    for candidate in catalogue.candidates()[1:]:
        if intact < keep:
            try:
                store.verify_for_pruning(candidate.reference)
                intact += 1
            except DamageError:
                store.give_up([candidate.reference.path], "damaged")


def _own_retention(store: Store[Any], checkpoint: str) -> Retention:
    stored: dict[str, Any] = {}
    with suppress(ValueError, LookupError):
        stored = json.loads(store.read(f"{checkpoint}/{SETTINGS}") or b"")["settings"]
    settings = Settings(**{name: stored[name] for name in ("keep", "keep_best", "hub_keep") if name in stored})
    return Retention.of(settings, on_hub=not isinstance(store, LocalStore))


@contextmanager
def _explaining_faults(where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write to {where}: {error}.", "Check the disk, and run this again.") from None
