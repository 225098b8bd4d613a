"""Putting files into a repo, and seeing that the right bytes are there."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from plimsoll.hub.repo import RemoteFile, Repo
from plimsoll.hub.retries import HubError
from plimsoll.storage.files import DamageError, FileEntry

log = logging.getLogger(__name__)

Method = Literal["download", "metadata"]

_UPLOAD_TRIES = 3


def put_verified(
    repo: Repo, message: str, files: Mapping[str, tuple[Path, FileEntry]], method: Method
) -> dict[str, RemoteFile]:
    """Commit `files`, and send again whatever arrives wrong. Returns them as the Hub listed them when they passed."""
    passed: dict[str, RemoteFile] = {}
    for _ in range(_UPLOAD_TRIES):
        to_send = {path: each for path, each in files.items() if path not in passed}
        repo.commit(message, {path: source for path, (source, _) in to_send.items()})
        good, damage = inspect(repo, {path: entry for path, (_, entry) in to_send.items()}, method)
        passed |= good
        if not damage:
            return passed
        problem = next(iter(damage.values()))
        log.warning("In %s, %s. Sending it again.", repo.name, problem)
        _purge_wrong_blobs(repo, {path: files[path][1].sha256 for path in damage})
    raise HubError(
        f"In {repo.name}, {problem}, after {_UPLOAD_TRIES} uploads.",
        "Check that the repo's .gitignore does not exclude it, and run the same command again.",
    )


def inspect(
    repo: Repo, expected: Mapping[str, FileEntry], method: Method
) -> tuple[dict[str, RemoteFile], dict[str, DamageError]]:
    """The files that are right, and what is wrong with each of the others."""
    good: dict[str, RemoteFile] = {}
    damage: dict[str, DamageError] = {}

    def at(revision: str) -> None:
        listed = repo.find(expected.keys(), revision)
        for path in sorted(expected.keys() - good.keys() - damage.keys()):
            try:
                good[path] = _check(repo, path, revision, listed.get(path), expected[path], method)
            except DamageError as error:
                damage[path] = error

    repo.at_head(at)
    return good, damage


def _purge_wrong_blobs(repo: Repo, damaged: Mapping[str, str]) -> None:
    """The Hub does not ask for content that it believes it has, so a wrong blob must go before it can be replaced."""
    listed = repo.at_head(lambda head: repo.find(damaged.keys(), head))
    repo.purge({damaged[path] for path, file in listed.items() if file.sha256 == damaged[path]}, rewrite_history=False)


def _check(
    repo: Repo, path: str, revision: str, listed: RemoteFile | None, entry: FileEntry, method: Method
) -> RemoteFile:
    if listed is None:
        raise DamageError(f"{path} is missing")
    if listed.size != entry.size or listed.sha256 not in (None, entry.sha256):
        raise DamageError(f"{path} does not match its SHA-256")
    # The Hub keeps no SHA-256 of a small file.
    if method == "download" or listed.sha256 is None:
        repo.check(path, revision, entry)
    return listed
