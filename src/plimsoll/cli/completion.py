"""`plimsoll completion SHELL`. The script holds every word, so no Python runs at a Tab."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import shtab

from plimsoll.cli import kaggle
from plimsoll.cli.arguments import Parser, parser_of
from plimsoll.cli.flags import build_parser
from plimsoll.cli.main import COMMANDS, command
from plimsoll.config.recipes import MIXES, PLANS, RUNS, recipes_in

# These hand the flags that they do not know to the parser of `plimsoll train`.
_WITH_THE_FLAGS_OF_TRAIN = ("plan", "kaggle plan", "kaggle render")
_CHOICES = re.compile(r"[a-z][a-z0-9_]*(\|[a-z0-9_]+)+")


def run(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="plimsoll completion",
        description='Print a script that completes commands, flags and choices: eval "$(plimsoll completion bash)".',
    )
    parser.add_argument("shell", choices=("bash", "zsh"))
    shell = parser.parse_args(argv).shell
    print(shtab.complete(_all_commands(), shell))
    return 0


def _all_commands() -> argparse.ArgumentParser:
    """The commands have no parser in common, so that each can start without importing the others."""
    root = argparse.ArgumentParser(prog="plimsoll")
    root.add_argument("--version", action="store_true", help="Print the version.")
    commands = root.add_subparsers()
    for name, summary in COMMANDS.items():
        if name == "kaggle":
            verbs = commands.add_parser(name, help=summary).add_subparsers()
            for verb, (_, purpose) in kaggle.VERBS.items():
                _add(verbs.add_parser, [name, verb], purpose)
        else:
            _add(commands.add_parser, [name], summary)
    return root


def _add(add_parser: Callable[..., argparse.ArgumentParser], words: list[str], summary: str) -> None:
    parents = [build_parser()] if " ".join(words) in _WITH_THE_FLAGS_OF_TRAIN else []
    parents.append(parser_of(command(words[0]), words[1:]))
    parser = add_parser(words[-1], help=summary, parents=parents, add_help=False, conflict_handler="resolve")
    recipes = {"mix": [MIXES], "plan": [RUNS, PLANS]}.get(words[0], [RUNS])
    _offer_values(parser, _recipes_and_files(words[0], recipes))


def _offer_values(parser: argparse.ArgumentParser, recipes: dict[str, Any]) -> None:
    action: Any
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for verb in action.choices.values():
                _offer_values(verb, recipes)
        elif _CHOICES.fullmatch(action.metavar or ""):
            action.choices = action.metavar.split("|")
        elif action.nargs != 0 and not action.choices:
            action.complete = recipes if "RECIPE" in (action.metavar or "") else shtab.FILE


def _recipes_and_files(name: str, folders: list[Path]) -> dict[str, Any]:
    words, function = " ".join(recipes_in(*folders)), f"_plimsoll_{name}_files"
    preamble = {
        "bash": f'{function}() {{ compgen -W "{words}" -f -- "$1"; }}',
        "zsh": f'{function}() {{ _alternative "recipes:recipe:({words})" "files:file:_files"; }}',
    }
    return {"bash": function, "zsh": function, "preamble": preamble}
