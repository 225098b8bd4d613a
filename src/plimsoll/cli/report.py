"""`plimsoll report`: one or more runs on a self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

from plimsoll.cli.arguments import Parser


def run(argv: Sequence[str]) -> int:
    parser = Parser(prog="plimsoll report", description="Draw runs on one HTML page that needs nothing else.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="A run's folder, or its Hub repo. Several are overlaid.")
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="Default: report.html, in the run's folder if there is just one."
    )
    args = parser.parse_args(argv)
    # Imported late, so that --help does not wait for matplotlib.
    from plimsoll.report.page import write_report

    print(write_report(args.runs, args.out))
    return 0
