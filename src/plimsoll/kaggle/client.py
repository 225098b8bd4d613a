"""Kaggle's official client, with what it lacks: timeouts, and an error whenever something was refused."""

import io
import json
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from plimsoll.errors import InputError, PlimsollError, first_line, missing_extra
from plimsoll.hub.redaction import redacted

T = TypeVar("T")

TIMEOUT_SECONDS = 120.0
SESSION_CAP_SECONDS = 12 * 3600
_LOGIN_FIX = "Run `kaggle auth login`, or set KAGGLE_API_TOKEN to a token from your Kaggle settings."
_DATASET_POLL_SECONDS = 5
_DATASET_POLLS = 60


class KaggleError(PlimsollError):
    """Kaggle refuses."""


class UnreachableError(KaggleError):
    """Kaggle gives no answer, or none that counts. The request may have taken effect all the same."""


class _HiddenError(KaggleError):
    """The thing does not exist, or is another's: Kaggle does not say which."""


@dataclass(frozen=True)
class KernelState:
    status: str
    """QUEUED, RUNNING, COMPLETE, ERROR, CANCEL_REQUESTED or CANCEL_ACKNOWLEDGED."""
    message: str

    @property
    def is_active(self) -> bool:
        return self.status in ("QUEUED", "RUNNING", "CANCEL_REQUESTED")


@dataclass(frozen=True)
class Quota:
    weekly_seconds: float
    seconds_left: float
    renews: datetime | None
    """In UTC."""


class KaggleClient:
    def __init__(self) -> None:
        # It prints a page of advice, and exits, where it finds no login.
        with redirect_stdout(io.StringIO()):
            self._api = _call("log in to Kaggle", _logged_in)
        self.user: str = self._api.get_config_value("username")

    def push(self, folder: Path, seconds: float) -> int | None:
        """Start a session of at most `seconds`, and give the kernel's new version."""
        reply = _call("push to Kaggle", lambda: self._api.kernels_push(str(folder), timeout=str(round(seconds))))
        if reply.error:
            raise KaggleError(
                f"Kaggle refused the push: {reply.error}",
                "GPUs and internet need a verified phone number, and at most two GPU sessions may run at once.",
            )
        if reply.invalid_dataset_sources:
            raise KaggleError(
                f"Kaggle started the session without the dataset {', '.join(reply.invalid_dataset_sources)}.",
                f"Cancel it at {reply.url}, check that the dataset is yours, and push again.",
            )
        return reply.version_number or None

    def state(self, kernel: str) -> KernelState | None:
        """Of `OWNER/SLUG` or `OWNER/SLUG/VERSION`. `None` if it has never run."""
        with suppress(_HiddenError):
            reply = _call(f"read the status of {kernel}", lambda: self._api.kernels_status(kernel))
            if reply.status.name != "NEW_SCRIPT":
                return KernelState(reply.status.name, reply.failure_message or "")
        return None

    def log(self, kernel: str) -> str:
        """Of a session that has ended."""
        text: str = _call(f"read the log of {kernel}", lambda: self._api.kernels_logs(kernel))
        with suppress(ValueError, KeyError, TypeError):
            return "".join(event["data"] for event in json.loads(text))
        return text

    def gpu_quota(self) -> Quota | None:
        reply = _call("read the Kaggle quota", self._api.quota_view)
        if (gpu := reply.gpu_quota) is None:
            return None
        allowed, used, reserved = (
            each.total_seconds() if each else 0.0 for each in (gpu.total_time_allowed, gpu.time_used, gpu.time_reserved)
        )
        return Quota(allowed, max(0.0, allowed - used - reserved), reply.quota_refresh_time)

    def dataset_status(self, dataset: str) -> str | None:
        """`ready` once it can be attached; `None` if there is no such dataset."""
        with suppress(_HiddenError):
            return str(_call(f"read the status of {dataset}", lambda: self._api.dataset_status(dataset)))
        return None

    def keep_privately(self, dataset: str, name: str, content: str) -> None:
        """Make one file the whole of a private dataset, with no older version left, and wait until it is ready."""
        exists = self.dataset_status(dataset) is not None
        if exists and not _call(f"read {dataset}", lambda: self._describe(dataset)).is_private:
            raise InputError(
                f"The Kaggle dataset {dataset} is public, so it gets no token.",
                "Make it private, and revoke any token that it has held.",
            )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_text(content)
            about = {"id": dataset, "title": dataset.split("/")[1], "licenses": [{"name": "other"}]}
            Path(folder, "dataset-metadata.json").write_text(json.dumps(about))
            reply = _call(f"write {dataset}", lambda: self._write_dataset(folder, exists))
        if reply.error:
            raise KaggleError(f"Kaggle refused the dataset {dataset}: {reply.error}", "Try another --token-dataset.")
        for _ in range(_DATASET_POLLS):
            if (status := self.dataset_status(dataset)) in ("ready", "failed"):
                break
            time.sleep(_DATASET_POLL_SECONDS)
        if status != "ready":
            raise KaggleError(f"The dataset {dataset} is {status or 'missing'}, not ready.", "Run this again.")

    def _write_dataset(self, folder: str, exists: bool) -> Any:
        if exists:
            return self._api.dataset_create_version(folder, "Replace the file", quiet=True, delete_old_versions=True)
        return self._api.dataset_create_new(folder, public=False, quiet=True)

    def _describe(self, dataset: str) -> Any:
        from kagglesdk.datasets.types.dataset_api_service import ApiGetDatasetRequest

        request = ApiGetDatasetRequest()
        request.owner_slug, request.dataset_slug = dataset.split("/")
        with self._api.build_kaggle_client() as client:
            return client.datasets.dataset_api_client.get_dataset(request)


def _logged_in() -> Any:
    try:
        # Not before it is needed: the import itself tries to log in.
        from kaggle import KaggleApi
    except ModuleNotFoundError as error:
        raise missing_extra("Talking to Kaggle", error.name or "kaggle", "kaggle") from None
    api = KaggleApi()
    try:
        api.authenticate()
    except SystemExit:
        raise InputError("There is no valid Kaggle login.", _LOGIN_FIX) from None
    return api


def _call(action: str, call: Callable[[], T]) -> T:
    """The client sets no timeout and takes none, so it runs in a thread that can be left behind."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        return outcome.result(TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise _explain(action, error) from None


def _explain(action: str, error: Exception) -> PlimsollError:
    """requests' errors are `OSError`s. The client turns some into a `ValueError`, as it does a bad argument."""
    responses = [getattr(each, "response", None) for each in (error, error.__context__)]
    status = next((response.status_code for response in responses if response is not None), None)
    cause = f"Cannot {action}: {redacted(first_line(error))}"
    if status == 401:
        return InputError(f"Cannot {action}: the login is refused.", _LOGIN_FIX)
    if status in (403, 404):
        return _HiddenError(cause, "Check that it belongs to the Kaggle account that is logged in.")
    if isinstance(error, OSError) and (status is None or status in (408, 429) or status >= 500):
        return UnreachableError(cause, "Check the network, and run the same command again.")
    return KaggleError(cause, "Correct that, and run the same command again.")
