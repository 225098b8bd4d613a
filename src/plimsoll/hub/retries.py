"""What huggingface_hub leaves to its caller: timeouts, retries, and telling one failure from another."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from json import JSONDecodeError
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import _http, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from plimsoll.errors import CheckpointError, InputError, first_line
from plimsoll.hub.redaction import redact_record, redacted

log = logging.getLogger(__name__)

T = TypeVar("T")

# Of silence, not of a whole transfer. The Hub gives itself 60 s for a commit.
TIMEOUT_SECONDS = 90.0
FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 60.0
# The Hub's commit limit is counted by the hour.
_LONGEST_IMPOSED_WAIT_SECONDS = 3700.0
# As in "You can retry this action in about 1 hour", "in 25 minutes" or "in less than a minute".
_STATED_WAIT = re.compile(r"retry .*?\bin (?:[a-z]+ )*?(\d+|an?) (second|minute|hour)", re.IGNORECASE)
_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600}
# hf_xet's errors carry no response, only words such as "HTTP status client error (403 Forbidden)".
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ")
# These come with no cause. The library closes its client, which all threads share, when one of them cannot connect.
_PASSING_FAULTS = ("LFS batch API", "CAS service error", "the client has been closed")
_TOKEN_FIX = "Check the repo's name, and set HF_TOKEN (or run `hf auth login`) to a token that can write to it."
_OUTAGE_FIX = "Check the network and the Hub's status, and run the same command again."
_LIMIT_FIX = "Stop whatever else uses up the Hub's rate limit, and run the same command again."


class HubError(CheckpointError):
    """The Hub cannot be reached, or refuses."""


class RepoMissingError(HubError):
    """The repo does not exist, or is hidden from this token: the Hub does not say which."""


class RepoNameError(InputError, RepoMissingError):
    """No repo can be called so."""


class StorageFullError(HubError):
    """The account is over its quota. The Hub may then refuse downloads too."""


class MovedError(HubError):
    """The branch is no longer where the caller saw it. Reading it again will help."""


class Retrier:
    """Makes a call until it succeeds, is refused, or has failed for `patience` seconds."""

    def __init__(self, repo: str, patience: float) -> None:
        _prepare_client()
        self._repo, self._patience = repo, patience
        self._abandoned = threading.Event()

    def abandon(self) -> None:
        """From any thread: make no further request."""
        self._abandoned.set()

    def __call__(self, action: str, call: Callable[[], T]) -> T:
        deadline, wait, allowance = math.inf, FIRST_WAIT_SECONDS, _LONGEST_IMPOSED_WAIT_SECONDS
        while not self._abandoned.is_set():
            try:
                return call()
            except HFValidationError as error:
                raise RepoNameError(f"No repo can be called {self._repo}. {error}", "Check the name.") from None
            except Exception as error:
                if not is_the_hubs(error):
                    raise
                response = _response_in(error)
                cause = f"Cannot {action} {self._repo}: {_describe(error, response)}."
                if refusal := _refusal(cause, error, response):
                    raise refusal from None
                asked = _imposed_wait(response, _first(error, "server_message") or "")
            # From the first failure, since an upload may by itself take longer than the patience.
            deadline = min(deadline, time.monotonic() + self._patience)
            # A wait that the Hub asks for is no sign of an outage, and does not use up the patience.
            imposed = min(allowance, asked)
            allowance, deadline, pause = allowance - imposed, deadline + imposed, imposed or wait
            if not imposed and time.monotonic() + pause > deadline:
                raise HubError(cause, _LIMIT_FIX if _is_rate_limit(response) else _OUTAGE_FIX)
            log.warning("%s Trying again in %.0f s.", cause, pause)
            self._sleep(pause)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
        raise HubError(f"Gave up trying to {action} {self._repo}.", "Run the same command again.")

    def _sleep(self, seconds: float) -> None:
        self._abandoned.wait(seconds)


@dataclass(frozen=True)
class _WithTimeouts:
    """API calls have none, and some pass `timeout=None` themselves, which a client's own default cannot override."""

    make_client: Callable[[], Any]

    def __call__(self) -> Any:
        def bound(request: Any) -> None:
            request.extensions["timeout"] = httpx.Timeout(TIMEOUT_SECONDS).as_dict()

        client = self.make_client()
        client.event_hooks["request"].append(bound)
        return client


