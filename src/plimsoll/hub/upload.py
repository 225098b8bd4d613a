"""The one verified upload: commit files, read them back, and send again what arrived wrong."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from plimsoll.hub.repo import RemoteFile, Repo, by_lfs, without_progress_bars
from plimsoll.hub.retries import HubError
from plimsoll.storage.contents import Files, ProgressCallback, damage_by, damage_in, silently
from plimsoll.storage.files import DamageError, FileEntry

log = logging.getLogger(__name__)

Outgoing = Mapping[str, tuple[Path | bytes, FileEntry]]
"""Each file's content, and what that should hash to, by its path in the repo."""
VerifyBy = Literal["download", "metadata"]

_UPLOAD_TRIES = 3
# The Hub advises fewer than 100 files in a commit, and allows only so many commits in an hour.
_COMMIT_FILES = 96
_COMMIT_BYTES = 4 << 30


class FileChangedError(HubError):
    """A local file is no longer what was hashed, so sending it again cannot help."""


def upload_verified(
    repo: Repo,
    message: str,
    files: Outgoing,
    *,
    present: Collection[str] = (),
    verify_by: VerifyBy = "download",
    in_batches: bool = False,
    progress: ProgressCallback = silently,
) -> dict[str, RemoteFile]:
    """Make the repo hold `files`, and return them as the Hub listed them when they passed.

    Those that are `present` already are sent only if they fail the check. The rest go in one commit, or `in_batches`,
    from which an interrupted upload can continue.
    """
    passed: dict[str, RemoteFile] = {}
    to_send = {path: each for path, each in files.items() if path not in present}
    for attempt in range(1, _UPLOAD_TRIES + 1):
        with by_lfs() if attempt > 1 else nullcontext():
            _send(repo, message, to_send, in_batches, progress)
        unchecked = {path: entry for path, (_, entry) in files.items() if path not in passed}
        good, damage = inspect(repo, unchecked, verify_by, progress)
        passed |= good
        if not damage:
            return passed
        to_send = {path: files[path] for path in damage}
        require_unchanged(to_send)
        _purge_wrong_blobs(repo, {path: unchecked[path].sha256 for path in damage})
        problems = "; ".join(damage.values())
        if attempt < _UPLOAD_TRIES:
            log.warning("In %s, %s. Sending it again.", repo.name, problems)
    raise HubError(
        f"In {repo.name}, {problems}, after {_UPLOAD_TRIES} uploads.",
        "Check that the repo's .gitignore does not exclude it, and run the same command again.",
    )


def inspect(
    repo: Repo, expected: Files, verify_by: VerifyBy, progress: ProgressCallback = silently
) -> tuple[dict[str, RemoteFile], dict[str, str]]:
    """The files that are right at the branch's head, and what is wrong with each of the others."""
    good: dict[str, RemoteFile] = {}

    def damage_at(revision: str) -> dict[str, str]:
        listed = repo.find(expected.keys(), revision)

        def check(path: str, entry: FileEntry) -> None:
            if (file := listed.get(path)) is None:
                raise DamageError(f"{path} is missing")
            if file.size != entry.size or file.sha256 not in (None, entry.sha256):
                raise DamageError(f"{path} does not match its SHA-256")
            # The Hub keeps no SHA-256 of a small file.
            if verify_by == "download" or file.sha256 is None:
                repo.check(path, revision, entry)
            good[path] = file

        # What passed before the branch moved is not downloaded again.
        waiting = {path: expected[path] for path in sorted(expected.keys() - good.keys())}
        return damage_by(check, waiting, "Verifying", progress)

    return good, repo.at_head(damage_at)


def require_unchanged(files: Outgoing) -> None:
    for source, entry in files.values():
        if isinstance(source, Path) and damage_in(source.parent, {source.name: entry}):
            raise FileChangedError(
                f"{source} has changed during the upload.",
                "Stop whatever writes to the folder, and run the same command again.",
            ) from None


def _send(repo: Repo, message: str, files: Outgoing, in_batches: bool, progress: ProgressCallback) -> None:
    sizes, done = {path: entry.size for path, (_, entry) in files.items()}, 0
    batches: Iterable[list[str]] = _batches(sizes) if in_batches else [list(files)]
    for batch in filter(None, batches):
        try:
            with without_progress_bars():
                repo.commit(message, {path: files[path][0] for path in batch})
        except (OSError, ValueError, RuntimeError):
            # The library's words for a file that is gone.
            require_unchanged({path: files[path] for path in batch})
            raise
        done += sum(sizes[path] for path in batch)
        progress("Uploading", done, sum(sizes.values()))


def _batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    batch: list[str] = []
    for path in sizes:
        batch.append(path)
        if len(batch) == _COMMIT_FILES or sum(sizes[each] for each in batch) >= _COMMIT_BYTES:
            yield batch
            batch = []
    yield batch


def _purge_wrong_blobs(repo: Repo, damaged: Mapping[str, str]) -> None:
    """The Hub does not ask for content that it believes it has, so a wrong blob must go before it can be replaced."""
    listed = repo.at_head(lambda head: repo.find(damaged.keys(), head))
    repo.purge({damaged[path] for path, file in listed.items() if file.sha256 == damaged[path]}, rewrite_history=False)
