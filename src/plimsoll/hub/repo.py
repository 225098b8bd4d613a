"""A branch of a Hub repo, read only at known revisions and never through a cache.

`hf_hub_download` answers an outage with an old file, or with an error that looks like "no such file", and checks only
sizes. Here an absence is what a listing confirms, and every byte that arrives is hashed.
"""

import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from plimsoll.errors import InputError, first_line
from plimsoll.hub.redaction import redacted
from plimsoll.hub.retries import (
    HubError,
    MovedError,
    RepoMissingError,
    Retrier,
    StorageFullError,
    is_the_hubs,
    xet_status,
)
from plimsoll.storage.files import MAX_RECORD_BYTES, DamageError, FileEntry

log = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_PATIENCE_SECONDS = 600.0
_MOST_CONFLICTS = 20
# A folder may have any number of files, and one request should stay small.
_PATHS_PER_REQUEST = 100
_BLOCK_BYTES = 1 << 20
# Bytes that went wrong on the way should not be blamed on the stored copy.
_DOWNLOAD_TRIES = 2


class PublicRepoError(InputError, HubError):
    """The repo is public, unasked. Like any refusal of the Hub's, it does not stop a run that is under way."""


@dataclass(frozen=True)
class RemoteFile:
    size: int
    blob_id: str
    """Git's name for the content. It changes whenever the content does."""
    sha256: str | None
    """Of a large file, as its uploader declared it. The Hub keeps none for a small one."""

    def holds(self, content: bytes) -> bool:
        if self.sha256 is not None:
            return hashlib.sha256(content).hexdigest() == self.sha256
        algorithm = "sha256" if len(self.blob_id) == 64 else "sha1"
        return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest() == self.blob_id


