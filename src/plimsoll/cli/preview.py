"""`plimsoll preview`: a few samples as the model will see them, and how long the rows are."""

import io
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from plimsoll.cli.flags import build_parser, settings_from
from plimsoll.config.units import counted

_GROUPS = ("Model", "Data", "Chats")
_SHOWN_CHARACTERS = 1200
_BAR_WIDTH = 40


def run(argv: Sequence[str]) -> int:
    description = "Show samples as the model will see them. It takes the flags and config files of `plimsoll train`."
    parser = build_parser("plimsoll preview", description, _GROUPS)
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="How many rows to show. Default: 3.")
    parser.add_argument("--rows", type=int, default=10_000, metavar="N", help="The most to measure. Default: 10,000.")
    values, settings = settings_from(parser, argv, own=("samples", "rows"))
    if values["samples"] < 0 or values["rows"] < 1:
        parser.error("--samples cannot be negative, and --rows has to be 1 or more")
    # Imported here, so that --help and mistakes in flags do not wait for transformers.
    from plimsoll.console import announce, printable, printing_notes
    from plimsoll.preflight.dry_run import in_place_of_the_demo
    from plimsoll.preflight.preview import preview

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    with printing_notes():
        seen = preview(in_place_of_the_demo(settings), values["samples"], values["rows"])
        for topic, text in seen.facts:
            announce(topic, text)
    is_coloured = console.color_system is not None and not console.no_color
    console.print("\nTargets are green." if is_coloured else "\nTargets are between [[ and ]].")
    for sample in seen.samples:
        sizes = f"{counted(sample.tokens, 'token')}, {counted(sample.targets, 'target')}"
        console.print(f"\n--- {printable(sample.origin)}: {sizes}")
        console.print(Text.assemble(*(_marked(text, is_target, is_coloured) for text, is_target in sample.stretches)))
    console.print(f"\nTokens in a {seen.unit}, before truncation or packing:")
    for (low, high), count in seen.histogram.items():
        bar = "#" * -(-_BAR_WIDTH * count // max(seen.histogram.values()))
        console.print(f"{low:>9,} to {high:<9,} {count:>7,}  {bar}".rstrip())
    console.print(f"\n{seen.truncation}")
    return 0


def _marked(text: str, is_target: bool, is_coloured: bool) -> Text:
    if len(text) > _SHOWN_CHARACTERS:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"
    # Data may hold a terminal's escape codes.
    text = "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
    if is_coloured:
        return Text(text, "green" if is_target else "dim")
    return Text(f"[[{text}]]" if is_target else text)
