"""Kinds of argument that the corpus commands share."""

import argparse
from pathlib import Path

from plimsoll.config.settings import UTF8, encoding_name, repo_name


def path(text: str) -> Path:
    return Path(text).expanduser()


def repo(text: str) -> str:
    try:
        repo_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None
    return text


def add_encoding(parser: argparse.ArgumentParser, of: str, default: str | None = UTF8) -> None:
    text = f"The encoding of {of}, such as cp1252, cp1250 or utf-16. Default: UTF-8."
    parser.add_argument("--encoding", type=_encoding, default=default, metavar="NAME", help=text)


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=_count, metavar="N", help="Processes to work in. Default: one for each core.")


def add_private(parser: argparse.ArgumentParser, default: bool) -> None:
    text = f"Make a new repo private, and refuse a public one. Default: {'yes' if default else 'no'}."
    parser.add_argument("--private", action=argparse.BooleanOptionalAction, default=default, help=text)


def _encoding(text: str) -> str:
    try:
        return encoding_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)
