"""Pushing a job's sessions from this machine: one, or one after another until the job is complete."""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from plimsoll.config.units import format_duration
from plimsoll.console import announce
from plimsoll.errors import DivergedError, DoesNotFitError, InputError, PlimsollError
from plimsoll.kaggle.client import LONGEST_SESSION_SECONDS, Kaggle, KaggleError, UnreachableError
from plimsoll.kaggle.folder import JobFolder, LastPush
from plimsoll.kaggle.heartbeat import INTERVAL_SECONDS
from plimsoll.kaggle.job import Training
from plimsoll.kaggle.progress import Progress
from plimsoll.kaggle.status import State, Status, look

log = logging.getLogger(__name__)

# Less would go mostly to starting up.
_SHORTEST_SESSION_SECONDS = 3600.0
_PATIENCE_SECONDS = 30.0
# Unattended, an outage is something to sit out.
_UNATTENDED_PATIENCE_SECONDS = 24 * 3600.0
_LINES_SHOWN = 40
# Another session would meet the same settings, memory and data.
_HOPELESS = {error.exit_status for error in (InputError, DoesNotFitError, DivergedError)}


class QuotaSpentError(KaggleError):
    """Until the week is over."""


class Driver:
    def __init__(self, folder: JobFolder, sleep: Callable[[float], None] = time.sleep) -> None:
        self._folder, self._sleep = folder, sleep
        self._job = folder.job()
        self._kaggle = Kaggle()
        self._said: dict[str, str] = {}

    def status(self) -> Status:
        return look(self._job, self._folder, self._kaggle, _PATIENCE_SECONDS)

    def log_tail(self, status: Status) -> str:
        """A session that failed before its first heartbeat has only Kaggle's log."""
        text = status.beat.log if status.beat else ""
        if status.beat is None and status.state is State.FAILED:
            try:
                text = self._kaggle.log(self._job.kernel)
            except KaggleError as error:
                text = error.cause
        return "".join(f"\n  {line}" for line in text.splitlines()[-_LINES_SHOWN:])

    def push(self, status: Status) -> None:
        job = self._job
        if status.progress.is_complete:
            announce("Complete", f"{job.repo} has all of the job, so nothing is pushed")
            return
        if status.state.is_active:
            raise InputError(
                f"A session of {job.kernel} is {status.state.name.lower()}, and a second would write to the same repo.",
                f"Wait for it to end, or cancel it at {self._address}.",
            )
        self._require_token_dataset()
        seconds = min(self._seconds_allowed(status.progress), job.session_seconds, LONGEST_SESSION_SECONDS)
        earlier = status.newest_beat.started if status.newest_beat else None
        note = LastPush(kernel=job.kernel, version=None, earlier_session=earlier, seconds=seconds)
        with tempfile.TemporaryDirectory() as staging:
            self._folder.stage(Path(staging), seconds)
            try:
                version = self._kaggle.push(Path(staging), seconds)
            except UnreachableError:
                self._folder.note(note)
                raise
        self._folder.note(note.model_copy(update={"version": version}))
        announce("Pushed", f"{self._address}, for at most {format_duration(seconds)}")

    def run(self, until_done: bool) -> None:
        """Follow the session that is under way, or else push one. Leaving this stops no session."""
        before: Progress | None = None
        has_watched = False
        while True:
            try:
                status = look(self._job, self._folder, self._kaggle, _UNATTENDED_PATIENCE_SECONDS)
                self._say("Session", f"{status.state.name.lower()}: {status.state.value}")
                self._say("Job", f"{self._job.repo}: {status.progress}")
                if status.state.is_active:
                    has_watched = True
                elif status.progress.is_complete:
                    return
                else:
                    if has_watched:
                        self._require_good_end(status, before, until_done)
                        if not until_done:
                            return
                    before, has_watched = None, False
                    self.push(status)
                    before, has_watched = status.progress, True
            except QuotaSpentError as error:
                self._say("Waiting", error.cause)
            except UnreachableError as error:
                log.warning("%s. Trying again in %.0f s.", error.cause.rstrip("."), INTERVAL_SECONDS)
            self._sleep(INTERVAL_SECONDS)

    @property
    def _address(self) -> str:
        return f"https://www.kaggle.com/code/{self._job.kernel}"

    def _say(self, topic: str, text: str) -> None:
        if self._said.get(topic) != text:
            announce(topic, text)
        self._said[topic] = text

    def _require_good_end(self, status: Status, before: Progress | None, until_done: bool) -> None:
        """A session that died after some progress is what checkpoints are for. Only our own push has a `before`."""
        is_hopeless = status.state is State.CANCELLED or (status.beat and status.beat.exit_status in _HOPELESS)
        if before is not None and status.progress.step <= before.step:
            counts_steps = isinstance(self._job.task, Training)
            verdict = "The session made no progress" if counts_steps else "The session ended before its job was done"
        elif is_hopeless or not (until_done or status.state is State.FINISHED):
            verdict = "The session did not end well"
        else:
            return
        raise PlimsollError(
            f"{verdict}, so no other is pushed. It is {status}.{self.log_tail(status)}",
            "Mend the cause, render again if the job changes, and run the same command. What is on the Hub stands.",
        )

    def _require_token_dataset(self) -> None:
        """Kaggle would drop a dataset that it does not know, and start the session all the same."""
        dataset = self._job.token_dataset
        if dataset is not None and (state := self._kaggle.dataset_status(dataset)) != "ready":
            raise InputError(
                f"The session takes its token from the Kaggle dataset {dataset}, which is {state or 'missing'}.",
                f"Run `plimsoll kaggle token --token-dataset {dataset.partition('/')[2]}`.",
            )

    def _seconds_allowed(self, progress: Progress) -> float:
        if not self._job.uses_gpus or (quota := self._kaggle.gpu_quota()) is None:
            return math.inf
        limits, work = self._job.limits(math.inf), progress.work
        needed = _SHORTEST_SESSION_SECONDS
        if work is not None:
            rest = limits.overhead_seconds + (work.total_steps - work.step) * work.step_seconds
            needed = min(rest, max(needed, limits.overhead_seconds + work.seconds_at_risk))
        needed = min(needed, limits.session_seconds)
        if quota.seconds_left >= needed:
            return quota.seconds_left
        wanted = f"A session needs {format_duration(needed)} of GPU quota"
        if quota.weekly_seconds < needed:
            raise KaggleError(
                f"{wanted}, and this account has {format_duration(quota.weekly_seconds)} a week.",
                "Verify your phone number with Kaggle, or render with a shorter --session-time.",
            )
        renewal = f" It renews at {quota.renews:%Y-%m-%d %H:%M} UTC." if quota.renews else ""
        raise QuotaSpentError(
            f"{wanted}, and {format_duration(quota.seconds_left)} is left.{renewal}",
            "`plimsoll kaggle run` waits for it.",
        )
