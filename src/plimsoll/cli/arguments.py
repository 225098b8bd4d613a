"""What the commands' parsers share: the parser, the types of values, and flags that are made from a schema."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from plimsoll.config.parsing import Alias, other_names
from plimsoll.config.recipes import MIXES, file_or_recipe
from plimsoll.config.settings import UTF8, Count, Encoding, Seconds, flag, repo_name
from plimsoll.errors import InputError
from plimsoll.release.options import STEP_HELP, M, ModelOptions, Step, validated

_asked_for_help: ContextVar[list["Parser"] | None] = ContextVar("asked_for_help", default=None)


class Parser(argparse.ArgumentParser):
    """Flags take `-` or `_`, and a mistake is an `InputError`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([_with_dashes(word) for word in words], namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}.", f"`{self.prog} --help` lists the flags.")

    def print_help(self, file: Any = None) -> None:
        if (parsers := _asked_for_help.get()) is None:
            super().print_help(file)
        else:
            parsers.append(self)


def parser_of(run: Callable[[Sequence[str]], int], words: Sequence[str]) -> Parser:
    """The one that would answer `--help` after these words. A command builds it only when it runs."""
    parsers: list[Parser] = []
    token = _asked_for_help.set(parsers)
    try:
        with suppress(SystemExit):
            run([*words, "--help"])
    finally:
        _asked_for_help.reset(token)
    return parsers[0]


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def path(text: str) -> Path:
    return Path(text).expanduser()


def mix_recipe(text: str) -> Path:
    return file_or_recipe(text, MIXES)


def repo(text: str) -> str:
    try:
        repo_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None
    return text


def add_encoding(parser: argparse.ArgumentParser, of: str, default: str | None = UTF8) -> None:
    text = f"The encoding of {of}, such as cp1252, cp1250 or utf-16. Default: UTF-8."
    parser.add_argument("--encoding", type=encoding, default=default, metavar="NAME", help=text)


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=count, metavar="N", help="Processes to work in. Default: one for each core.")


def add_public(parser: argparse.ArgumentParser, repo: str = "--repo") -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    text = f"Allow {repo} to be public, and create it so. Without this, nothing is sent to a public repo."
    add("--public", "--no-private", action="store_true", help=text)
    add("--private", dest="public", action="store_false", default=False, help="The default.")


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=_like_a_setting(Step), metavar="N", help=STEP_HELP)


def _like_a_setting(annotation: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return TypeAdapter(annotation).validate_python(text)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid: {_reason(error)}") from None

    return parse


count, duration = _like_a_setting(Count), _like_a_setting(Seconds)
encoding = _like_a_setting(Encoding)


def add_model(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    text = "A run's folder, a checkpoint, a folder that transformers loads, or a Hub repo of a run or a model."
    parser.add_argument("model", nargs="?" if optional else None, metavar="MODEL", help=text)
    parser.add_argument("--trust-remote-code", action="store_true", help="Run Python code that comes with the model.")


def add_options(parser: argparse.ArgumentParser, schema: type[ModelOptions], aliases: Mapping[str, Alias]) -> None:
    for name, field in schema.model_fields.items():
        spellings = [flag(name), *map(flag, other_names(name, aliases))]
        origin, text = get_origin(field.annotation), field.description
        manner: dict[str, Any] = {"metavar": field.title}
        if field.annotation in (bool, bool | None):
            manner = {"action": "store_true" if field.annotation is bool else argparse.BooleanOptionalAction}
        elif origin is Literal:
            manner = {"metavar": "|".join(get_args(field.annotation))}
        elif origin is tuple:
            manner |= {"action": "extend", "nargs": "+"}
        text = f"{text} Default: {field.default}." if field.default else text
        parser.add_argument(*spellings, dest=name, default=argparse.SUPPRESS, help=text, **manner)
    for other, (name, value) in aliases.items():
        if value is not None:
            manner = {"action": "store_const", "const": value, "help": f"The same as {flag(name)} {value}."}
            parser.add_argument(flag(other), dest=name, default=argparse.SUPPRESS, **manner)


def read_options(args: argparse.Namespace, schema: type[M]) -> M:
    return validated(schema, {name: value for name, value in vars(args).items() if name in schema.model_fields})


def _reason(error: ValidationError) -> str:
    reason = error.errors()[0]["msg"].removeprefix("Value error, ")
    return reason[0].lower() + reason[1:]
