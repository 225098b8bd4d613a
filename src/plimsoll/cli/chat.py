"""`plimsoll chat MODEL`. Each line of standard input is a message, and standard output gets the replies."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib import import_module
from io import BufferedReader
from typing import TextIO, cast

from plimsoll.cli.arguments import Parser, add_encoding, add_model, add_options, read_options
from plimsoll.cli.generate import writing_to
from plimsoll.config.text import BLOCK_BYTES, text_stream, unless_utf_8
from plimsoll.errors import InputError
from plimsoll.release.options import ReplyOptions

_KEYS = "`/tool RESULT` answers a tool call, Ctrl-C stops a reply, and Ctrl-D ends the conversation."


def run(argv: Sequence[str]) -> int:
    description = f"Hold a conversation, formatted as in training. Each line is a message. {_KEYS}"
    parser = Parser(prog="plimsoll chat", description=description)
    add_model(parser)
    add_encoding(parser, "piped messages")
    add_options(parser, ReplyOptions, {})
    args = parser.parse_args(argv)
    options, output = read_options(args, ReplyOptions), sys.stdout
    is_typed = sys.stdin.isatty() and output.isatty()
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from plimsoll.release.conversation import Conversation
    from plimsoll.release.generation import replying

    try:
        with writing_to(output) as write, replying(args.model, options, "dialogue", args.trust_remote_code) as replier:
            conversation = Conversation(replier, options.max_new_tokens)
            for message in filter(str.strip, _typed(output) if is_typed else _piped(args.encoding)):
                try:
                    conversation.say(message, write)
                except (KeyboardInterrupt, InputError) as error:
                    # At a keyboard, neither costs more than that one message.
                    if not is_typed:
                        raise
                    write(f"error: {error}" if isinstance(error, InputError) else "")
                write("\n")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _typed(output: TextIO) -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # With it, `input` has editing and a history.
    print(_KEYS, file=sys.stderr)
    with suppress(EOFError):
        while True:
            with redirect_stdout(output):
                message = input("\n> ")
            yield message
    print(file=output)


def _piped(encoding: str) -> Iterator[str]:
    """Each as soon as it is whole, since its writer may wait for the reply."""
    blocks = iter(partial(cast(BufferedReader, sys.stdin.buffer).read1, BLOCK_BYTES), b"")
    lines = text_stream(unless_utf_8(blocks, "Standard input", encoding), "Standard input", encoding)
    return (line.removesuffix("\n") for line in lines)
