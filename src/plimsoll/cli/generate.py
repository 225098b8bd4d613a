"""`plimsoll generate MODEL --prompt TEXT`. Standard output gets the continuation, and nothing else."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from plimsoll.cli.arguments import Parser, add_encoding, add_model, add_options, read_options
from plimsoll.config.parsing import ALIASES, other_names
from plimsoll.config.settings import flag
from plimsoll.config.text import decode
from plimsoll.console import printable, printing_notes
from plimsoll.errors import InputError
from plimsoll.release.options import GenerationOptions


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if bool(args.model) == bool(args.ckpt):
        parser.error("name one model, as MODEL or with --ckpt")
    options, prompt = read_options(args, GenerationOptions), _read_prompt(args.prompt, args.encoding)
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from plimsoll.release.generation import generate

    output = sys.stdout
    with writing_to(output) as write:
        generate(args.model or args.ckpt, prompt, options, write, args.trust_remote_code)
        if output.isatty():
            write("\n")
    return 0


@contextmanager
def writing_to(output: TextIO) -> Iterator[Callable[[str], None]]:
    """For a model's text. All else that is printed goes to standard error."""

    def write(text: str) -> None:
        print(printable(text) if output.isatty() else text, end="", file=output, flush=True)

    try:
        with redirect_stdout(sys.stderr), printing_notes():
            yield write
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at the exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        raise


def _read_prompt(given: str, encoding: str) -> str:
    if given == "-":
        return decode(sys.stdin.buffer.read(), "Standard input", encoding)
    try:
        return given.encode().decode()
    except UnicodeError:
        raise InputError("The prompt is not UTF-8.", "Pipe it into `--prompt -`, with --encoding NAME.") from None


def _parser() -> Parser:
    parser = Parser(prog="plimsoll generate", description="Continue a prompt, which is formatted as in training.")
    add_model(parser, optional=True)
    spellings = map(flag, other_names("model", ALIASES["generate"]))
    parser.add_argument(*spellings, dest="ckpt", metavar="MODEL", help="Another way to name the model.")
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="`-` reads it from standard input.")
    add_encoding(parser, "a prompt on standard input")
    add_options(parser, GenerationOptions, ALIASES["generate"])
    return parser
