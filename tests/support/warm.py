"""A `python` that has its libraries loaded: it starts a rank in under a second instead of ten.

A server imports torch, transformers and DeepSpeed once, and forks for each program. The program is a real process, with
its own arguments, environment, folder and streams, and it imports Plimsoll itself. It shares the server's hash seed and
is not its starter's child, so tests of those, of what loading prints, and of memory, use the real `python`.
"""

import atexit
import importlib
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from plimsoll.launch.launcher import die_with_parent
from plimsoll.libraries import loading_for_good
from support.processes import started

_LIBRARIES = (
    "torch._dynamo",
    "torch.distributed.run",
    "torch.nn.attention.varlen",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "rich.console",
    "matplotlib.figure",
    "matplotlib.backends.backend_svg",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # Whatever the optimizer, `initialize` imports it, and so inductor.
)


@contextmanager
def serving():
    """The path of the executable. It takes `-u` or `-P`, and a script or `-m MODULE`."""
    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        address, executable = Path(folder, "socket"), Path(folder, "python")
        client = [sys.executable, "-I", "-S", str(Path(__file__).with_name("warm_client.py")), str(address)]
        executable.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
        executable.chmod(0o700)
        # Should a library keep the address that it saw on import, its requests fail and reach no one.
        environment = os.environ | {"HF_ENDPOINT": "stale://hub", "HF_HOME": folder}
        with started([sys.executable, "-u", "-m", "support.warm", address], environment, cwd=folder) as server:
            server.wait_until(lambda: "listening" in server.output())
            yield str(executable)


def _serve(address):
    """Returns only in a fork, with its client."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("listening")
        with loading_for_good():
            for name in _LIBRARIES:
                if find_spec(name.partition(".")[0]):
                    importlib.import_module(name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            client, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return client
            client.close()


def _answer(client):
    streams = socket.recv_fds(client, 1, 3)[1]
    with client, client.makefile() as lines:
        argv, environment, folder, starter = json.loads(lines.readline())
        if program := os.fork():
            _attend(program, client, lines)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    # The launcher's torchrun leaves if its parent is another process. It does die with its starter, through the client.
    os.getppid = lambda: starter
    _adopt(environment)
    _run(argv)


def _attend(program, client, lines):
    def pass_on_signals():
        with suppress(OSError):
            for line in lines:
                os.kill(program, int(line))
        os.kill(program, signal.SIGKILL)  # The client has been killed.

    threading.Thread(target=pass_on_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    with suppress(OSError):
        client.sendall(b"%d\n" % status)
    os._exit(0)


def _adopt(environment):
    """Take on the environment, and redo what Python and the libraries read from it when they start."""
    from huggingface_hub import constants, hf_api

    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    hf_api.api.endpoint = importlib.reload(constants).ENDPOINT
    sys.path[:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for name in [name for name in sys.modules if name.partition(".")[0] in ("plimsoll", "support", "sitecustomize")]:
        del sys.modules[name]
    if find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")


def _run(argv):
    # Registered first and so run last: after the program's threads and handlers, but before every library is torn down.
    status = 1
    atexit.register(lambda: os._exit(status))
    try:
        _run_main(argv)
        status = 0
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise


def _run_main(argv):
    words = argv[1:] if argv[0] in ("-u", "-P") else argv
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    if argv[0] != "-P":
        sys.path.insert(0, str(Path.cwd() if is_module else Path(words[0]).resolve().parent))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    die_with_parent()
    _answer(_serve(sys.argv[1]))
