"""`plimsoll verify DIR_OR_REPO`."""

from collections.abc import Sequence

from plimsoll.cli import arguments
from plimsoll.cli.arguments import Parser
from plimsoll.cli.progress_bar import showing_progress
from plimsoll.console import printable
from plimsoll.corpus.sharing import verify_folder, verify_repo
from plimsoll.data.reading.source import is_hub_name
from plimsoll.errors import InputError
from plimsoll.storage.contents import described


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    with showing_progress() as progress:
        if is_hub_name(args.place):
            contents = verify_repo(args.place, args.revision or "main", args.with_token, progress)
        elif args.revision or args.with_token:
            raise InputError(f"{args.place} is a path here, not a repo.", "Drop --revision and --with-token.")
        else:
            contents = verify_folder(arguments.path(args.place), progress)
    print(f"{printable(args.place)} is intact: {described(contents.files)} hashed against {contents.FILE}.")
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll verify",
        description="Hash every file of a mix, or of a synced folder, again. A repo is downloaded anonymously.",
    )
    parser.add_argument("place", metavar="DIR_OR_REPO", help="A folder, or a data set on the Hub as OWNER/NAME.")
    parser.add_argument("--revision", metavar="NAME", help="A branch, a tag or a commit. Default: main.")
    parser.add_argument("--with-token", action="store_true", help="Use your token, as a private repo needs.")
    return parser
