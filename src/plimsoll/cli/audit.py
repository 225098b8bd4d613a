"""`plimsoll audit DIR --benchmark PATH_OR_ID`."""

import logging
from collections.abc import Sequence

from plimsoll.cli import arguments
from plimsoll.cli.arguments import Parser
from plimsoll.cli.progress_bar import showing_progress
from plimsoll.corpus.description import log_overview
from plimsoll.corpus.recipe import load_recipe
from plimsoll.data.shards.mix import read_manifest
from plimsoll.errors import InputError

log = logging.getLogger(__name__)

_READING = {
    "config": ("--data-config", "The data set's config."),
    "split": ("--data-split", "Its split. Default: validation, or dev."),
    "text_field": ("--text-field", "Compare only this field. Default: every string in a row."),
    "prompt_field": ("--prompt-field", "Compare only this question, with its answer."),
    "response_field": ("--response-field", "The field that holds the answer."),
    "skip_broken_rows": ("--skip-broken-rows", "Leave out and count rows that cannot be read."),
}


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    how = {name: getattr(args, name) for name in _READING if getattr(args, name)}
    if how and not args.benchmark:
        raise InputError(f"{_READING[next(iter(how))][0]} means nothing without --benchmark.", "Put it in the recipe.")
    named = load_recipe(None, {"benchmarks": [{"data": name} | how for name in args.benchmark]}, args.encoding)
    benchmarks = [*load_recipe(args.recipe, {}, args.encoding).benchmarks, *named.benchmarks]
    if not benchmarks and not args.reset:
        raise InputError("There is no benchmark to compare with.", "Give --benchmark, or a --recipe that lists some.")
    before = read_manifest(args.folder)
    # Imported only now, so that a mistake in the flags is answered at once.
    from plimsoll.corpus.masking import audit_mix

    with showing_progress() as progress:
        manifest = audit_mix(args.folder, benchmarks, args.reset, args.dry_run, args.workers, progress)
        log_overview(manifest)
        if args.dry_run:
            log.info("Nothing was written.")
        elif manifest.parts != before.parts:
            log.info("The masks have changed, so a run that began before now will refuse to resume on this mix.")
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll audit", description="Mask the rows of a mix that share a run of 13 words with a benchmark."
    )
    parser.add_argument("folder", type=arguments.path, metavar="DIR", help="The mix's folder.")
    parser.add_argument(
        "--benchmark", action="extend", nargs="+", default=[], metavar="PATH_OR_ID", help="Validation or dev splits."
    )
    parser.add_argument("--recipe", type=arguments.path, metavar="FILE", help="Take the benchmarks that it lists.")
    parser.add_argument("--dry-run", action="store_true", help="Count, and write nothing.")
    parser.add_argument("--reset", action="store_true", help="Drop the masks of earlier audits, instead of adding.")
    arguments.add_encoding(parser, "the benchmarks that name none", default=None)
    arguments.add_workers(parser)
    reading = parser.add_argument_group("reading each --benchmark")
    for name, (flag, text) in _READING.items():
        if name == "skip_broken_rows":
            reading.add_argument(flag, action="store_true", help=text)
        else:
            reading.add_argument(flag, dest=name, metavar="NAME", help=text)
    return parser
