"""`plimsoll publish` for a mix, and `plimsoll verify`: hashing a mix or a synced folder again, here or on the Hub."""

import logging
from collections.abc import Mapping
from pathlib import Path

from plimsoll.config.units import format_size
from plimsoll.corpus.description import card
from plimsoll.data.shards.mix import read_manifest, require_intact
from plimsoll.data.shards.mix_manifest import MixManifest
from plimsoll.errors import CheckpointError, InputError
from plimsoll.hub.folders import FolderUpload, damage_in_repo, read_contents
from plimsoll.hub.ownership import own_card, sealed_card
from plimsoll.hub.repo import Repo
from plimsoll.hub.retries import HubError, MovedError, RepoMissingError
from plimsoll.hub.workspace import Workspace
from plimsoll.storage.contents import Contents, ProgressCallback, damage_in, described, silently
from plimsoll.storage.files import DamageError

log = logging.getLogger(__name__)


_MOST_PROBLEMS_SHOWN = 20


def publish_mix(
    folder: Path, name: str, public: bool = False, dry_run: bool = False, progress: ProgressCallback = silently
) -> None:
    manifest = read_manifest(folder)
    require_intact(folder, manifest.files, progress)
    text = own_card(folder) or sealed_card(card(manifest, name))
    size = described(manifest.files)
    if dry_run:
        log.info("%s", text.decode(errors="replace"))
        for file, entry in manifest.files.items():
            log.info("%12s  %s", format_size(entry.size), file)
        log.info("%s would get that card, the manifest and %s. Nothing was sent.", name, size)
        return
    repo = Repo(name, "dataset", public=public)
    is_private = repo.ensure_writable()
    FolderUpload.plan(repo, folder, manifest).publish("Publish a mix", text, progress)
    log.info("%s (%s) holds %s, verified.", name, "private" if is_private else "public", size)
    log.info("To train on exactly this: plimsoll train --data %s --data-revision %s", name, repo.head())


def verify_folder(folder: Path, progress: ProgressCallback = silently) -> Contents:
    is_workspace = (folder / Workspace.FILE).exists() and not (folder / MixManifest.FILE).exists()
    try:
        contents = Workspace.read(folder / Workspace.FILE) if is_workspace else read_manifest(folder)
    except DamageError as error:
        raise _failed(folder, {Workspace.FILE: str(error)}) from None
    if damage := damage_in(folder, contents.files, progress):
        raise _failed(folder, damage)
    return contents


def verify_repo(
    name: str, revision: str = "main", with_token: bool = False, progress: ProgressCallback = silently
) -> Contents:
    repo = Repo(name, "dataset", revision, anonymous=not with_token)
    try:
        head = repo.head()
        contents = read_contents(repo, MixManifest, head) or read_contents(repo, Workspace, head)
    except RepoMissingError:
        fix = "Check the name and HF_TOKEN." if with_token else "Check the name. A private repo needs --with-token."
        fix += " A model is verified by `plimsoll publish --verify-only`."
        raise HubError(f"{name} is neither a folder here nor a data set that can be seen on the Hub.", fix) from None
    except MovedError:
        raise InputError(f"{name} has no revision called {revision}.", "Check --revision.") from None
    except DamageError as error:
        raise _failed(name, {"": str(error)}) from None
    if contents is None:
        raise CheckpointError(
            f"{name} has no {MixManifest.FILE}: it is not a mix, or its upload has not finished.",
            "If it is yours, run `plimsoll publish` again.",
        )
    if damage := damage_in_repo(repo, head, contents.files, progress):
        raise _failed(name, damage)
    return contents


def _failed(place: object, damage: Mapping[str, str]) -> CheckpointError:
    problems = list(damage.values())
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        problems[_MOST_PROBLEMS_SHOWN:] = [f"and {len(problems) - _MOST_PROBLEMS_SHOWN:,} more"]
    return CheckpointError(
        "\n  ".join([f"{place} fails verification:", *problems]),
        "Copy it again from an intact one. On the Hub, the same `plimsoll publish` or `sync push` mends it.",
    )
