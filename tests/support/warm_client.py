"""Stands where `python` would, and has the warm server run the program. Signals and the exit status pass through.

It imports nothing of ours, so that it starts at once.
"""

import ctypes
import json
import os
import signal
import socket
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def main(address, *argv):
    # The program is not our parent's child, so it cannot ask for this itself.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([argv, dict(os.environ), str(Path.cwd()), os.getppid()]).encode() + b"\n")
        for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(each, lambda number, _: server.sendall(b"%d\n" % number))
        status = int(server.makefile().readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
