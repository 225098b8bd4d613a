"""The flags of `plimsoll train`, made from the schema."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, Literal, get_args, get_origin

from plimsoll.cli.arguments import Parser
from plimsoll.config.parsing import ALIASES, canonical_name, load_settings, other_names
from plimsoll.config.recipes import RUNS, recipes_in
from plimsoll.config.settings import ABOUT, FLAGS, REPEATABLE, Compiling, Settings, flag
from plimsoll.errors import InputError

_TRAIN = "Train a model, or continue the run in --out. Defaults suit the job, and are printed at launch."
_CHOOSING_ROWS = (
    *("data_config", "data_split", "data_weights", "max_rows"),
    *("text_field", "prompt_field", "response_field"),
)
_LISTS_OF_NAMES = ("freeze", "add_tokens", "lora_targets", "lora_also", "report_to")


class _Joined(argparse.Action):
    """`--freeze A --freeze B` is `--freeze A,B`."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, name: str | None = None) -> None:
        earlier = vars(namespace).get(self.dest)
        setattr(namespace, self.dest, f"{earlier},{values}" if earlier else values)


class _Once(argparse.Action):
    """For a flag that may be repeated in the hope of both. Letting the last count would drop the first in silence."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, name: str | None = None) -> None:
        if (first := vars(namespace).setdefault(self.dest, values)) != values:
            raise InputError(
                f"{name} is given twice, as {first} and as {values}, and takes one.", "Keep one of the two."
            )


def parse_flags(argv: Sequence[str]) -> Settings:
    return settings_from(build_parser(), argv)[1]


def settings_from(
    parser: argparse.ArgumentParser, argv: Sequence[str], own: Collection[str] = ()
) -> tuple[dict[str, Any], Settings]:
    """The values of the flags that are a command's `own`, and the settings."""
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        if unknown[0].startswith("-"):
            canonical_name(unknown[0].partition("=")[0].replace("--no-", "--"))
        fix = "Flags look like `--data FILE`. For several files, repeat --data, or put a glob in quotes."
        raise InputError(f"{unknown[0]!r} is not a flag, nor the value of one.", fix)
    values = vars(parsed)
    return {name: values.pop(name) for name in own}, load_settings(values.pop("config", None), values)


def build_parser(
    command: str = "plimsoll train", description: str = _TRAIN, shown: Collection[str] | None = None
) -> argparse.ArgumentParser:
    """All flags are accepted, and --help lists those of the groups that are `shown`."""
    usage = "%(prog)s [--config FILE|RECIPE] [flags]"
    parser = Parser(prog=command, usage=usage, description=description, argument_default=argparse.SUPPRESS)
    text = f"Settings in TOML, YAML or JSON, or a recipe: {', '.join(recipes_in(RUNS))}. Flags override them."
    parser.add_argument("--config", action=_Once, metavar="FILE|RECIPE", help=text)
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(a.group for a in FLAGS.values())}
    for name, about in FLAGS.items():
        spellings = [
            flag(name),
            *map(flag, other_names(name, ALIASES["train"])),
        ]
        text = about.help.replace("%", "%%") if shown is None or about.group in shown else argparse.SUPPRESS
        if Settings.model_fields[name].annotation == Compiling:
            never = text if text == argparse.SUPPRESS else "Never compile."
            groups[about.group].add_argument(*spellings, nargs="?", const=True, metavar="auto", help=text)
            groups[about.group].add_argument(flag(f"no_{name}"), action="store_false", dest=name, help=never)
        elif is_switch(name):
            groups[about.group].add_argument(*spellings, action=argparse.BooleanOptionalAction, help=text)
        else:
            action = _when_repeated(name)
            groups[about.group].add_argument(*spellings, action=action, metavar=metavar(name), help=text, dest=name)
        for alias, meaning in ALIASES["train"].items():
            if meaning.name == name and meaning.value is not None:
                same = text if text == argparse.SUPPRESS else f"The same as {flag(name)} {meaning.value}."
                groups[about.group].add_argument(flag(alias), action="store_true", help=same)
    return parser


def _when_repeated(name: str) -> str | type[argparse.Action]:
    if name in (*REPEATABLE, "sample_prompt"):
        return "append"
    return _Joined if name in _LISTS_OF_NAMES else _Once if name in _CHOOSING_ROWS else "store"


def is_switch(name: str) -> bool:
    return Settings.model_fields[name].annotation in (bool, bool | None)


def metavar(name: str) -> str:
    annotation = Settings.model_fields[name].annotation
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return "|".join(get_args(literals[0])) if literals and annotation != Compiling else ABOUT[name].metavar
