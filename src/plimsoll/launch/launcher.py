"""Starting torchrun, and making up for what it does not do: keep an exit status, and restart only when that helps."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from plimsoll.config.settings import Settings
from plimsoll.engine.specs import first_engine
from plimsoll.errors import InputError, PlimsollError
from plimsoll.launch import slurm
from plimsoll.launch.relay import Relay
from plimsoll.launch.restarts import MAX_RESTARTS, Attempts
from plimsoll.training.callers import Caller
from plimsoll.training.notes import NOTES_VARIABLE, Notes, notes_of_launcher
from plimsoll.training.result import TrainResult
from plimsoll.training.stopping import handling_stops, is_listening

# torchrun cannot tell one kind of restart from another, so the counting is ours.
_NO_LIMIT = 1_000_000
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.1
# Every node asks the same file server, for as long as the job lasts.
_SHARED_POLL_SECONDS = 1.0
_RANKS_PER_CORE = 4
_PR_SET_PDEATHSIG = 1


def ranks_to_launch(settings: Settings) -> int | None:
    """How many workers to start, or `None` to train in this process."""
    if "RANK" in os.environ or settings.dry_run:
        return None
    if slurm.is_in_job():
        slurm.require_fit_for_job(settings)
    if settings.nproc is not None:
        if settings.nproc > (most := _RANKS_PER_CORE * (os.cpu_count() or 1)):
            raise InputError(
                f"--nproc {settings.nproc:,} is more ranks than this machine can run, which is {most}.",
                "Leave it out, for one rank on each GPU.",
            )
        return settings.nproc
    import torch

    # Sharding needs a process group, even of one.
    return torch.cuda.device_count() or (1 if first_engine(settings).shards_optimizer or slurm.is_in_job() else None)


def die_with_parent() -> None:
    """torchrun puts each worker in a session of its own, where it would outlive a SIGKILL and go on writing."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def launch(settings: Settings, nproc: int, started: float, caller: Caller | None = None) -> TrainResult:
    with tempfile.TemporaryDirectory(prefix="plimsoll-launch-") as folder:
        notes = notes_of_launcher(folder)
        notes.put("settings", settings.given())
        notes.put("started", started)
        notes.put("max_restarts", MAX_RESTARTS)
        # torchrun would give each of several workers one thread, however many cores there are.
        threads = str(max(1, len(os.sched_getaffinity(0)) // nproc))
        defaults = {"OMP_NUM_THREADS": threads} if nproc > 1 else {}
        command = [sys.executable, "-m", "plimsoll.launch.agent", str(os.getpid()), "--log-dir", folder]
        command += [*slurm.rendezvous(), f"--nproc-per-node={nproc}", f"--max-restarts={_NO_LIMIT}"]
        environment = defaults | os.environ.copy() | {NOTES_VARIABLE: folder}
        with (
            closing(Relay(folder, notes, caller)) as relay,
            # In a session of its own, the agent is out of the terminal's reach.
            subprocess.Popen(
                command, env=environment, stdout=relay.output, stderr=relay.output, start_new_session=True
            ) as agent,
        ):
            relay.show_output_of(agent)
            try:
                signals = _supervise(agent, relay, notes, nproc, Attempts(Path(folder), notes, nproc))
            finally:
                # Should the launcher itself fail, the workers would wait for its answer, and it for their end.
                agent.kill()
            relay.drain()
        _note_the_end(notes, signals)
        return _outcome(notes, signals)


def _supervise(agent: subprocess.Popen[bytes], relay: Relay, notes: Notes, nproc: int, attempts: Attempts) -> list[int]:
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
            relay.interrupt_caller()

    def has_stopped() -> bool:
        return bool(received) and not _signal_workers(notes, nproc, 0)

    def is_over() -> bool:
        number = notes.shared.get("stop")
        if received and not number:
            notes.shared.first("stop", received[0])
        elif number and not received:
            on_signal(number)
        attempts.follow()
        return has_stopped() or attempts.are_used_up or notes.shared.get("failure") is not None

    with handling_stops(on_signal):
        _wait(agent, relay, until=is_over, seconds=_POLL_SECONDS if notes.shared is notes else _SHARED_POLL_SECONDS)
        # A rank that failed alone may have left the others inside a collective.
        deadline = time.monotonic() + (0 if attempts.are_used_up else _GRACE_SECONDS)
        _wait(agent, relay, until=lambda: has_stopped() or time.monotonic() > deadline)
        agent.kill()
        # The agent may have ended since the last look, for a stop on another node.
        is_over()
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


def _wait(
    agent: subprocess.Popen[bytes], relay: Relay, until: Callable[[], bool], seconds: float = _POLL_SECONDS
) -> None:
    while agent.poll() is None and not until():
        relay.serve(seconds)


def _note_the_end(notes: Notes, signals: list[int]) -> None:
    """For the other nodes, and for train/slurm.sbatch."""
    result, failure = notes.shared.get("result"), notes.shared.get("failure")
    if not (result or failure or signals):
        cause = "The workers kept dying, and no restart is left."
        fix = "Their errors are above. With none, suspect Linux's OOM killer. The same command resumes the run."
        notes.shared.first("failure", {"status": PlimsollError.exit_status, "cause": cause, "fix": fix})
    elif signals and not (result and result["final"]) and (not failure or notes.shared.get("stopped_unsaved")):
        name = signal.Signals(signals[0]).name
        notes.shared.first("interrupted", {"signal": name, "has_trained": bool(notes.get("began"))})


def _outcome(notes: Notes, signals: list[int]) -> TrainResult:
    if result := notes.shared.get("result"):
        paths = {name: Path(result[name]) for name in ("out", "checkpoint", "final") if result[name] is not None}
        return TrainResult(**result | paths)
    if failure := notes.shared.get("failure"):
        kinds = {kind.exit_status: kind for kind in PlimsollError.__subclasses__()}
        raise kinds.get(failure["status"], PlimsollError)(failure["cause"], failure["fix"])
    if notes.get("save_is_due") and signals.count(signal.SIGINT) < 2:
        raise PlimsollError(
            f"A worker died while the run was stopping on {signal.Signals(signals[0]).name}.",
            "Suspect Linux's OOM killer. The same command resumes the run from its last checkpoint.",
        )
    if signal.SIGINT in signals:
        raise KeyboardInterrupt
    raise SystemExit(128 + signals[0])
