"""What the commands that take a trained model share: how it is named, and flags made from a schema of options."""

import argparse
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from plimsoll.config.parsing import Alias, other_names
from plimsoll.config.settings import flag
from plimsoll.errors import InputError
from plimsoll.release.options import Options

Chosen = TypeVar("Chosen", bound=Options)


def add_model(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    text = "A run's folder, a checkpoint, a folder that transformers loads, or a Hub repo of a run or a model."
    parser.add_argument("model", nargs="?" if optional else None, metavar="MODEL", help=text)
    parser.add_argument("--trust-remote-code", action="store_true", help="Run Python code that comes with the model.")


def add_options(parser: argparse.ArgumentParser, schema: type[Options], aliases: Mapping[str, Alias]) -> None:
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


def read_options(args: argparse.Namespace, schema: type[Chosen]) -> Chosen:
    try:
        return schema(**{name: value for name, value in vars(args).items() if name in schema.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
        name, reason = flag(str(problem["loc"][0])), problem["msg"].removeprefix("Value error, ")
        cause = f"{name} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}."
        raise InputError(cause, f"--help says what {name} takes.") from None
