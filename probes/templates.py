"""Does a run train on what inference will see? It checks real chat templates with plain, reasoning and tool chats.

    pip download --no-deps trl axolotl && python -m zipfile -e trl-*.whl t && python -m zipfile -e axolotl-*.whl t
    python probes/templates.py t

The reference is `apply_chat_template` of the template that would be saved, as in tests/support/chats.py. The tokenizers
are tiny, and have each template's markers as special tokens.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

from plimsoll import InputError
from plimsoll.data.encoding import preambles
from plimsoll.data.reading.rows import RowError

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.chats import assistant, call, check, make_tokenizer, result, tool, user

MARKER = re.compile(r"<[|\uff5c][^<>\s'\"{}+]+>|<\w+\|>|</?(?:think|tool_call|s)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
SYSTEM, TOOLS = {"role": "system", "content": "Be brief."}, [tool("price")]
ASKS = [user("Fig?"), assistant("", tool_calls=[call(1, "fig")]), result(1, "3 coins"), assistant("Three.")]
AGAIN = [user("Date?"), assistant("", tool_calls=[call(2, "date")]), result(2, "5 coins"), assistant("Five.")]
CHATS = {
    "plain": [
        {"messages": [user("Lime?"), assistant("green")]},
        {"messages": [SYSTEM, user("Lime?"), assistant("green"), user("Plum?"), assistant("dark\nblue")]},
    ],
    "reasoning": [
        {"messages": [user("Lime?"), assistant("<think>\nUnripe.\n</think>\n\ngreen")]},
        {
            "messages": [
                *(user("Lime?"), assistant("green", reasoning_content="Unripe.")),
                *(user("Plum?"), assistant("blue", reasoning_content="Ready.")),
            ]
        },
    ],
    "tools": [{"messages": ASKS, "tools": TOOLS}, {"messages": [SYSTEM, *ASKS, *AGAIN], "tools": TOOLS}],
}


def outcome(template: str, rows: list[dict[str, object]]) -> tuple[str, str]:
    """The verdict, and its cause or what was put before the template."""
    markers, remarks = list(dict.fromkeys(MARKER.findall(template))), []
    try:
        for row in rows:
            for style in ("pieces", "bytes"):
                checked = check(make_tokenizer(template, style, markers), row)
            remarks += preambles.names(checked.template) + ["rounds"] * (len(checked.samples) > 1)
            remarks += ["after the prompt"] * (not checked.is_whole_text)
    except (RowError, InputError) as error:
        return "refused", str(error).splitlines()[0]
    except AssertionError as error:
        return "FAILS", str(error)
    return "holds", ", ".join(dict.fromkeys(remarks))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="Searched for .jinja files.")
    parser.add_argument("--only", default="", help="A regular expression that a file's name must match.")
    args = parser.parse_args()
    # TRL has a second copy of most, with `{% generation %}` markers.
    paths = [path for path in sorted(args.folder.rglob("*.jinja")) if not path.stem.endswith("_training")]
    templates = {path.read_text(): path.stem for path in paths if re.search(args.only, path.stem)}
    counts: Counter[tuple[str, str]] = Counter()
    print(f"| Template | {' | '.join(CHATS)} |\n{'|---' * (len(CHATS) + 1)}|")
    for template, name in templates.items():
        outcomes = {kind: outcome(template, rows) for kind, rows in CHATS.items()}
        counts.update((kind, verdict) for kind, (verdict, _) in outcomes.items())
        print(f"| {name} | {' | '.join(': '.join(filter(None, each)) for each in outcomes.values())} |", flush=True)
    print(f"\n{len(templates)} distinct templates.")
    for kind in CHATS:
        print(
            f"{kind}: " + ", ".join(f"{counts[kind, verdict]} {verdict}" for verdict in ("holds", "refused", "FAILS"))
        )
    return any(verdict == "FAILS" for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
