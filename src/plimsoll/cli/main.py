"""`plimsoll`: picks the command, and turns an expected failure into a message and an exit status."""

import signal
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pkgutil import resolve_name

from plimsoll.console import never_fail_to_print, printable
from plimsoll.errors import InputError, PlimsollError
from plimsoll.libraries import quieten_libraries
from plimsoll.version import __version__

# Each is `run(argv)` in a module of its name, or is in `_IN_SHARED_MODULES`.
# Only the chosen one is imported, so the light ones are quick.
COMMANDS = {
    "train": "Train a model, or continue a run. With no flags: a one-minute demo.",
    "generate": "Continue a prompt with a trained model.",
    "chat": "Hold a conversation with a trained model.",
    "eval": "Run benchmarks, or measure perplexity on a file.",
    "export": "Turn a checkpoint into a transformers folder, or GGUF.",
    "import": "Turn a config of axolotl, LLaMA-Factory or TRL into one of Plimsoll's.",
    "plan": "Will it fit, how long will it take, and what will it cost?",
    "doctor": "Diagnose a run from its settings and its log.",
    "report": "Draw one or more runs on a self-contained HTML page.",
    "preview": "Show samples as the model will see them.",
    "checkpoints": "List, verify, pull or prune a run's checkpoints, in a folder or on the Hub.",
    "kaggle": "Plan, rehearse and drive a run across Kaggle sessions.",
    "mix": "Build a deduplicated, tokenized corpus from a recipe of sources.",
    "audit": "Find a mix's overlap with benchmarks, and mask it.",
    "publish": "Publish a mix or a model on the Hub.",
    "verify": "Hash a mix again, against its manifest.",
    "sync": "Copy a folder to or from a Hub repo, verified.",
    "completion": "Print the script that completes these commands in bash or zsh.",
}
COMMAND_ALIASES = {"infer": "generate"}
_IN_SHARED_MODULES = {"eval": "release:run_eval", "export": "release:run_export", "import": "migrate:run"}


def main(argv: Sequence[str] | None = None) -> int:
    quieten_libraries()
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except PlimsollError as error:
        return _leave(error.exit_status, f"error: {printable(error)}")
    except RuntimeError as error:
        # Any path may be `~data` by mistake, and pathlib has no class for that.
        if "home directory" not in str(error):
            raise
        refusal = InputError("A path that begins with ~ is in no user's home.", "For your own, begin it with ~/.")
        return _leave(refusal.exit_status, f"error: {refusal}")
    except KeyboardInterrupt:
        return _leave(128 + signal.SIGINT, "Interrupted. The same command continues from the last checkpoint, if any.")
    except BrokenPipeError:
        # As `| head` closes it.
        never_fail_to_print()
        return 128 + signal.SIGPIPE


def _leave(status: int, message: str) -> int:
    never_fail_to_print()
    print(message, file=sys.stderr)
    return status


def command(name: str) -> Callable[[Sequence[str]], int]:
    run: Callable[[Sequence[str]], int] = resolve_name("plimsoll.cli." + _IN_SHARED_MODULES.get(name, f"{name}:run"))
    return run


def _dispatch(argv: Sequence[str]) -> int:
    name = COMMAND_ALIASES.get(argv[0], argv[0]) if argv else "--help"
    if name in COMMANDS:
        return command(name)(argv[1:])
    if name == "--version":
        print(f"plimsoll {__version__}")
    elif name in ("-h", "--help"):
        commands = "".join(f"  {name:<13}{summary}\n" for name, summary in COMMANDS.items())
        print(f"usage: plimsoll COMMAND [flags]\n\n{commands}\n`plimsoll COMMAND --help` lists a command's flags.")
    else:
        close = get_close_matches(name, COMMANDS, n=1)
        fix = f"Did you mean `plimsoll {close[0]}`?" if close else f"The commands are: {', '.join(COMMANDS)}."
        raise InputError(f"There is no command called {name!r}.", fix)
    return 0
