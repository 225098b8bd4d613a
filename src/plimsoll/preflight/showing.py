"""A preview as text, for the command and for Python."""

from rich.console import Console
from rich.text import Text

from plimsoll.config.settings import Settings
from plimsoll.config.units import counted
from plimsoll.console import announce, printable, printing_notes
from plimsoll.preflight.dry_run import in_place_of_the_demo
from plimsoll.preflight.preview import Preview, preview

_SHOWN_CHARACTERS = 1200
_BAR_WIDTH = 40


def show_preview(settings: Settings, samples: int, rows: int) -> Preview:
    # In a notebook, rich would make each line an output of its own.
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False, force_jupyter=False)
    with printing_notes():
        seen = preview(in_place_of_the_demo(settings), samples, rows)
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
    return seen


def _marked(text: str, is_target: bool, is_coloured: bool) -> Text:
    if len(text) > _SHOWN_CHARACTERS:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"
    # Data may hold a terminal's escape codes.
    text = "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
    if is_coloured:
        return Text(text, "green" if is_target else "dim")
    return Text(f"[[{text}]]" if is_target else text)
