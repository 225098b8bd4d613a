"""`plimsoll publish DIR --repo OWNER/NAME`. What the folder is decides how it is published."""

from collections.abc import Sequence
from itertools import pairwise

from plimsoll.cli import arguments
from plimsoll.cli.arguments import Parser
from plimsoll.cli.progress_bar import showing_progress
from plimsoll.cli.release import run_publish
from plimsoll.corpus.sharing import publish_mix
from plimsoll.data.shards.mix import is_mix


def run(argv: Sequence[str]) -> int:
    if not _names_a_mix(argv):
        return run_publish(argv)
    args = _parser().parse_args(argv)
    with showing_progress() as progress:
        publish_mix(args.folder, args.repo, args.public, args.dry_run, progress)
    return 0


def _names_a_mix(argv: Sequence[str]) -> bool:
    """Asked before parsing, since a model has other flags."""
    words = (word for before, word in pairwise(["", *argv]) if before != "--repo" and not word.startswith("-"))
    return any(is_mix(arguments.path(word)) for word in words)


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll publish",
        description="Publish a mix on the Hub, verified. After an interruption, the same command continues.",
    )
    parser.add_argument("folder", type=arguments.path, metavar="DIR", help="The mix's folder.")
    parser.add_argument("--repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help="Made if need be.")
    arguments.add_public(parser)
    parser.add_argument("--dry-run", action="store_true", help="Show the card and the files, and send nothing.")
    return parser
