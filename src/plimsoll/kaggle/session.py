"""One session, from where the bootstrap hands over: look, plan, fetch, run, and say how it went."""

import io
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

from plimsoll.config.units import counted, format_duration, format_size
from plimsoll.console import announce, printing_notes
from plimsoll.errors import InputError, PlimsollError
from plimsoll.kaggle.bundle import download_inputs
from plimsoll.kaggle.heartbeat import Heartbeat, last_beat
from plimsoll.kaggle.job_spec import GPUS, REHEARSAL_VARIABLE, Command, Job, JobProgress, SessionResources
from plimsoll.launch.launcher import die_with_parent
from plimsoll.storage.contents import total_size
from plimsoll.training.stopping import handling_stops

_TAIL_CHARACTERS = 8000
_LAST_LINES_SECONDS = 5.0
# `preexec_fn` would do, but is not safe beside the heartbeat's thread. The tie to the parent survives the exec.
_TETHER = (
    "import os, sys; from plimsoll.launch.launcher import die_with_parent; "
    "die_with_parent(); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)
# In a process of its own, so that this one holds neither torch's memory nor a CUDA context.
_LIST_GPUS = (
    "from torch import cuda\n"
    "for index in range(cuda.device_count() if cuda.is_available() else 0): print(cuda.get_device_name(index))"
)


class Transcript(io.TextIOBase):
    """Passes output on without the token, and remembers its end."""

    def __init__(self, stream: TextIO, token: str) -> None:
        self._stream, self._token = stream, token
        self._lock = threading.RLock()
        self.tail = ""

    def write(self, text: str) -> int:
        clean = text.replace(self._token, "(the token)")
        with self._lock:
            self.tail = (self.tail + clean)[-_TAIL_CHARACTERS:]
            self._stream.write(clean)
            self._stream.flush()
        return len(text)


@dataclass
class Session:
    job: Job
    folder: Path
    started: float
    """On the monotonic clock, when the bootstrap began."""
    seconds_allowed: float
    is_rehearsal: bool = False

    def run(self) -> int:
        """The exit status."""
        transcript = Transcript(sys.stdout, os.environ["HF_TOKEN"])
        with redirect_stdout(transcript), redirect_stderr(transcript), printing_notes():
            try:
                return self._run(transcript)
            except Exception as error:
                return _report(error)

    def _run(self, transcript: Transcript) -> int:
        job = self.job
        progress = job.progress(last_beat(job.repo, job.name))
        announce("Job", f"{job.repo}: {progress}")
        if progress.is_complete and not self.is_rehearsal:
            announce("Complete", "there is nothing left to do")
            return 0
        name = f"{job.name}.rehearsal" if self.is_rehearsal else job.name
        heartbeat = Heartbeat(job.repo, name, job.id, lambda: transcript.tail, public=job.public)
        heartbeat.start()
        status = 1
        try:
            status = self._work(progress)
        except Exception as error:
            # Here, and not at the exit, so that the last heartbeat has it.
            status = _report(error)
        finally:
            heartbeat.end(status)
        return status

    def _work(self, progress: JobProgress) -> int:
        job, limits = self.job, self.job.limits(self.seconds_allowed)
        libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "huggingface_hub"))
        announce("Code", f"{job.code}; Python {sys.version.split()[0]}, {libraries}")
        gpus = _count_gpus() if job.uses_gpus and not self.is_rehearsal else 0
        self._fetch_inputs()
        end = self.started + limits.session_seconds
        resources = SessionResources(gpus, limits, end - limits.margin_seconds - time.monotonic())
        announce("Session", f"{format_duration(limits.session_seconds)} at most")
        for command in job.rehearsal if self.is_rehearsal else job.task.plan(progress, resources):
            announce("Command", shlex.join(["python", *command]))
            if status := _execute(command, self.folder, deadline=end - limits.margin_seconds / 2):
                announce("Failed", f"with exit status {status}")
                return status
        return 0

    def _fetch_inputs(self) -> None:
        self.folder.mkdir()
        free, needed = shutil.disk_usage(self.folder).free, total_size(self.job.inputs)
        announce("Scratch", f"{self.folder}, {format_size(free)} free. It is not kept: only what reaches the Hub is")
        if needed > free:
            raise InputError(
                f"The job's files take {format_size(needed)}, more than this session's disk has.",
                "Publish the data on the Hub, and train on it with --streaming.",
            )
        download_inputs(self.job.repo, self.job.inputs, self.folder)


def gpu_names() -> list[str]:
    listing = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True, check=False)
    # Through this process, so that the heartbeat has torch's warning about a driver, or its traceback.
    print(listing.stderr, end="", file=sys.stderr)
    if listing.returncode:
        raise PlimsollError(
            f"torch ended with exit status {listing.returncode} when it was asked for the GPUs.",
            "Its error is above. This machine's torch or its driver is broken.",
        )
    return listing.stdout.splitlines()


def _count_gpus() -> int:
    """Kaggle substitutes another machine for the one that was asked for, and does not say so."""
    names = gpu_names()
    announce("GPUs", ", ".join([counted(len(names), "GPU"), *names]))
    if not names:
        raise InputError(
            "This job is for two GPUs, and torch sees none.",
            "Verify your phone number with Kaggle, and in a notebook choose GPU T4 x2. Or render with --cpu.",
        )
    if len(names) < GPUS:
        print(f"warning: The job is for {GPUS} GPUs. On one it is the same job, and takes about twice as long.")
    return len(names)


def _execute(command: Command, folder: Path, deadline: float) -> int:
    """Run a command and relay its output. Nothing that it started outlives it."""
    signals: list[int] = []
    words = [sys.executable, "-c", _TETHER, *command]
    child = subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0)

    def stop(number: int) -> None:
        if not signals:
            child.terminate()
        signals.append(number)

    relay = threading.Thread(target=_relay, args=(child.stdout,), daemon=True)
    relay.start()
    with handling_stops(stop):
        try:
            child.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            announce("Deadline", "the session's time is up")
            stop(signal.SIGTERM)
            child.wait()
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    relay.join(_LAST_LINES_SECONDS)
    # A command that stops gracefully on a signal exits with 0, and is not done.
    if signals and child.returncode <= 0:
        return 128 + signals[0]
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _relay(pipe: Iterable[bytes]) -> None:
    for line in pipe:
        print(line.decode(errors="replace"), end="")


def _report(error: Exception) -> int:
    if not isinstance(error, PlimsollError):
        traceback.print_exception(error)
        return PlimsollError.exit_status
    print(f"error: {error}")
    return error.exit_status


def main(job: str, scratch: str, started: str, seconds_allowed: str) -> int:
    """Every bootstrap that has been rendered calls this, so its arguments are a stored format."""
    die_with_parent()
    is_rehearsal = REHEARSAL_VARIABLE in os.environ
    return Session(
        Job.read(Path(job)), Path(scratch, "work"), float(started), float(seconds_allowed), is_rehearsal
    ).run()


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
