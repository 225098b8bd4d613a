"""A process that torchrun started: how its end is reported, and whether that leads to a restart."""

import os
import sys
import traceback
from dataclasses import asdict
from typing import NoReturn

from plimsoll.config.settings import Settings
from plimsoll.errors import PlimsollError, first_line
from plimsoll.libraries import loading_for_good, quieten_libraries
from plimsoll.memory.malloc import prefer_huge_pages
from plimsoll.training.launch import die_with_parent
from plimsoll.training.notes import NOTES_VARIABLE, Notes

# How a lost peer, a broken link or a sick GPU shows. New workers may well do better; after any other error they won't.
_TRANSIENT = ("gloo", "nccl", "connection", "timed out", "cuda error", "distbackenderror", "distnetworkerror")


def work(settings: Settings, notes: Notes) -> int:
    """Returns 0, or leaves the process at once: after a failure, tearing down a process group can hang."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    quieten_libraries()
    prefer_huge_pages()
    with loading_for_good():
        from plimsoll.training.job import run_training
        from plimsoll.training.recovery import RestartNeededError
    try:
        result = run_training(settings, notes)
    except RestartNeededError as error:
        if error.smaller is not None:
            notes.put(f"execution-{os.environ['LOCAL_RANK']}", error.smaller.model_dump())
        # With nothing to give up, the same failure in the same place twice would only come a third time.
        is_new = error.smaller is not None or notes.first(_slug(error.where), _attempt()) == _attempt()
        _restart(error, notes) if is_new else fail(error, notes)
    except PlimsollError as error:
        fail(error, notes)
    except Exception as error:
        _crash(error, notes)
    notes.put("result", asdict(result))
    return 0


def _crash(error: Exception, notes: Notes) -> NoReturn:
    is_transient = any(sign in f"{type(error).__name__} {error}".lower() for sign in _TRANSIENT)
    if is_transient and notes.get("failure") is not None:
        fail(PlimsollError("Another rank failed.", "See its error."), notes)
    if is_transient:
        _restart(PlimsollError(f"This rank lost its peers or its device: {first_line(error)}", "Run again."), notes)
    traceback.print_exc()
    cause = f"A worker crashed with {type(error).__name__}: {first_line(error)}"
    fail(PlimsollError(cause, "The traceback is above. The last checkpoint stands."), notes)


def _restart(error: PlimsollError, notes: Notes) -> NoReturn:
    if _attempt() >= int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        fail(error, notes)
    if notes.first(f"restart-{_attempt()}", os.getpid()) == os.getpid():
        print(f"warning: rank {os.environ['RANK']}: {error.cause} The workers restart.", file=sys.stderr)
    _leave(1)


def fail(error: PlimsollError, notes: Notes) -> NoReturn:
    """The first failure on a node is the one that is shown: by our launcher if there is one, or else from here."""
    mine = {"status": error.exit_status, "cause": error.cause, "fix": error.fix, "pid": os.getpid()}
    has_launcher = NOTES_VARIABLE in os.environ
    with notes.lock:
        if notes.first("failure", mine) == mine and not has_launcher:
            print(f"error: {error}", file=sys.stderr, flush=True)
    # torchrun restarts on any status but 0, and would lose the status anyway.
    _leave(0 if has_launcher else error.exit_status)


def _attempt() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def _slug(text: str) -> str:
    return "".join(character if character.isalnum() else "-" for character in text)


def _leave(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