def _prepare_client() -> None:
    if not (huggingface_hub.get_token() or "").isascii():
        raise HubError("The Hugging Face token has a character that no token has, such as a curly quote.", _TOKEN_FIX)
    # The caller may have set a factory, for a proxy, and the library has no public way to ask for it.
    if not isinstance(factory := _http._GLOBAL_CLIENT_FACTORY, _WithTimeouts):
        huggingface_hub.set_client_factory(_WithTimeouts(factory))
    # It logs the whole URL of each request that it retries.
    logging.getLogger(_http.__name__).addFilter(redact_record)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_the_hubs(error: Exception) -> bool:
    """Not a fault of the local disk, nor a bug."""
    if type(error).__module__ == "hf_xet" or any(words in str(error) for words in _PASSING_FAULTS):
        return True
    # A proxy, or a network that wants a login, answers with a page of its own, which is no JSON.
    faults = httpx.HTTPError | ConnectionError | TimeoutError | JSONDecodeError
    return any(isinstance(each, faults) for each in _causes(error))


def xet_status(error: Exception) -> int | None:
    found = _XET_STATUS.search(str(error))
    return int(found[1]) if found else None


def _response_in(error: Exception) -> Any:
    return httpx.Response(status) if (status := xet_status(error)) else _first(error, "response")


def _first(error: Exception, attribute: str) -> Any:
    values = (getattr(each, attribute, None) for each in _causes(error))
    return next((value for value in values if value is not None), None)


def _describe(error: Exception, response: Any) -> str:
    if response is None:
        innermost = list(_causes(error))[-1]
        is_a_page = isinstance(innermost, JSONDecodeError)
        text = "the answer is not the Hub's" if is_a_page else f"{type(innermost).__name__}, {first_line(innermost)}"
    else:
        said = _first(error, "server_message")
        text = f"HTTP {response.status_code}, {said or response.reason_phrase}".splitlines()[0]
    return redacted(text).rstrip(".")


def _refusal(cause: str, error: Exception, response: Any) -> HubError | None:
    """The error to raise, if trying again cannot help."""
    if isinstance(error, OfflineModeIsEnabled):
        return HubError(cause, "Unset HF_HUB_OFFLINE.")
    if "storage limit" in cause.lower():
        return StorageFullError(
            f"{cause} The account's storage quota is used up. What was verified before is still there.",
            "Free some storage, as with `plimsoll checkpoints prune OWNER/NAME --keep 1`, and lower --hub-keep.",
        )
    if response is None or response.status_code in (408, 409, 429) or response.status_code >= 500:
        return None
    code = response.headers.get("X-Error-Code")
    if response.status_code == 412 or code in ("RevisionNotFound", "EntryNotFound"):
        return MovedError(cause, "Check that nothing else keeps writing to the repo, and run the same command again.")
    if any(type(each).__name__ == "RepositoryNotFoundError" for each in _causes(error)):
        return RepoMissingError(f"{cause} It does not exist, or is hidden from this token.", _TOKEN_FIX)
    return HubError(cause, _TOKEN_FIX if response.status_code in (401, 403) else "Check the repo on the Hub.")


def _is_rate_limit(response: Any) -> bool:
    return response is not None and bool(response.status_code == 429)


def _imposed_wait(response: Any, message: str) -> float:
    if response is None:
        return 0.0
    seconds = response.headers.get("Retry-After", "")
    waits = [float(seconds) if seconds.isdigit() else 0.0]
    if _is_rate_limit(response):
        limit = parse_ratelimit_headers(response.headers)
        waits.append(limit.reset_in_seconds + 1.0 if limit is not None and not limit.remaining else 0.0)
        waits.append(_stated_wait(message))
    return max(waits)


def _stated_wait(message: str) -> float:
    """The limit on commits has no header. Where its message gives no wait either, the hour is sat out bit by bit."""
    if stated := _STATED_WAIT.search(message):
        return float(int(stated[1]) if stated[1].isdigit() else 1) * _UNIT_SECONDS[stated[2].lower()]
    return _LONGEST_WAIT_SECONDS if "repository commits" in message else 0.0
