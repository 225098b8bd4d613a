"""What a launch has to know of the earlier ones, in its folder and in its Hub repo, that no checkpoint tells it."""

import glob
import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plimsoll.checkpoint.state import Checkpoint, Progress, StoredSettings
from plimsoll.config.given_rows import names_rows
from plimsoll.config.resolve import is_demo, resumed_settings, run_folder, storable
from plimsoll.config.settings import ABOUT, LENGTHS, REPEATABLE, Settings, flag
from plimsoll.data.reading.source import is_hub_name
from plimsoll.errors import InputError
from plimsoll.hub.retries import RepoMissingError
from plimsoll.storage.files import DamageError
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Manifest
from plimsoll.store.layout import MANIFEST, NOT_THE_DEMO, POINTER, PROGRESS, SETTINGS
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import last_launch, read_events
from plimsoll.store.places import FolderPlace
from plimsoll.store.remote import HubStore

_OF_THE_UPDATE = {name for name, about in ABOUT.items() if about.group in ("Optimizer", "LoRA")}
_OF_THE_UPDATE -= {"on_divergence", "divergence_patience"}
"""With the length, these set two branches of a run apart."""


@dataclass(frozen=True)
class Glimpse:
    """What a checkpoint says of itself, with no tensor read or hashed."""

    where: str
    manifest: Manifest
    settings: dict[str, Any]
    progress: Progress


def newest_glimpse(given: Settings, asks_hub: bool = True) -> Glimpse | None:
    """Of the checkpoint that --resume auto would try first."""
    stores: list[Store[Any]] = [LocalStore(run_folder(given))]
    if given.hub_repo and asks_hub:
        stores.append(HubStore(given.hub_repo, given.hub_patience))
    return _newest_in(stores)


def named_glimpse(given: Settings) -> Glimpse | None:
    path = Path(given.resume).expanduser()
    return (
        _glimpse(LocalStore(path.parent), path.name) if (path / MANIFEST).exists() else _newest_in([LocalStore(path)])
    )


def _newest_in(stores: Iterable[Store[Any]]) -> Glimpse | None:
    found = []
    for store in stores:
        with suppress(RepoMissingError):
            found += [(each, store) for each in store.catalogue().candidates()]
    found.sort(key=lambda pair: -pair[0].generation)
    return next(filter(None, (_glimpse(store, each.reference.path) for each, store in found)), None)


def _glimpse(store: Store[Any], path: str) -> Glimpse | None:
    with suppress(DamageError):
        manifest, settings, progress = (store.read(f"{path}/{name}") or b"" for name in (MANIFEST, SETTINGS, PROGRESS))
        stored = StoredSettings.parse(settings, SETTINGS).settings
        return Glimpse(
            f"{store.name}/{path}", Manifest.parse(manifest, MANIFEST), stored, Progress.parse(progress, PROGRESS)
        )
    return None


def has_gone_on_from_named(given: Settings, world_size: int) -> bool:
    """A job that is queued again repeats its --resume PATH. Going back there would give up what it has done."""
    if given.resume in ("auto", "never") or given.probe_only:
        return False
    named = named_glimpse(given)
    if named and Path(given.resume).expanduser().resolve().is_relative_to(run_folder(given).resolve()):
        return False
    if not (own := newest_glimpse(given)) or (named and named.manifest.run_id != own.manifest.run_id):
        return False
    is_one_branch = named is not None and _agree(named.settings, own.settings, [*_OF_THE_UPDATE, *LENGTHS])
    if named and is_one_branch and own.manifest.step <= named.manifest.step:
        return False
    if origin := _last_origin(given):
        # Since then it may have gone on, been pruned, or been staged at another path.
        is_repeated = bool(origin.items() & origin_of(given, named.manifest if named else None).items())
    else:
        is_repeated = is_one_branch
    if not is_repeated:
        return False
    return _agree(storable(resumed_settings(given, own.settings, world_size)[0]), own.settings, _OF_THE_UPDATE)


def origin_of(given: Settings, named: Manifest | None) -> dict[str, str]:
    """For the `start` line of a launch that takes what --resume names."""
    facts = {"path": bytes(Path(given.resume))} | ({"manifest": named.to_bytes()} if named else {})
    return {f"{name}_sha": hashlib.sha256(content).hexdigest()[:16] for name, content in facts.items()}


def _last_origin(given: Settings) -> dict[str, str] | None:
    starts = [*read_events(run_folder(given), "start"), *_starts_on_hub(given)]
    from_named = [start for start in starts if start.get("origin")]
    return max(from_named, key=lambda start: start["time"])["origin"] if from_named else None


