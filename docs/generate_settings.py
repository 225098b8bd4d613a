"""Writes settings.md, and the stub from which editors know the keywords: `python docs/generate_settings.py`."""

import inspect
import textwrap
from pathlib import Path

import plimsoll
from plimsoll.cli.flags import is_switch, metavar
from plimsoll.config.parsing import ALIASES
from plimsoll.config.settings import FLAGS, Settings, flag

_INTRODUCTION = """\
# Settings

<!-- Made by docs/generate_settings.py. Edit the schema, not this page. -->

Flags take `-` or `_`, and override `--config FILE` (TOML, YAML or JSON, flat, with the same names). Each switch has a
`--no-` form. Counts may be written `1e9` or `2.5B`, sizes `2GiB`, and times `90s`, `20m` or `11.5h`.

The defaults below are those of a new model; [training.md](training.md#defaults) has those that depend on the job.
[checkpoints.md](checkpoints.md#settings-on-a-resume) explains the last column. A *launch* is one execution of the
command; a run may take several.
"""

STUB = Path(__file__).parents[1] / "src" / "plimsoll" / "__init__.pyi"
_HEAD_OF_THE_STUB = """\
# Made by docs/generate_settings.py, for editors. Edit the schemas and api.py, not this file.
# ruff: noqa: E501
# fmt: off

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from plimsoll.errors import CheckpointError, DivergedError, DoesNotFitError, InputError, PlimsollError
from plimsoll.preflight.preview import Preview
from plimsoll.training.result import TrainResult
from plimsoll.version import __version__
"""


def _row(name: str) -> str:
    about, default = FLAGS[name], Settings.model_fields[name].default
    usage = flag(name) if is_switch(name) else f"{flag(name)} {metavar(name)}".replace("|", "\\|")
    aliases = "".join(
        f" Also `{flag(alias)}`." if value is None else f" `{flag(alias)}` means `{value}`."
        for alias, (target, value) in ALIASES["train"].items()
        if target == name
    )
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    shown = "" if default is None or default is False else shown
    return f"| `{usage}` | {shown} | {about.help}{aliases} | {about.on_resume.value} |"


def render() -> str:
    lines = [_INTRODUCTION]
    for group in dict.fromkeys(about.group for about in FLAGS.values()):
        lines += [f"## {group}\n", "| Flag | Default | Meaning | On a resume |", "|---|---|---|---|"]
        lines += [*(_row(name) for name, about in FLAGS.items() if about.group == group), ""]
    return "\n".join(lines)


def _declaration(function) -> str:
    signature = inspect.signature(function)
    positional = [each for each in signature.parameters.values() if each.kind != each.KEYWORD_ONLY]
    keywords = list(signature.parameters.values())[len(positional) :]
    parameters = "".join(f"    {each},\n" for each in (*positional, "*", *keywords))
    documentation = textwrap.indent(f'"""{function.__doc__}\n"""', " " * 4)
    return f"def {function.__name__}(\n{parameters}) -> {signature.return_annotation}:\n{documentation}\n"


def render_stub() -> str:
    functions = [each for name in plimsoll.__all__ if inspect.isfunction(each := getattr(plimsoll, name))]
    return "\n".join([_HEAD_OF_THE_STUB, f"__all__ = {plimsoll.__all__}\n", *map(_declaration, functions)])


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(render())
    STUB.write_text(render_stub())
