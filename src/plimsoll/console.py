"""What a command prints of the logger `plimsoll`: warnings, and lines of a topic and its text. Printing never fails."""

import errno
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

log = logging.getLogger(__name__)

# All controls but the tab and the line feed, the marks that reorder text, and the bytes of a name that is not UTF-8.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

EVERY_RANK = {"every_rank": True}
"""The `extra` of a log record that is about one rank. Other records are shown from the lead alone."""


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        rank = int(os.environ.get("RANK", 0))
        about_one_rank = getattr(record, "every_rank", False)
        if rank and not about_one_rank:
            return
        message = printable(record.getMessage())
        if about_one_rank and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            message = f"rank {rank}: {message}"
        # The streams are looked up each time, because a live bar replaces them to keep itself below the text.
        if record.levelno >= logging.WARNING:
            print(f"warning: {message}", file=sys.stderr, flush=True)
        else:
            print(message, flush=True)


class _Unfailing:
    """A stream that drops what it cannot write. Ctrl-C ends `tee` first, and a terminal goes with its connection."""

    def __init__(self, stream: TextIO | None) -> None:
        # Python has none for a descriptor that was closed when it started.
        self._stream = stream or open(os.devnull, "w")  # noqa: PTH123, SIM115

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._dropping():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # These never pass, and would fail Python's last flush, and with it the exit status. A full disk may pass.
            if error.errno in (errno.EPIPE, errno.EIO):
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())


def _unfailing(stream: TextIO | None) -> TextIO:
    return cast(TextIO, stream if isinstance(stream, _Unfailing) else _Unfailing(stream))


def never_fail_to_print() -> None:
    """For the rest of a process whose output is only a log."""
    sys.stdout, sys.stderr = _unfailing(sys.stdout), _unfailing(sys.stderr)


@contextmanager
def printing_notes() -> Iterator[None]:
    logger, handler = logging.getLogger("plimsoll"), _Handler()
    level, propagate = logger.level, logger.propagate
    # A callback may call a command in the middle of a run.
    if not any(isinstance(each, _Handler) for each in logger.handlers):
        logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        with redirect_stdout(_unfailing(sys.stdout)), redirect_stderr(_unfailing(sys.stderr)):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel, as it is on Kaggle and Colab too."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def announce(topic: str, text: object) -> None:
    log.info("%-11s%s", topic, text)


def printable(text: object) -> str:
    """With escapes for what a terminal would act on, so that a name from a user's file stays text."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))
