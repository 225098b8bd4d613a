"""Copying a folder that has a table of contents to and from a Hub repo: verified, and able to continue.

An upload adds new files in as many commits as they need. Whatever would spoil the copy that the repo holds already
waits for the last commit, which also carries the table. So at any moment the table describes a whole copy.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from plimsoll.errors import InputError
from plimsoll.hub.repo import RemoteFile, Repo, without_progress_bars
from plimsoll.hub.retries import HubError, RepoMissingError
from plimsoll.storage.contents import Contents, Progress, damage_by, damage_in, entry_of, silently, total_size
from plimsoll.storage.files import DamageError, FileEntry, move_into_place

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Contents)
Files = Mapping[str, FileEntry]

# The Hub advises fewer than 100 files in a commit, and allows only so many commits in an hour.
_COMMIT_FILES = 96
_COMMIT_BYTES = 4 << 30

TABLES = {
    ".plimsoll-sync.json": "a synced folder",
    "mix-manifest.json": "a published mix",
    "release.json": "a published model",
}
"""What a repo holds, by the first of these that it has: a synced folder may have the others among its files."""


def read_contents(repo: Repo, kind: type[C], revision: str) -> C | None:
    """`None` is a confirmed absence."""
    content = repo.read(kind.FILE, revision)
    return None if content is None else kind.parse(content, kind.FILE)


def damage_in_repo(repo: Repo, revision: str, files: Files, progress: Progress = silently) -> dict[str, str]:
    """Download and hash `files`, keep none, and tell what is wrong with each that is not intact."""
    return damage_by(lambda name, entry: repo.check(name, revision, entry), files, "Verifying", progress)


def download(repo: Repo, revision: str, files: Files, folder: Path, progress: Progress = silently) -> Files:
    """Fetch, and name, those of `files` that `folder` lacks or has otherwise. A file gets its name once it is whole."""
    wanted, done = {name: files[name] for name in damage_in(folder, files, progress)}, 0
    for name, entry in wanted.items():
        # Named by content, so that the next attempt replaces what a kill has left.
        partial = folder / f".download-{entry.sha256}"
        try:
            repo.download(name, revision, partial, entry)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            move_into_place(partial, folder / name)
        finally:
            partial.unlink(missing_ok=True)
        done += entry.size
        progress("Downloading", done, total_size(wanted))
    return wanted


def open_for_writing(repo: Repo, private: bool) -> bool:
    """Create the repo if there is none, and tell whether it is private. What is meant to be private stays so."""
    is_private = repo.ensure_writable(private)
    if private and not is_private:
        raise InputError(
            f"{repo.name} is public, and this upload is meant to be private.",
            "Make the repo private on the Hub, name another, or use --no-private.",
        )
    return is_private


@dataclass(frozen=True)
class Upload:
    """What it takes to make a repo hold a folder. Files that no table has named are never deleted."""

    repo: Repo
    folder: Path
    contents: Contents
    listed: Mapping[str, RemoteFile]
    """What the repo has now."""
    previous: Files
    """What its table names."""
    to_send: Files
    to_delete: list[str]

    @classmethod
    def plan(cls, repo: Repo, folder: Path, contents: Contents) -> "Upload":
        """Only reads, and takes a repo that cannot be seen for an empty one."""
        listed: dict[str, RemoteFile] = {}
        previous: Files = {}
        with suppress(RepoMissingError):
            head = repo.head()
            listed, previous = repo.files(head), _files_named(repo, type(contents), head)
        _refuse_another_kind(repo, listed, contents)
        to_send = {name: e for name, e in contents.files.items() if not _is_listed(listed.get(name), folder / name, e)}
        to_delete = [name for name in previous if name in listed and name not in contents.files]
        return cls(repo, folder, contents, listed, previous, to_send, to_delete)

    def run(self, message: str, extras: Mapping[str, bytes] | None = None, progress: Progress = silently) -> None:
        """`extras`, such as a card, go up with the table, and may be edited on the Hub since it does not name them."""
        # Another kind's table, sent ahead of our own, would make an interrupted upload pass for that kind.
        replacing = {name: entry for name, entry in self.to_send.items() if name in self.previous or name in TABLES}
        adding, done = {name: entry for name, entry in self.to_send.items() if name not in replacing}, 0
        for batch in _commits(adding):
            self._commit_files(f"{message}: files", batch)
            done += total_size(batch)
            progress("Uploading", done, total_size(self.to_send))
        # What an earlier upload verified is not downloaded again, unless a check is all that there is to do.
        trusted = self.previous.items() if self.to_send else {}.items()
        waiting = {name: e for name, e in self.contents.files.items() if (name, e) not in trusted}
        self._verify({name: entry for name, entry in waiting.items() if name not in replacing}, progress)
        table = self.contents.to_bytes()
        last = {name: self.folder / name for name in replacing} | dict(extras or {}) | {self.contents.FILE: table}
        with self._sending(replacing):
            self.repo.at_head(lambda head: self._commit_table(message, last, table, head))
        self._verify(replacing, progress)
        if damage := damage_in_repo(self.repo, self.repo.head(), {self.contents.FILE: entry_of(table)}):
            raise self._not_stored(damage)

    def _commit_files(self, message: str, files: Files) -> None:
        with self._sending(files):
            self.repo.commit(message, {name: self.folder / name for name in files})

    def _commit_table(self, message: str, add: Mapping[str, Path | bytes], table: bytes, head: str) -> None:
        listed, file = self.repo.files(head), self.contents.FILE
        # A table that has changed is our own, if an attempt that seemed to fail has landed.
        if listed.get(file) != self.listed.get(file) and self.repo.read(file, head) != table:
            raise HubError(
                f"Something else has uploaded to {self.repo.name} meanwhile.",
                "Let it finish. Then run the same command again, if this upload is to replace that one.",
            )
        self.repo.commit(message, add, [name for name in self.to_delete if name in listed], parent=head)

    def _verify(self, files: Files, progress: Progress) -> None:
        """Read `files` back, and send once more those that come back wrong."""
        damage = damage_in_repo(self.repo, self.repo.head(), files, progress)
        if not damage:
            return
        wrong = {name: files[name] for name in damage}
        self._require_unchanged(wrong)
        log.warning("In %s, %s. It is sent again.", self.repo.name, "; ".join(damage.values()))
        # The Hub takes no bytes for a hash that it believes it has.
        self.repo.purge({entry.sha256 for entry in wrong.values()}, rewrite_history=False)
        for batch in _commits(wrong):
            self._commit_files("Replace damaged files", batch)
        if damage := damage_in_repo(self.repo, self.repo.head(), wrong, progress):
            raise self._not_stored(damage)

    @contextmanager
    def _sending(self, files: Files) -> Iterator[None]:
        try:
            with without_progress_bars():
                yield
        except (OSError, ValueError):
            # The library's words for a file that is gone.
            self._require_unchanged(files)
            raise

    def _require_unchanged(self, files: Files) -> None:
        if changed := damage_in(self.folder, files):
            raise InputError(
                f"{self.folder / next(iter(changed))} has changed during the upload.",
                "Stop whatever writes to the folder, and run the same command again.",
            ) from None

    def _not_stored(self, damage: Mapping[str, str]) -> HubError:
        return HubError(
            f"{self.repo.name} does not hold what was sent: {'; '.join(damage.values())}.",
            "Check that the repo's .gitignore leaves out none of the files, and run the same command again.",
        )


def _refuse_another_kind(repo: Repo, listed: Mapping[str, RemoteFile], contents: Contents) -> None:
    table = next((name for name in TABLES if name in listed), contents.FILE)
    if table != contents.FILE:
        raise InputError(f"{repo.name} holds {TABLES[table]}, which this upload could spoil.", "Name another --repo.")


def _files_named(repo: Repo, kind: type[Contents], revision: str) -> Files:
    try:
        contents = read_contents(repo, kind, revision)
    except DamageError as error:
        log.warning("In %s, %s. It is replaced.", repo.name, error)
        return {}
    return {} if contents is None else contents.files


def _is_listed(listed: RemoteFile | None, path: Path, entry: FileEntry) -> bool:
    """Whether the Hub's listing claims to have this content."""
    if listed is None or listed.size != entry.size:
        return False
    return listed.holds(path.read_bytes()) if listed.sha256 is None else listed.sha256 == entry.sha256


def _commits(files: Files) -> Iterator[Files]:
    batch: dict[str, FileEntry] = {}
    for name, entry in files.items():
        batch[name] = entry
        if len(batch) == _COMMIT_FILES or total_size(batch) >= _COMMIT_BYTES:
            yield batch
            batch = {}
    if batch:
        yield batch
