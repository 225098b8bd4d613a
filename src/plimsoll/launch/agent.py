"""torchrun as the launcher starts it: deaf to a stop, and without tracebacks of its own."""

import logging
import os
import signal
import sys

from plimsoll.console import never_fail_to_print
from plimsoll.launch.launcher import die_with_parent
from plimsoll.launch.worker import crash
from plimsoll.libraries import loading_for_good
from plimsoll.training.notes import notes_of_this_launch
from plimsoll.training.stopping import stop_signals


def main(launcher_pid: int, argv: list[str]) -> int:
    die_with_parent()
    never_fail_to_print()
    if os.getppid() != launcher_pid:
        return 1
    # A scheduler signals every process of a job, and torchrun would kill the workers 30 s later. Not SIG_IGN, which
    # the workers would inherit.
    for each in stop_signals():
        signal.signal(each, lambda *_: None)
    try:
        return _torchrun([*argv, "--signals-to-handle=SIGQUIT", "--module", "plimsoll.launch.worker"])
    except Exception as error:
        notes = notes_of_this_launch()
        if notes.shared.get("stop") or notes.shared.get("result"):
            # The first node has left, and has taken torchrun's store with it.
            return 1
        crash(error, notes, "torchrun")


def _torchrun(argv: list[str]) -> int:
    with loading_for_good():
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The second has a level of its own, and logs a traceback if the first node is quicker to leave.
    for name in ("torch.distributed.elastic", "torch.distributed.elastic.agent.server.api"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args(argv))
    except (SignalException, ChildFailedError):
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main(int(sys.argv[1]), sys.argv[2:]))
