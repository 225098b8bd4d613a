"""`plimsoll`: picks the command, and turns an expected failure into a message and an exit status."""

import signal
import sys
from collections.abc import Sequence
from difflib import get_close_matches

from plimsoll.cli import train
from plimsoll.errors import InputError, PlimsollError
from plimsoll.version import __version__

_COMMANDS = {"train": train}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except PlimsollError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from the last checkpoint, if any.", file=sys.stderr)
        return 128 + signal.SIGINT


def _dispatch(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in _COMMANDS:
        status: int = _COMMANDS[name].run(argv[1:])
        return status
    if name == "--version":
        print(f"plimsoll {__version__}")
    elif name in ("-h", "--help"):
        commands = "".join(f"  {name:<13}{command.__doc__}\n" for name, command in _COMMANDS.items())
        print(f"usage: plimsoll COMMAND [flags]\n\n{commands}\n`plimsoll COMMAND --help` lists a command's flags.")
    else:
        close = get_close_matches(name, _COMMANDS, n=1)
        fix = f"Did you mean `plimsoll {close[0]}`?" if close else f"The commands are: {', '.join(_COMMANDS)}."
        raise InputError(f"There is no command called {name!r}.", fix)
    return 0
