"""`python -m plimsoll` under the fixture `warm_ranks`, with a torchrun that is warm too.

That torchrun is not the launcher's child, so tests of who gets a signal, and who dies with whom, use the real command.
"""

import os
import runpy
from types import SimpleNamespace
from unittest import mock


def warm_torchrun():
    return mock.patch("plimsoll.launch.launcher.sys", SimpleNamespace(executable=os.environ["PYTHON_EXEC"]))


if __name__ == "__main__":
    with warm_torchrun():
        runpy.run_module("plimsoll", run_name="__main__", alter_sys=True)
