"""A session's sign of life: its state and the end of its log, on a branch of their own."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from plimsoll.errors import CheckpointError
from plimsoll.hub.pace import HEARTBEAT_SECONDS
from plimsoll.hub.redaction import redacted
from plimsoll.hub.repo import DEFAULT_PATIENCE_SECONDS, Repo
from plimsoll.hub.retries import HubError, MovedError
from plimsoll.storage.files import DamageError, Record

log = logging.getLogger(__name__)

HEARTBEAT_BRANCH = "kaggle-heartbeat"
_LAST_BEAT_SECONDS = 240.0
_FOLDER = "sessions"


class Beat(Record):
    job_id: str
    started: float
    """When the session began, in Unix time. It tells one session from another."""
    time: float
    exit_status: int | None
    """`None` while the session runs."""
    log: str


class Heartbeat:
    """Beats from a thread of its own, so that a slow or absent Hub never holds up the job."""

    def __init__(
        self,
        repo: str,
        name: str,
        job_id: str,
        tail: Callable[[], str],
        interval: float = HEARTBEAT_SECONDS,
        public: bool = False,
    ) -> None:
        self._repo, self._path = Repo(repo, branch=HEARTBEAT_BRANCH, public=public), _path(name)
        self._job_id, self._tail, self._interval = job_id, tail, interval
        self._started = time.time()
        self._exit_status: int | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True)

    def start(self) -> None:
        """Raises if the token cannot write, which is better learnt before the work than after it."""
        self._repo.ensure_writable()
        self._repo.claim_branch(_FOLDER)
        self._beat(None)
        try:
            self._repo.squash()
        except HubError as error:
            log.warning("The history of earlier heartbeats stays. %s", error.cause)
        self._thread.start()

    def end(self, exit_status: int) -> None:
        self._exit_status = exit_status
        self._ended.set()
        self._thread.join(_LAST_BEAT_SECONDS)
        self._repo.abandon()

    def _keep_beating(self) -> None:
        exit_status = None
        while exit_status is None:
            self._ended.wait(self._interval)
            exit_status = self._exit_status
            try:
                self._beat(exit_status)
            except HubError as error:
                log.warning("A heartbeat was lost. %s", error.cause)

    def _beat(self, exit_status: int | None) -> None:
        beat = Beat(
            job_id=self._job_id,
            started=self._started,
            time=time.time(),
            exit_status=exit_status,
            log=redacted(self._tail()),
        )
        self._repo.commit("Heartbeat", add={self._path: beat.to_bytes()})


def last_beat(repo: str, name: str, patience: float = DEFAULT_PATIENCE_SECONDS) -> Beat | None:
    """`None` if no session of this name has ever started."""
    branch, path = Repo(repo, branch=HEARTBEAT_BRANCH, patience=patience), _path(name)
    try:
        with suppress(MovedError):
            content = branch.at_head(lambda head: branch.read(path, head))
            return None if content is None else Beat.parse(content, path)
    except DamageError as error:
        raise CheckpointError(f"In {repo}, {error}.", f"Delete the branch {HEARTBEAT_BRANCH} on the Hub.") from None
    return None


def _path(name: str) -> str:
    return f"{_FOLDER}/{name}.json"
