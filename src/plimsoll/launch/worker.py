"""A process that torchrun started: how its end is reported, and whether that leads to a restart."""

import faulthandler
import hashlib
import os
import signal
import sys
import traceback
from dataclasses import asdict
from typing import NoReturn

from plimsoll.config.settings import Settings
from plimsoll.console import never_fail_to_print, printable
from plimsoll.errors import PlimsollError, first_line
from plimsoll.launch.causes import curable_cause
from plimsoll.launch.launcher import die_with_parent
from plimsoll.launch.relay import RemoteCaller
from plimsoll.launch.restarts import restarts_left
from plimsoll.libraries import loading_for_good, quieten_libraries
from plimsoll.memory.execution import Execution
from plimsoll.memory.malloc import prefer_huge_pages
from plimsoll.training.notes import Notes, has_launcher, notes_of_this_launch
from plimsoll.training.stopping import is_listening, stop_signals


def work(settings: Settings, notes: Notes) -> int:
    """Returns 0, or leaves the process at once: after a failure, tearing down a process group can hang."""
    never_fail_to_print()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    if has_launcher():
        _report_to_launcher(notes)
        _refuse_a_third_death(notes)
        notes.caller = RemoteCaller.of(notes)
    quieten_libraries()
    prefer_huge_pages()
    try:
        with loading_for_good():
            from plimsoll.preflight.dry_run import dry_run
            from plimsoll.training.job import run_training
            from plimsoll.training.oom import RestartNeededError
    except Exception as error:
        crash(error, notes)
    try:
        result = dry_run(settings) if settings.dry_run else run_training(settings, notes)
    except RestartNeededError as error:
        if error.smaller is not None:
            _note_lower(error.smaller, notes)
        # With nothing to give up, the same failure in the same place twice would only come a third time.
        is_new = error.smaller is not None or _is_new(error.where, notes)
        notes.shared.first(f"planned-restart-{_attempt()}", True)
        _restart(error, notes) if is_new else fail(error, notes)
    except PlimsollError as error:
        fail(error, notes)
    except Exception as error:
        _lose_peers(error, notes) if _is_curable(error, notes) else crash(error, notes)
    notes.shared.first("result", asdict(result))
    return 0


def _report_to_launcher(notes: Notes) -> None:
    """Until the loop listens there is nothing to save, so a stop simply ends this process, even inside a collective."""
    for each in stop_signals():
        signal.signal(each, signal.SIG_DFL)
    # The pid comes first: a launcher that has not left its note yet will find it.
    notes.put(f"pid-{os.environ['LOCAL_RANK']}", os.getpid())
    if notes.get("stop") or notes.shared.get("failure") or notes.shared.get("result"):
        _leave(0)


def _refuse_a_third_death(notes: Notes) -> None:
    """Workers that die twice before any step, by a segfault or the OOM killer, would do so a third time."""
    faulthandler.enable(2)
    notes.put(f"worker-{_attempt()}-{os.environ['LOCAL_RANK']}", os.getpid())

    def died_early(attempt: int) -> bool:
        worker = notes.get(f"worker-{attempt}-{os.environ['LOCAL_RANK']}")
        return attempt >= 0 and not (notes.shared.get(f"planned-restart-{attempt}") or is_listening(notes, worker))

    if died_early(_attempt() - 1) and died_early(_attempt() - 2):
        fix = "A library's crash is shown above. With none, suspect Linux's OOM killer, and free some host memory."
        fail(PlimsollError("The workers died twice in a row before their first step.", fix), notes)


def _note_lower(execution: Execution, notes: Notes) -> None:
    """It stays on this node. The next workers of all nodes gather their notes, and take the lowest."""
    notes.put(f"execution-{os.environ['LOCAL_RANK']}", execution.model_dump())
    # Coming to the same one again is no move down, and could go on for ever.
    if _is_new(execution.model_dump_json(), notes):
        notes.shared.first(f"lowered-{_attempt()}", True)


def _is_curable(error: Exception, notes: Notes) -> bool:
    cause = curable_cause(error)
    if cause != "device":
        # A peer may leave many times at one step, for as long as it has something to give up.
        return cause == "peer"
    # A device that fails twice in the same words, at the same step, would do so a third time.
    return _is_new(" ".join([*getattr(error, "__notes__", ()), first_line(error)])[:200], notes)


def _lose_peers(error: Exception, notes: Notes) -> NoReturn:
    if notes.shared.get("failure") is not None:
        fail(PlimsollError("Another rank failed.", "See its error."), notes)
    lost = PlimsollError(f"This rank lost its peers or its device: {first_line(error).rstrip('.')}.", "Run again.")
    # If all the restarts have not cured it, then it was something else, and only the traceback can say what.
    _restart(lost, notes, trace=error if _attempt() else None)


def crash(error: Exception, notes: Notes, who: str = "A worker") -> NoReturn:
    cause = f"{who} crashed with {type(error).__name__}: {first_line(error)}"
    fix = "The traceback is above. The last checkpoint is intact."
    if isinstance(error, ImportError):
        fix = "The traceback above names the library. Install it again, in a version that Plimsoll allows."
    fail(PlimsollError(cause, fix), notes, trace=error)


def _restart(error: PlimsollError, notes: Notes, trace: Exception | None = None) -> NoReturn:
    if notes.get("stop"):
        if notes.shared.get("failure") is None:
            notes.shared.first("stopped_unsaved", True)
        cause = f"The run could not stop on a new checkpoint. {error.cause}"
        fail(PlimsollError(cause, "The same command resumes it from the last one."), notes)
    if not _may_restart(notes):
        fail(error, notes, trace)
    if notes.shared.first(f"restart-{_attempt()}", os.environ["RANK"]) == os.environ["RANK"]:
        print(f"warning: rank {os.environ['RANK']}: {printable(error.cause)} The workers restart.", file=sys.stderr)
    _leave(1)


def _may_restart(notes: Notes) -> bool:
    if has_launcher():
        return restarts_left(notes, _attempt()) > 0
    return _attempt() < int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))


def fail(error: PlimsollError, notes: Notes, trace: Exception | None = None) -> NoReturn:
    """The first failure is the one that is shown: by our launcher if there is one, or else from here."""
    mine = {"status": error.exit_status, "cause": error.cause, "fix": error.fix, "pid": os.getpid()}
    with notes.shared.lock("failure"):
        is_first = notes.shared.first("failure", mine) == mine
        if is_first and trace is not None:
            traceback.print_exception(trace)
        if is_first and not has_launcher():
            print(f"error: {printable(error)}", file=sys.stderr, flush=True)
    # torchrun restarts on any status but 0, and would lose the status anyway.
    _leave(0 if has_launcher() else error.exit_status)


def _attempt() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def _is_new(event: str, notes: Notes) -> bool:
    """Whether no earlier attempt has met it."""
    name = hashlib.sha256(ascii(event).encode()).hexdigest()
    return bool(notes.shared.first(name, _attempt()) == _attempt())


def _leave(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    notes = notes_of_this_launch()
    raise SystemExit(work(Settings.model_validate(notes.get("settings")), notes))
