"""`plimsoll import CONFIG`."""

import argparse
import io
import sys
from collections.abc import Sequence

from plimsoll.cli import arguments
from plimsoll.console import printable
from plimsoll.migration.convert import convert


def run(argv: Sequence[str]) -> int:
    parser = arguments.Parser(
        prog="plimsoll import",
        description="Print a config of axolotl, LLaMA-Factory or TRL as TOML for `plimsoll train --config`.",
    )
    add = parser.add_argument
    add("config", type=arguments.path, metavar="CONFIG", help="A YAML or JSON file.")
    text = "The GPUs that it was written for, which multiply its batch. Default: 1, unless it says."
    add("--gpus", type=arguments.count, metavar="N", help=text)
    text = "Replace or add a key, or unset it with null. For TRL, trainer=sft, dpo, kto, orpo or cpo too. Repeatable."
    add("--set", type=_assignment, action="append", default=[], metavar="KEY=VALUE", help=text)
    arguments.add_encoding(parser, "the config")
    args = parser.parse_args(argv)
    imported = convert(args.config, dict(args.set), args.gpus, args.encoding)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As TOML always is.
    sys.stdout.write(imported.toml)
    # In a terminal they have just been shown.
    if not sys.stdout.isatty():
        sys.stderr.writelines(f"note: {printable(note)}\n" for note in imported.notes)
    return 0


def _assignment(text: str) -> tuple[str, str | None]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, None if value == "null" else value
