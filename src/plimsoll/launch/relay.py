"""Between the workers and the program that has launched them: each step's report, its answer, and what they print."""

import codecs
import json
import os
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import IO, Self

from plimsoll.training.callers import Caller, StepReport
from plimsoll.training.notes import NOTES_VARIABLE, Notes

_STOP, _GO_ON = b"stop", b"go"
_BLOCK_BYTES = 1 << 16


@contextmanager
def _address_in(folder: str) -> Iterator[str]:
    """Only this user can enter the folder. Its own path may be longer than the 107 bytes that a socket's can be."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/caller.socket"
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class RemoteCaller:
    """The worker's end. Each report has a connection of its own, so one that dies leaves the next nothing to mend."""

    is_notebook: bool

    @classmethod
    def of(cls, notes: Notes) -> Self | None:
        facts = notes.get("caller")
        return cls(**facts) if facts and os.environ["LOCAL_RANK"] == "0" else None

    def hear(self, report: StepReport) -> bool:
        with socket.socket(socket.AF_UNIX) as connection, _address_in(os.environ[NOTES_VARIABLE]) as address:
            connection.connect(address)
            connection.sendall(json.dumps(asdict(report)).encode() + b"\n")
            return connection.recv(_BLOCK_BYTES) == _STOP


class Relay:
    """The launcher's end. It has no thread, so that callbacks run in their caller's, and output lands in its cell."""

    def __init__(self, folder: str, notes: Notes, caller: Caller | None) -> None:
        self._open, self._is_answering = ExitStack(), False
        self._selector = self._open.enter_context(selectors.DefaultSelector())
        self.output = subprocess.PIPE if caller and caller.is_notebook else None
        """For the workers. What they wrote to the kernel's own descriptors would go to the server's log."""
        if caller is not None:
            server = self._open.enter_context(socket.socket(socket.AF_UNIX))
            with _address_in(folder) as address:
                server.bind(address)
            server.listen()
            self._selector.register(server, selectors.EVENT_READ, partial(self._answer, server, caller))
            notes.put("caller", asdict(RemoteCaller(caller.is_notebook)))

    def close(self) -> None:
        self._open.close()

    def show_output_of(self, agent: subprocess.Popen[bytes]) -> None:
        for pipe, name in ((agent.stdout, "stdout"), (agent.stderr, "stderr")):
            if pipe is not None:
                decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
                self._selector.register(pipe, selectors.EVENT_READ, partial(self._copy, pipe, decoder, name))

    def serve(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            for key, _ in self._selector.select(left):
                key.data()

    def drain(self) -> None:
        """Once the workers have gone."""
        while ready := self._selector.select(0):
            for key, _ in ready:
                key.data()

    def interrupt_caller(self) -> None:
        """From a signal's handler. The end of the workers would not end a callback that is slow, or hangs."""
        if self._is_answering:
            raise KeyboardInterrupt

    def _answer(self, server: socket.socket, caller: Caller) -> None:
        """The worker may be killed at any point of this."""
        connection, _ = server.accept()
        with connection, connection.makefile("rb") as lines, suppress(ConnectionError):
            if (line := lines.readline()).endswith(b"\n"):
                self._is_answering = True
                stops = caller.hear(StepReport(**json.loads(line)))
                self._is_answering = False
                connection.sendall(_STOP if stops else _GO_ON)

    def _copy(self, pipe: IO[bytes], decoder: codecs.IncrementalDecoder, name: str) -> None:
        block = os.read(pipe.fileno(), _BLOCK_BYTES)
        print(decoder.decode(block, final=not block), end="", file=getattr(sys, name), flush=True)
        if not block:
            self._selector.unregister(pipe)
