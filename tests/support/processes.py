"""Real processes under a hard timeout, so that a hang fails a test and leaves nothing behind."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from support.ledger import expect

ROOT = Path(__file__).parents[2]
TRAIN_SCRIPT = ROOT / "train" / "train.py"
PLIMSOLL = [sys.executable, "-m", "plimsoll"]
WARM_PLIMSOLL = [sys.executable, "-m", "support.warm_launcher"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
# Only a guard against a hang. The longest launch takes 5 minutes on two slow cores that other tests share.
TIMEOUT = 900


@dataclass
class Finished:
    status: int
    output: str


class Process:
    def __init__(self, popen, log):
        self.popen, self._log = popen, log

    def finish(self, timeout=TIMEOUT):
        try:
            return Finished(self.popen.wait(timeout), self._log.read_text())
        except subprocess.TimeoutExpired:
            raise AssertionError(f"It hangs:\n{self._log.read_text()}") from None

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert self.popen.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.005)

    def output(self):
        return self._log.read_text()


def for_tests(environment):
    search = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(ROOT / "tests")]))
    return dict(environment) | {"PYTHONPATH": search, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def started(command, environment=None, cwd=None):
    log = Path(cwd or ".").absolute() / f"output-{time.monotonic_ns()}.log"
    environment = for_tests(environment or os.environ)
    with log.open("w") as file:
        popen = subprocess.Popen(
            [str(word) for word in command], stdout=file, stderr=file, env=environment, cwd=cwd, start_new_session=True
        )
    try:
        yield Process(popen, log)
    finally:
        if popen.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(popen.pid, signal.SIGKILL)
            popen.wait()


def run(command, **options):
    with started(command, **options) as process:
        return process.finish()


def torchrun(nproc, *arguments):
    """Where the ranks are warm, so is torchrun."""
    python = os.environ.get("PYTHON_EXEC", sys.executable)
    return [python, *TORCHRUN[1:], "--standalone", f"--nproc-per-node={nproc}", *arguments]


def with_fault(folder, expression):
    """An environment in which every worker runs inside the context `expression`, written with `support.faults`."""
    hook = Path(folder).absolute() / "hook"
    hook.mkdir(exist_ok=True)
    expect("the workers' faults")
    (hook / "sitecustomize.py").write_text(
        "import os, signal, time\n"
        "if 'LOCAL_RANK' in os.environ and 'HAS_FAULT' not in os.environ:\n"
        "    os.environ['HAS_FAULT'] = '1'  # A worker's own children are no workers.\n"
        "    from plimsoll.libraries import loading_for_good\n"
        "    with loading_for_good():\n"
        "        from support.faults import *\n"
        '    expect("the workers\' faults")()\n'
        f"    armed = {expression}\n"
        "    armed.__enter__()\n"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(hook), os.environ.get("PYTHONPATH")]))}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def descendants(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found
