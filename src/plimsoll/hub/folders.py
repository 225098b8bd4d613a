"""Copying a folder that has a table of contents to and from a Hub repo: verified, and able to continue.

An upload adds new files in as many commits as they need. Whatever would spoil the copy that the repo holds already
waits for the last commit, which also carries the table. So at any moment the table describes a whole copy.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from plimsoll.errors import InputError
from plimsoll.hub.credentials import require_no_secret
from plimsoll.hub.ownership import CARD, card_files, copy_aside, holds, users_in_repo
from plimsoll.hub.repo import RemoteFile, Repo, without_progress_bars
from plimsoll.hub.retries import HubError, RepoMissingError
from plimsoll.hub.upload import FileChangedError, Outgoing, upload_verified
from plimsoll.storage.contents import (
    Contents,
    Files,
    ProgressCallback,
    damage_by,
    damage_in,
    entry_of,
    silently,
    total_size,
)
from plimsoll.storage.files import DamageError, move_into_place
from plimsoll.storage.ownership import followed

C = TypeVar("C", bound=Contents)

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


def damage_in_repo(repo: Repo, revision: str, files: Files, progress: ProgressCallback = silently) -> dict[str, str]:
    """Download and hash `files`, keep none, and tell what is wrong with each that is not intact."""
    return damage_by(lambda name, entry: repo.check(name, revision, entry), files, "Verifying", progress)


def download(repo: Repo, revision: str, files: Files, folder: Path, progress: ProgressCallback = silently) -> Files:
    """Fetch, and name, those of `files` that `folder` lacks or has otherwise. A file gets its name once it is whole."""
    wanted, done = {name: files[name] for name in damage_in(folder, files, progress)}, 0
    for name, entry in wanted.items():
        # Named by content, so that the next attempt replaces what a kill has left.
        place = followed(folder / name) if (folder / name).is_symlink() else folder / name
        unfinished = (folder if place == folder / name else place.parent) / f".download-{entry.sha256}"
        try:
            repo.download(name, revision, unfinished, entry)
            place.parent.mkdir(parents=True, exist_ok=True)
            move_into_place(unfinished, place)
        finally:
            unfinished.unlink(missing_ok=True)
        done += entry.size
        progress("Downloading", done, total_size(wanted))
    return wanted


@dataclass(frozen=True)
class FolderUpload:
    """What it takes to make a repo hold a folder. Files that no table has named are never deleted."""

    repo: Repo
    folder: Path
    contents: Contents
    listed: Mapping[str, RemoteFile]
    """What the repo has now."""
    previous: Files
    """What its table names."""
    has_damaged_table: bool
    to_send: Files
    to_delete: list[str]

    @classmethod
    def plan(cls, repo: Repo, folder: Path, contents: Contents) -> "FolderUpload":
        """Only reads, and takes a repo that cannot be seen for an empty one."""
        listed: dict[str, RemoteFile] = {}
        previous: Files | None = {}
        with suppress(RepoMissingError):
            head = repo.head()
            listed, previous = repo.files(head), _files_named(repo, type(contents), head)
        _refuse_another_kind(repo, listed, contents)
        to_send = {name: e for name, e in contents.files.items() if not holds(listed.get(name), folder / name, e)}
        to_delete = [name for name in previous or {} if name in listed and name not in contents.files]
        return cls(repo, folder, contents, listed, previous or {}, previous is None, to_send, to_delete)

    def users_files(self) -> list[str]:
        """Those that the upload would replace or delete, and that were added or edited behind the table's back."""
        return users_in_repo(self.repo, self.listed, (*self.to_send, *self.to_delete), self.previous)

    def publish(self, message: str, card: bytes, progress: ProgressCallback = silently) -> None:
        require_no_secret(card, CARD)
        copy_aside(self.repo, self.listed, self.users_files())
        self.run(message, card_files(self.repo, self.listed, card), progress)

    def run(
        self, message: str, extras: Mapping[str, bytes] | None = None, progress: ProgressCallback = silently
    ) -> None:
        """`extras`, such as a card, go up with the table, and may be edited on the Hub since it does not name them."""
        for name in self.to_send:
            # The upload names a file that is gone.
            with suppress(FileNotFoundError):
                require_no_secret(self.folder / name, name)
        copy_aside(self.repo, self.listed, [self.contents.FILE] * self.has_damaged_table)
        # Another kind's table, sent ahead of our own, would make an interrupted upload pass for that kind.
        replacing = {name for name in self.to_send if name in self.previous or name in TABLES}
        # What an earlier upload verified is not downloaded again, unless a check is all that there is to do.
        trusted = self.previous.items() if self.to_send else {}.items()
        ahead = [name for name, e in self.contents.files.items() if (name, e) not in trusted and name not in replacing]
        table, file = self.contents.to_bytes(), self.contents.FILE
        last = {name: self.folder / name for name in replacing} | dict(extras or {}) | {file: table}
        upload = partial(upload_verified, self.repo, in_batches=True, progress=progress)
        with self._blaming_changed_files():
            upload(f"{message}: files", self._outgoing(ahead), present=ahead - self.to_send.keys())
            with without_progress_bars():
                self.repo.at_head(lambda head: self._commit_table(message, last, table, head))
            upload("Replace damaged files", self._outgoing(replacing), present=replacing)
        # It is never sent again, since what is there instead may be another writer's.
        if damage := damage_in_repo(self.repo, self.repo.head(), {file: entry_of(table)}):
            raise HubError(
                f"{self.repo.name} does not hold what was sent: {damage[file]}.",
                "Check that the repo's .gitignore does not exclude it, and run the same command again.",
            )

    def _commit_table(self, message: str, add: Mapping[str, Path | bytes], table: bytes, head: str) -> None:
        listed, file = self.repo.files(head), self.contents.FILE
        # A table that has changed is our own, if an attempt that seemed to fail has landed.
        if listed.get(file) != self.listed.get(file) and self.repo.read(file, head) != table:
            raise HubError(
                f"Something else has uploaded to {self.repo.name} meanwhile.",
                "Let it finish. Then run the same command again, if this upload is to replace that one.",
            )
        self.repo.commit(message, add, [name for name in self.to_delete if name in listed], parent=head)

    def _outgoing(self, names: Iterable[str]) -> Outgoing:
        return {name: (self.folder / name, self.contents.files[name]) for name in names}

    @contextmanager
    def _blaming_changed_files(self) -> Iterator[None]:
        """In a folder of the user's, a file that changes is bad input, and no fault of the Hub."""
        try:
            yield
        except FileChangedError as error:
            raise InputError(error.cause, error.fix) from None


def _refuse_another_kind(repo: Repo, listed: Mapping[str, RemoteFile], contents: Contents) -> None:
    table = next((name for name in TABLES if name in listed), contents.FILE)
    if table != contents.FILE:
        raise InputError(f"{repo.name} holds {TABLES[table]}, which this upload could spoil.", "Name another --repo.")


def _files_named(repo: Repo, kind: type[Contents], revision: str) -> Files | None:
    """`None` if the table is damaged."""
    with suppress(DamageError):
        contents = read_contents(repo, kind, revision)
        return {} if contents is None else contents.files
    return None
