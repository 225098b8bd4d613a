"""A Hub on loopback, for the real huggingface_hub client, that fails on request.

    hub.repo("owner/run").read("latest.json")             # what is stored
    hub.fail("commit", refuse(503), times=2)              # the next two commits
    hub.fail(lambda request: request.number == 7, drop)   # any condition

A fault is `fault(request, serve)`: it may change the request, call `serve()` or not, and return a reply or raise.
"""

import json
import os
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

from huggingface_hub import constants

from plimsoll.hub import pace, retries
from plimsoll.store import logs
from support.hub_routes import READ_ONLY_TOKEN, TOKEN, Routes, match
from support.hub_state import Refusal, StoredRepo, flipped

__all__ = ["READ_ONLY_TOKEN", "TOKEN", "Hub", "corrupt", "drop", "land_then", "refuse", "slow"]


@dataclass
class Request:
    number: int
    route: str
    arguments: dict
    path: str
    query: dict
    headers: object
    token: str | None
    body: bytes = field(repr=False)
    time: float = field(default_factory=time.monotonic)
    status: int = 200
    reply_headers: dict = field(default_factory=dict)


def refuse(status, message="Refused on request", **headers):
    def fault(request, serve):
        raise Refusal(status, message, headers={name.replace("_", "-"): value for name, value in headers.items()})

    return fault


def drop(request, serve):
    raise ConnectionAbortedError


def land_then(fault):
    """The request takes effect, and the client does not learn of it."""

    def landing(request, serve):
        reply = serve()
        return fault(request, lambda: reply)

    return landing


def corrupt(request, serve):
    """One wrong byte, in what is uploaded or else in what is downloaded."""
    if request.route == "put":
        request.body = flipped(request.body)
    reply = serve()
    return flipped(reply) if isinstance(reply, bytes) and reply else reply


def slow(seconds):
    def fault(request, serve):
        time.sleep(seconds)
        return serve()

    return fault


class Clock:
    def __init__(self):
        self.elapsed = 0.0

    def advance(self, seconds):
        self.elapsed += seconds

    def time(self):
        return 1_800_000_000 + self.elapsed

    monotonic = time


class Hub:
    def __init__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.routes = Routes(self.url)
        self.requests, self._faults, self._lock = [], [], threading.RLock()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def environment(self):
        quiet = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | quiet

    @contextmanager
    def in_use(self, home):
        """The library reads its settings on import, so in this process they are set as well as the environment."""
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, self.environment() | {"HF_HOME": str(home)}))
            settings = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": f"{home}/hub"}
            stack.enter_context(mock.patch.multiple(constants, HF_TOKEN_PATH=f"{home}/token", **settings))
            # Each library keeps a client, which stays with the address that it first had.
            stack.enter_context(mock.patch("huggingface_hub.hf_api.api.endpoint", self.url))
            if "transformers.utils.hub" in sys.modules:
                stack.enter_context(mock.patch("transformers.utils.hub._hf_api", None, create=True))
            stack.enter_context(mock.patch.object(retries, "FIRST_WAIT_SECONDS", 0.01))
            yield

    @contextmanager
    def by_xet(self):
        """Inside `in_use`: large files go by the library's default transport, and hf_xet does not retry."""
        from huggingface_hub.utils._xet import abort_xet_session

        settings = {
            "HF_XET_CACHE": f"{os.environ['HF_HOME']}/xet",
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": self.url,
            "HF_XET_TELEMETRY_ENABLED": "0",
            "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0",
        }
        with mock.patch.dict(os.environ, settings), mock.patch.object(constants, "HF_HUB_DISABLE_XET", False):
            try:
                yield
            finally:
                abort_xet_session()

    @contextmanager
    def limiting_commits(self, per_hour=128):
        """Gives a clock that the Hub and this process go by. It moves when told to, and when a retry waits."""
        clock = Clock()
        with (
            mock.patch.multiple(self.routes, commits_per_hour=per_hour, commit_times=[], now=clock.time),
            mock.patch.object(pace, "time", clock),
            mock.patch.object(logs, "time", clock),
            mock.patch.object(retries, "time", clock),
            mock.patch.object(retries.Retrier, "_sleep", lambda _, seconds: clock.advance(seconds)),
        ):
            yield clock

    def repo(self, name, kind="model"):
        return self.routes.repos[kind, name]

    def create(self, name, kind="model", private=True):
        return self.routes.repos.setdefault((kind, name), StoredRepo(private))

    def fail(self, when, fault, times=1):
        """`when` is a route's name, or a condition on the request. `times=None` lasts until `heal`."""
        condition = when if callable(when) else lambda request: request.route == when
        self._faults.append([condition, fault, float("inf") if times is None else times])

    def heal(self):
        self._faults.clear()

    def count(self, route):
        return sum(request.route == route for request in self.requests)

    def handle(self, method, target, headers, body):
        parts, token = urlsplit(target), headers.get("Authorization", "").removeprefix("Bearer ") or None
        with self._lock:
            query, number = dict(parse_qsl(parts.query)), len(self.requests)
            request = Request(number, *match(method, parts.path), parts.path, query, headers, token, body)
            self.requests.append(request)
            planned = next((each for each in self._faults if each[2] > 0 and each[0](request)), None)
            if planned:
                planned[2] -= 1

        def serve():
            with self._lock:
                return self.routes.answer(request)

        try:
            reply = planned[1](request, serve) if planned else serve()
        except Refusal as refusal:
            request.status, reply = refusal.status, {"error": refusal.message}
            request.reply_headers |= refusal.headers | {"X-Error-Message": refusal.message}
        finally:
            request.body = b""
        return request, reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        request, reply = self.server.hub.handle(self.command, self.path, self.headers, self._body())
        kind, content = ("octet-stream", reply) if isinstance(reply, bytes) else ("json", json.dumps(reply).encode())
        self.send_response(request.status)
        standard = {"Content-Type": f"application/{kind}", "Content-Length": len(content)}
        for name, value in (standard | request.reply_headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_PUT = do_GET

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self._exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().strip() or "-1", 16):
            chunks.append(self._exactly(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _exactly(self, size):
        content = self.rfile.read(size)
        if len(content) != size:
            raise ConnectionAbortedError
        return content

    def log_message(self, *_):
        pass