class Repo:
    """Without `public`, it is created private, and nothing is sent to it while it is public."""

    def __init__(
        self,
        name: str,
        kind: Literal["model", "dataset"] = "model",
        branch: str = "main",
        anonymous: bool = False,
        patience: float = DEFAULT_PATIENCE_SECONDS,
        public: bool = False,
    ) -> None:
        self.name, self.kind, self.branch, self._public = name, kind, branch, public
        self._token: Literal[False] | None = False if anonymous else None
        self._api = hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=self._token)
        self._retry = Retrier(name, patience)
        self._where: dict[str, Any] = {"repo_id": name, "repo_type": kind}

    def abandon(self) -> None:
        """From any thread: make no further request."""
        self._retry.abandon()

    def ensure_writable(self) -> bool:
        """Create the repo if there is none, and tell whether it is private. Only a commit proves the right to write."""
        if hub.get_token() is None:
            raise HubError(
                f"Writing to {self.name} needs a Hugging Face token, and there is none.",
                "Set HF_TOKEN, or run `hf auth login`, with a token that can write.",
            )
        with suppress(RepoMissingError):
            return self._retry("read", self._check_visibility)
        self._retry("create", lambda: self._api.create_repo(**self._where, private=not self._public, exist_ok=True))
        return self._retry("read", self._check_visibility)

    def head(self) -> str:
        """Raises `RepoMissingError` if there is no such repo, and `MovedError` if there is no such branch."""
        return str(self._retry("read", partial(self._info, self.branch)).sha)

    def at_head(self, work: Callable[[str], T]) -> T:
        """`work(head)`, again from the new head for as long as it finds that the branch has moved."""
        for _ in range(_MOST_CONFLICTS):
            head = self.head()
            with suppress(MovedError):
                return work(head)
        return work(self.head())

    def files(self, revision: str, folder: str = "") -> dict[str, RemoteFile]:
        """All files under `folder`, by their path in the repo."""

        def listing() -> dict[str, RemoteFile]:
            with suppress(RemoteEntryNotFoundError):
                tree = self._api.list_repo_tree(
                    **self._where, path_in_repo=folder or None, recursive=True, revision=revision
                )
                return _by_path(tree)
            return {}

        return self._retry("list", listing)

    def find(self, paths: Collection[str], revision: str) -> dict[str, RemoteFile]:
        """Those of `paths` that exist."""

        def ask(some: list[str]) -> dict[str, RemoteFile]:
            return _by_path(self._api.get_paths_info(**self._where, paths=some, revision=revision))

        wanted, found = list(paths), dict[str, RemoteFile]()
        for start in range(0, len(wanted), _PATHS_PER_REQUEST):
            found |= self._retry("read", partial(ask, wanted[start : start + _PATHS_PER_REQUEST]))
        return found

    def read(self, path: str, revision: str, listed: RemoteFile | None = None) -> bytes | None:
        """A small file. `None` is a confirmed absence."""
        listed = listed or self.find([path], revision).get(path)
        if listed is None:
            return None
        if listed.size > MAX_RECORD_BYTES:
            raise DamageError(f"{path} is too large to be one of Plimsoll's")
        for _ in range(_DOWNLOAD_TRIES):
            try:
                content = self._stream(path, revision, listed.size, b"".join)
            except StorageFullError as error:
                # Pruning, the usual advice, has to read such files too.
                raise HubError(error.cause, "Free some storage in your settings on the Hub, or buy more.") from None
            if listed.holds(content):
                return content
        problem = f"{path} does not match the Hub's own hash of it"
        if listed.sha256 is None:
            # Git names a small file by its content, so the fault is on the way.
            raise HubError(f"In {self.name}, {problem}.", "Check the network, and run the same command again.")
        raise DamageError(problem)

    def read_range(self, path: str, revision: str, start: int, stop: int) -> bytes:
        """Only a whole file has a hash, so these bytes are checked by their length alone."""
        content = self._stream(path, revision, stop - start, b"".join, start)
        if len(content) != stop - start:
            raise DamageError(f"{path} has no bytes {start:,} to {stop:,}")
        return content

    def check(self, path: str, revision: str, entry: FileEntry) -> None:
        """Download and hash a file, and keep none of it."""
        self.download(path, revision, Path(os.devnull), entry)

    def download(self, path: str, revision: str, to: Path, entry: FileEntry) -> None:
        """`to` is written in place, so it should lie aside until this has returned."""

        def write_and_hash(blocks: Iterable[bytes]) -> str:
            digest = hashlib.sha256()
            with to.open("wb") as file:
                for block in blocks:
                    digest.update(block)
                    file.write(block)
            return digest.hexdigest()

        to.parent.mkdir(parents=True, exist_ok=True)
        if all(
            self._stream(path, revision, entry.size, write_and_hash) != entry.sha256 for _ in range(_DOWNLOAD_TRIES)
        ):
            raise DamageError(f"{path} does not match its SHA-256")

    def commit(
        self,
        message: str,
        add: Mapping[str, Path | bytes] | None = None,
        delete: Iterable[str] = (),
        parent: str | None = None,
    ) -> str:
        """One atomic commit; returns the new head. It may have landed even if this raises.

        `MovedError` means that the head is not `parent`, or that a file to delete is gone. A commit that would change
        nothing succeeds whatever `parent` is.
        """
        deletions = [hub.CommitOperationDelete(path, is_folder=False) for path in delete]

        def send() -> str:
            additions = [hub.CommitOperationAdd(path, content) for path, content in (add or {}).items()]
            if additions:
                self._require_consent()
                self._transfer(additions)
            if any(isinstance(content, Path) for content in (add or {}).values()):
                # Files may take an hour, and nobody can read them until they are committed.
                self._require_consent()
            options: dict[str, Any] = {"commit_message": message, "revision": self.branch, "parent_commit": parent}
            return str(self._api.create_commit(**self._where, operations=[*additions, *deletions], **options).oid)

        return self._retry("write to", send)

    def claim_branch(self, folder: str) -> bool:
        """Make the branch exist, with nothing on it but `folder`. Tells whether anything had to go.

        A new branch starts as a copy of `main`, and would keep the large files on that from ever being purged.
        """

        def clear(head: str) -> bool:
            inherited = [path for path in self.files(head) if not path.startswith((f"{folder}/", ".gitattributes"))]
            if inherited:
                self.commit("Drop what came from main", delete=inherited, parent=head)
            return bool(inherited)

        self._retry("branch", lambda: self._api.create_branch(**self._where, branch=self.branch, exist_ok=True))
        return self.at_head(clear)

    def squash(self) -> None:
        """Destroy this branch's history."""
        self._retry("squash", lambda: self._api.super_squash_history(**self._where, branch=self.branch))

    def other_heads(self) -> set[str]:
        """The revisions of all other branches, tags and pull requests."""
        refs = self._retry("list", lambda: self._api.list_repo_refs(**self._where, include_pull_requests=True))
        others = [*refs.branches, *refs.converts, *refs.tags, *(refs.pull_requests or [])]
        return {ref.target_commit for ref in others if ref.ref != f"refs/heads/{self.branch}"}

    def purge(self, hashes: Collection[str], rewrite_history: bool = True) -> None:
        """Destroy large files by content, under every name and in every commit. Only this frees quota."""

        def destroy() -> None:
            doomed = [blob for blob in self._api.list_lfs_files(**self._where) if blob.file_oid in hashes]
            self._api.permanently_delete_lfs_files(**self._where, lfs_files=doomed, rewrite_history=rewrite_history)

        if hashes:
            self._retry("free storage in", destroy)

    def _info(self, revision: str) -> Any:
        # Unless fields are named, the answer lists every file.
        fields: Any = ["sha", "private"]
        return self._api.repo_info(**self._where, revision=revision, expand=fields)

    def _check_visibility(self) -> bool:
        """Whether the repo is private. Raises if it has to be."""
        is_private = bool(self._info("main").private)
        if not (is_private or self._public):
            raise PublicRepoError(
                f"{self.name} is public, so anyone could download what is sent to it.",
                "Make the repo private on the Hub, or name another. If it is meant to be public, give --public.",
            )
        return is_private

    def _require_consent(self) -> None:
        if not self._public:
            self._check_visibility()

    def _transfer(self, additions: list[hub.CommitOperationAdd]) -> None:
        """Send the large files, ahead of their commit."""
        send = partial(self._api.preupload_lfs_files, **self._where, revision=self.branch, free_memory=False)
        try:
            send(additions=additions)
        except Exception as error:
            if xet_status(error) and "xet-write-token" in str(error):
                self._ask_for_xet_token()
            elif xet_status(error) in (400, 404):
                log.info("%s does not take these files by Xet, so they go by LFS.", self.name)
                with by_lfs():
                    send(additions=additions)
                return
            if isinstance(error, RuntimeError) and error.__cause__ is None and not is_the_hubs(error):
                raise HubError(
                    f"Cannot upload to {self.name}: {redacted(first_line(error))}",
                    "Run the same command again. If it fails again, set HF_HUB_DISABLE_XET=1.",
                ) from None
            raise

    def _ask_for_xet_token(self) -> None:
        """hf_xet drops the Hub's reason for a refusal, which may be the token, the quota or a limit."""
        url = f"{self._api.endpoint}/api/{self.kind}s/{self.name}/xet-write-token/{quote(self.branch, safe='')}"
        hf_raise_for_status(hub.get_session().get(url, headers=build_hf_headers(token=self._token)))

    def _stream(
        self, path: str, revision: str, size: int, consume: Callable[[Iterable[bytes]], T], start: int | None = None
    ) -> T:
        url = hub.hf_hub_url(self.name, path, repo_type=self.kind, revision=revision, endpoint=self._api.endpoint)
        part = {} if start is None else {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}

        def attempt() -> T:
            with hub.get_session().stream("GET", url, headers=build_hf_headers(token=self._token) | part) as response:
                _require_content(response, path)
                if start and response.status_code != 206:
                    raise DamageError(f"{path} cannot be read in parts")
                # One block too many shows that a file is too long, however long that is.
                return consume(itertools.islice(response.iter_bytes(_BLOCK_BYTES), size // _BLOCK_BYTES + 1))

        return self._retry("download from", attempt)


@contextmanager
def by_lfs() -> Iterator[None]:
    """Xet sends no bytes that it remembers having sent, even if the Hub has since lost or spoilt them."""
    was_disabled, hub.constants.HF_HUB_DISABLE_XET = hub.constants.HF_HUB_DISABLE_XET, True
    try:
        yield
    finally:
        hub.constants.HF_HUB_DISABLE_XET = was_disabled


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """The library's own, which would cut through the output of whatever goes on meanwhile."""
    # The variable, set either way, overrides these calls, and they warn if it does.
    is_ours_to_change = hub.constants.HF_HUB_DISABLE_PROGRESS_BARS is None and not are_progress_bars_disabled()
    if is_ours_to_change:
        disable_progress_bars()
    try:
        yield
    finally:
        if is_ours_to_change:
            enable_progress_bars()


def _require_content(response: Any, path: str) -> None:
    code = response.headers.get("X-Error-Code")
    # A 404 with no code comes from the blob store: the repo names bytes that are gone.
    if response.status_code in (404, 410) and code in (None, "EntryNotFound"):
        raise DamageError(f"{path} is missing")
    if response.is_error:
        response.read()
    hf_raise_for_status(response)


def _by_path(entries: Iterable[Any]) -> dict[str, RemoteFile]:
    return {
        entry.path: RemoteFile(entry.size, entry.blob_id, entry.lfs.sha256 if entry.lfs else None)
        for entry in entries
        if isinstance(entry, hub.RepoFile)
    }
