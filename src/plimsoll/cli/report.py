"""`plimsoll report`: one or more runs on a self-contained HTML page."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from plimsoll.cli.arguments import Parser
from plimsoll.console import printable, printing_notes


def run(argv: Sequence[str]) -> int:
    parser = Parser(prog="plimsoll report", description="Draw runs on one HTML page that needs nothing else.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="A run's folder, or its Hub repo. Several are overlaid.")
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="Default: report.html, in the run's folder if there is just one."
    )
    args = parser.parse_args(argv)
    # Imported late, so that --help does not wait for matplotlib.
    from plimsoll.report.page import write_report

    with redirect_stdout(sys.stderr), printing_notes():
        page = write_report(args.runs, args.out)
    print(printable(page))
    return 0
