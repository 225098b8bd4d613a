"""The failures that Plimsoll expects. Each names its cause and its fix, and has its own exit status."""

import shlex
from typing import ClassVar


class PlimsollError(Exception):
    """An expected failure. The command line prints it without a traceback."""

    exit_status: ClassVar[int] = 1

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}"


class InputError(PlimsollError):
    """The settings or the data cannot be used."""

    exit_status = 2


class DoesNotFitError(PlimsollError):
    """The run needs more memory than there is."""

    exit_status = 3


class CheckpointError(PlimsollError):
    """A checkpoint cannot be written, found or trusted."""

    exit_status = 4


class DivergedError(PlimsollError):
    """The loss or the gradients have left the range in which training means anything."""

    exit_status = 5


def missing_extra(feature: str, package: str, extra: str) -> InputError:
    """The fix names the extra's libraries, since the user may have no clone, and no index has Plimsoll."""
    wanted = shlex.join(_libraries_of(extra) or [package])
    return InputError(f"{feature} needs {package}, which is not installed.", f"Run `pip install {wanted}`.")


def _libraries_of(extra: str) -> list[str]:
    """Empty where the source runs without being installed, as in a Kaggle session."""
    from importlib import metadata

    try:
        lines = metadata.requires("plimsoll-trainer") or []
    except metadata.PackageNotFoundError:
        return []
    return [line.partition(";")[0] for line in lines if line.endswith(f"extra == '{extra}'")]


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose full text often runs to a page."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
