"""Starting torchrun, and making up for what it does not do: keep an exit status, and restart only when that helps."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plimsoll.config.settings import Settings
from plimsoll.engine.specs import first_engine
from plimsoll.errors import InputError, PlimsollError
from plimsoll.training.notes import NOTES_VARIABLE, Notes
from plimsoll.training.result import TrainResult
from plimsoll.training.stopping import handling_stops, is_listening

# Enough for ZeRO to halve a budget from the largest to a single sample, one restart at a time.
MAX_RESTARTS = 8
_GRACE_SECONDS = 10
_RANKS_PER_CORE = 4
_PR_SET_PDEATHSIG = 1


def ranks_to_launch(settings: Settings) -> int | None:
    """How many workers to start, or `None` to train in this process."""
    if "RANK" in os.environ or settings.dry_run:
        return None
    if settings.nproc is not None:
        if settings.nproc > (most := _RANKS_PER_CORE * (os.cpu_count() or 1)):
            raise InputError(
                f"--nproc {settings.nproc:,} is more ranks than this machine can run, which is {most}.",
                "Leave it out, for one rank on each GPU.",
            )
        return settings.nproc
    import torch

    # Sharding needs a process group, even of one.
    return torch.cuda.device_count() or (1 if first_engine(settings).shards_optimizer else None)


def die_with_parent() -> None:
    """torchrun puts each worker in a session of its own, where it would outlive a SIGKILL and go on writing."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def launch(settings: Settings, nproc: int, started: float) -> TrainResult:
    with tempfile.TemporaryDirectory(prefix="plimsoll-launch-") as folder:
        notes = Notes(Path(folder))
        notes.put("settings", settings.given())
        notes.put("started", started)
        # torchrun would give each of several workers one thread, however many cores there are.
        threads = str(max(1, len(os.sched_getaffinity(0)) // nproc))
        defaults = {"OMP_NUM_THREADS": threads} if nproc > 1 else {}
        command = [sys.executable, "-m", "plimsoll.launch.agent", str(os.getpid()), "--standalone", "--log-dir", folder]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={nproc}", f"--max-restarts={MAX_RESTARTS}"]
        # In a session of its own, the agent is out of the terminal's reach.
        with subprocess.Popen(
            command, env=defaults | os.environ.copy() | {NOTES_VARIABLE: folder}, start_new_session=True
        ) as agent:
            signals = _supervise(agent, notes, nproc)
        return _outcome(notes, signals)


def _supervise(agent: subprocess.Popen[bytes], notes: Notes, nproc: int) -> list[int]:
    """Wait for the agent, passing a stop on to the workers. Returns the signals that came.

    A stop goes past torchrun, which would give the workers 30 s to finish their step, save and push.
    """
    received: list[int] = []

    def on_signal(number: int) -> None:
        is_first = not received
        received.append(number)
        if is_first:
            # The note comes first: a worker that is not listed yet will read it.
            notes.put("stop", number)
            notes.put("save_is_due", _are_training(notes, nproc))
            _signal_workers(notes, nproc, number)
        if received.count(signal.SIGINT) > 1:
            agent.kill()

    def has_stopped() -> bool:
        return bool(received) and not _signal_workers(notes, nproc, 0)

    with handling_stops(on_signal):
        _wait(agent, until=lambda: has_stopped() or notes.get("failure") is not None)
        # A rank that failed alone may have left the others inside a collective.
        deadline = time.monotonic() + _GRACE_SECONDS
        _wait(agent, until=lambda: has_stopped() or time.monotonic() > deadline)
        agent.kill()
    return received


def _workers(notes: Notes, nproc: int) -> list[int]:
    return [pid for rank in range(nproc) if (pid := notes.get(f"pid-{rank}"))]


def _are_training(notes: Notes, nproc: int) -> bool:
    return sum(is_listening(notes, pid) for pid in _workers(notes, nproc)) == nproc


def _signal_workers(notes: Notes, nproc: int, number: int) -> int:
    """Returns how many are alive."""
    alive = 0
    for pid in _workers(notes, nproc):
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            alive += 1
    return alive


def _wait(agent: subprocess.Popen[bytes], until: Callable[[], bool]) -> None:
    while agent.poll() is None and not until():
        time.sleep(0.1)


def _outcome(notes: Notes, signals: list[int]) -> TrainResult:
    if result := notes.get("result"):
        paths = {name: Path(result[name]) for name in ("out", "checkpoint", "final") if result[name] is not None}
        return TrainResult(**result | paths)
    if failure := notes.get("failure"):
        kinds = {kind.exit_status: kind for kind in PlimsollError.__subclasses__()}
        raise kinds.get(failure["status"], PlimsollError)(failure["cause"], failure["fix"])
    if notes.get("save_is_due") and signals.count(signal.SIGINT) < 2:
        raise PlimsollError(
            f"A worker died while the run was stopping on {signal.Signals(signals[0]).name}.",
            "Suspect Linux's OOM killer. The same command resumes the run from its last checkpoint.",
        )
    if signal.SIGINT in signals:
        raise KeyboardInterrupt
    if signals:
        raise SystemExit(128 + signals[0])
    raise PlimsollError(
        "The workers kept dying, and no restart is left.",
        "Their errors are above. With none, suspect Linux's OOM killer. The same command resumes the run.",
    )
