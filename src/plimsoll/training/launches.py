"""What a launch has to know of the earlier ones, in its folder and in its Hub repo, that no checkpoint tells it."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from plimsoll.checkpoint.state import Checkpoint
from plimsoll.config.resolve import is_demo, run_folder, with_folders_repo
from plimsoll.config.settings import Settings
from plimsoll.errors import InputError
from plimsoll.hub.retries import RepoMissingError
from plimsoll.storage.files import DamageError
from plimsoll.store.layout import EVENTS, NOT_THE_DEMO, POINTER
from plimsoll.store.logs import events_in, last_launch, read_events
from plimsoll.store.remote import HubStore


def place_of(folder: Path) -> dict[str, Any]:
    """For a `start` line. A folder keeps its inode when it is renamed, and a copy has another.

    The path is hashed, since the line goes to the Hub.
    """
    path_sha = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    # Some network file systems number no files.
    inode = folder.stat().st_ino or path_sha
    earlier = {start.get("inode") for start in read_events(folder, "start")} - {None}
    return {"inode": inode, "path_sha": path_sha, "is_copy": bool(earlier) and inode not in earlier}


def with_its_repo(given: Settings) -> Settings:
    """Before any checkpoint is read: the newest may be on the Hub, and after --prune none is here."""
    folder = run_folder(given)
    if given.resume == "never" or not (folder / POINTER).exists():
        return given
    launch, place = last_launch(folder), place_of(folder)
    settings = with_folders_repo(given, launch.get("settings") or {})
    if (repo := settings.hub_repo) == given.hub_repo:
        return settings
    apart = "To go on apart from that, give --hub-repo another repo, or `none`."
    # Some file systems number their inodes anew whenever they are mounted.
    if place["is_copy"] and place["path_sha"] != launch.get("path_sha"):
        raise InputError(
            f"{folder} is a copy of the folder that pushes to {repo}, or has moved from another disk.",
            f"To take that repo over, give --hub-repo {repo}. {apart}",
        )
    own = list(read_events(folder, "start"))
    if any(start.get("is_copy") and start not in own for start in _starts_on_hub(settings)):
        raise InputError(
            f"Since the last launch in {folder}, a copy of it has taken {repo} over.",
            f"To go on from whichever of the two is further, give --hub-repo {repo}. {apart}",
        )
    return settings


def require_whole_command(given: Settings, stored: Checkpoint | None) -> None:
    """With no checkpoint to inherit from, `--out` alone would put the demo in the place of the user's run."""
    folder = run_folder(given)
    if not is_demo(given) or (stored and stored.records.settings.settings["data"]):
        (folder / NOT_THE_DEMO).touch()
    elif stored is None and (place := _place_of_a_users_run(given, folder)):
        why = "--resume never takes no settings from it" if given.resume == "never" else "it has no checkpoint yet"
        raise InputError(
            f"A run was begun in {place}, but {why}, so this command would train the demo there.",
            "Give the run's whole command, with its model and its --data. The demo needs a place of its own.",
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
            content = HubStore(settings.hub_repo, settings.hub_patience).read(EVENTS) or b""
            return list(events_in(content.splitlines(), "start"))
    return []
