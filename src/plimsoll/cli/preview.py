"""`plimsoll preview`: a few samples as the model will see them, and how long the rows are."""

import io
import sys
from collections.abc import Sequence

from plimsoll.cli.flags import build_parser, settings_from

_GROUPS = ("Model", "Data", "Chats")


def run(argv: Sequence[str]) -> int:
    description = "Show samples as the model will see them. It takes the flags and config files of `plimsoll train`."
    parser = build_parser("plimsoll preview", description, _GROUPS)
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="How many rows to show. Default: 3.")
    parser.add_argument("--rows", type=int, default=10_000, metavar="N", help="The most to measure. Default: 10,000.")
    values, settings = settings_from(parser, argv, own=("samples", "rows"))
    if values["samples"] < 0 or values["rows"] < 1:
        parser.error("--samples cannot be negative, and --rows has to be 1 or more")
    # Imported here, so that --help and mistakes in flags do not wait for transformers.
    from plimsoll.preflight.showing import show_preview

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_preview(settings, values["samples"], values["rows"])
    return 0