def _agree(one: dict[str, Any], other: dict[str, Any], names: Iterable[str]) -> bool:
    """A checkpoint from an earlier release lacks some settings."""
    return all(one[name] == other[name] for name in names if name in one and name in other)


def place_of(folder: Path) -> dict[str, Any]:
    """For a `start` line."""
    place = FolderPlace.of(folder)
    return {"inode": place.inode, "path_sha": place.path_sha, "is_copy": place.is_copy}


def with_its_repo(given: Settings) -> Settings:
    """Before any checkpoint is read: the newest may be on the Hub, and after --prune none is here."""
    folder = run_folder(given)
    if given.resume == "never" or not (folder / POINTER).exists():
        return given
    launch, place = last_launch(folder), FolderPlace.of(folder)
    settings = _with_folders_repo(given, launch.get("settings") or {})
    if (repo := settings.hub_repo) == given.hub_repo:
        return settings
    apart = "To go on apart from that, give --hub-repo another repo, or `none`."
    if place.is_copy_elsewhere:
        raise InputError(
            f"{folder} is a copy of the folder that pushes to {repo}, or has moved from another disk.",
            f"To take that repo over, give --hub-repo {repo}. {apart}",
        )
    if place.has_lost_repo(_starts_on_hub(settings)):
        raise InputError(
            f"Since the last launch in {folder}, a copy of it has taken {repo} over.",
            f"To go on from whichever of the two is further, give --hub-repo {repo}. {apart}",
        )
    return settings


def _with_folders_repo(given: Settings, last: Mapping[str, Any]) -> Settings:
    """A run goes on pushing to where it did. Leave to be public holds for that repo alone."""
    repo = given.hub_repo if "hub_repo" in given.model_fields_set else last.get("hub_repo")
    if repo is None or repo != last.get("hub_repo"):
        return given
    return Settings.model_validate({"hub_repo": repo, "public": last.get("public", False)} | given.given())


def require_whole_command(given: Settings, stored: Checkpoint | None) -> None:
    """With no checkpoint to inherit from, `--out` alone would put the demo in the place of the user's run."""
    if not is_demo(given) or (stored and stored.records.settings.settings["data"]):
        (run_folder(given) / NOT_THE_DEMO).touch()
    elif stored is None:
        require_no_run_in_the_demos_way(given)
    if stored is not None:
        _require_inherited_data(given, Settings.model_construct(**stored.records.settings.settings))


def _require_inherited_data(given: Settings, stored: Settings) -> None:
    """A path is stored as it was given, so from another folder it leads nowhere, or passes for a name on the Hub."""
    for setting in (each for each in REPEATABLE if each not in given.model_fields_set):
        names = getattr(stored, setting) or ()
        for name in [names] if isinstance(names, str) else names:
            if names_rows(name):
                continue
            path = Path(name).expanduser()
            # A run on a data set from the Hub has stored its commit.
            may_be_on_hub = is_hub_name(name) and (stored.data_revision or setting != "data")
            if not (may_be_on_hub or path.exists() or next(glob.iglob(str(path), recursive=True), None)):  # noqa: PTH207
                raise InputError(
                    f"The run's checkpoint has {flag(setting)} {name}, and there is no {path.absolute()}.",
                    f"Run this in the folder where the run began, or give {flag(setting)} the path that it has now.",
                )


def require_no_run_in_the_demos_way(given: Settings) -> None:
    if is_demo(given) and (place := _place_of_a_users_run(given, run_folder(given))):
        why = "--resume never takes no settings from it" if given.resume == "never" else "it has no checkpoint yet"
        raise InputError(
            f"A run was begun in {place}, but {why}, so this command would train the demo there.",
            "Give the run's whole command, with its model and its --data. The demo needs a place of its own.",
        )
    if is_demo(given) and given.hub_repo and given.resume == "auto" and not (given.out or given.preset):
        raise InputError(
            f"{given.hub_repo} holds no run to go on with, so this command would train the demo there.",
            "Check the repo's name, or give the run's whole command. For the demo, add --preset tiny.",
        )


def _place_of_a_users_run(given: Settings, folder: Path) -> Path | str | None:
    def has_data(starts: Iterable[dict[str, Any]]) -> bool:
        return any((start.get("settings") or {}).get("data") for start in starts)

    if (folder / NOT_THE_DEMO).exists() or has_data(read_events(folder, "start")):
        return folder
    return given.hub_repo if has_data(_starts_on_hub(given)) else None


def _starts_on_hub(settings: Settings) -> list[dict[str, Any]]:
    if settings.hub_repo is not None and not settings.probe_only:
        with suppress(RepoMissingError, DamageError):
            return HubStore(settings.hub_repo, settings.hub_patience).starts()
    return []
