"""Runs that are there to be killed."""

import itertools
import json
import os
import signal
import sys
from contextlib import suppress

from support.processes import started
from support.runs import train, without_reports


def victim(python, out, kill_at_sync=None, **settings):
    return started([python, "-m", "support.victims", json.dumps([out, kill_at_sync, settings])])


def kill(process):
    """The run itself, and not what stands for it: once the process has finished, the run's lock must be free."""
    with suppress(ProcessLookupError):
        os.kill(int(process.output().split()[0]), signal.SIGKILL)


def _train(out, kill_at_sync, settings):
    print(os.getpid(), flush=True)
    calls, fsync = itertools.count(), os.fsync
    os.fsync = lambda file: signal.raise_signal(signal.SIGKILL) if next(calls) == kill_at_sync else fsync(file)
    with without_reports():
        train(out, **settings)


if __name__ == "__main__":
    _train(*json.loads(sys.argv[1]))
