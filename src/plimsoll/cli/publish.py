"""`plimsoll publish DIR --repo OWNER/NAME`. What the folder is decides how it is published."""

from collections.abc import Callable, Sequence
from pathlib import Path

from plimsoll.cli import arguments
from plimsoll.cli.parser import Parser
from plimsoll.cli.progress import showing_progress
from plimsoll.corpus.publish import publish_mix
from plimsoll.data.mix import is_mix
from plimsoll.errors import InputError
from plimsoll.store.contents import Progress

Publisher = Callable[[Path, str, bool, bool, Progress], None]
"""Takes the folder, the repo, --private and --dry-run."""


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    publish = _publisher_of(args.folder)
    with showing_progress() as progress:
        publish(args.folder, args.repo, args.private, args.dry_run, progress)
    return 0


def _publisher_of(folder: Path) -> Publisher:
    if is_mix(folder):
        return publish_mix
    raise InputError(
        f"{folder} is not a mix.", "Give the --out of `plimsoll mix`. `plimsoll sync push` copies any other folder."
    )


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll publish",
        description="Publish a mix on the Hub, verified. After an interruption, the same command continues.",
    )
    parser.add_argument("folder", type=arguments.path, metavar="DIR", help="The mix's folder.")
    parser.add_argument("--repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help="Made if need be.")
    arguments.add_private(parser, default=False)
    parser.add_argument("--dry-run", action="store_true", help="Show the card and the files, and send nothing.")
    return parser
