"""torchrun as the launcher starts it: patient with a worker that is saving, and without tracebacks of its own."""

import logging
import os
import sys

from plimsoll.libraries import loading_for_good
from plimsoll.training.launch import die_with_parent
from plimsoll.training.signals import STOP_SIGNALS

# torchrun's default is to kill the workers 30 s after a signal, which may be in the middle of a step or a save.
_SHUTDOWN_SECONDS = 3600


def main(launcher_pid: int, argv: list[str]) -> int:
    die_with_parent()
    if os.getppid() != launcher_pid:
        return 1
    with loading_for_good():
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    wanted = {
        "--shutdown-timeout": str(_SHUTDOWN_SECONDS),
        "--signals-to-handle": ",".join(["SIGHUP", *(each.name for each in STOP_SIGNALS)]),
    }
    known = run.get_args_parser().format_help()
    options = [f"{name}={value}" for name, value in wanted.items() if name in known]
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args([*argv, *options, "--module", "plimsoll.cli.worker"]))
    except (SignalException, ChildFailedError):
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main(int(sys.argv[1]), sys.argv[2:]))
