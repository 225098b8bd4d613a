"""The flags that several verbs of `plimsoll kaggle` share, and the types of their values."""

import os
import re
import shutil
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from plimsoll.cli import arguments
from plimsoll.cli.parser import Parser
from plimsoll.config.settings import Count, Seconds
from plimsoll.kaggle.folder import JobFolder


def _like_a_setting(annotation: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return TypeAdapter(annotation).validate_python(text)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ArgumentTypeError(f"{text!r} will not do: {reason.lower()}") from None

    return parse


count, duration = _like_a_setting(Count), _like_a_setting(Seconds)


def counts(text: str) -> list[int]:
    return [count(word) for word in text.replace(",", " ").split()]


def duration_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch("0+[smh]?", text) else float(duration(text))


def slug(text: str) -> str:
    if not (re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", text) and 6 <= len(text) <= 50):
        raise ArgumentTypeError(f"{text!r} is not 6 to 50 lower-case letters, digits and hyphens")
    return text


def kernel(text: str) -> str:
    owner, slash, name = text.partition("/")
    if not (slash and re.fullmatch(r"[\w.-]+", owner)):
        raise ArgumentTypeError(f"{text!r} is not OWNER/SLUG")
    return f"{owner}/{slug(name)}"


def program(text: str) -> str:
    if (found := shutil.which(os.path.expanduser(text))) is None:  # noqa: PTH111 (a Path would drop a leading ./)
        raise ArgumentTypeError(f"{text!r} is not a program that can be run")
    return found


def add_job(parser: Parser) -> None:
    parser.add_argument(
        "--job",
        type=lambda text: JobFolder(arguments.path(text)),
        default="kaggle-job",
        metavar="DIR",
        help="The rendered job's folder. Default: kaggle-job.",
    )


def add_session_time(parser: Parser) -> None:
    text = "The longest session. Default: 12h, which is Kaggle's cap."
    parser.add_argument("--session-time", type=duration, default="12h", metavar="TIME", help=text)


def add_run(parser: Parser) -> None:
    parser.epilog = "All other flags, such as --config and --hub-repo, are those of `plimsoll train`."
    text = "The most steps in a session: a multiple of --push-every-steps. Default: as many as fit."
    parser.add_argument("--session-steps", type=count, metavar="N", help=text)
