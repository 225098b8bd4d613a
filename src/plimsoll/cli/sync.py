"""`plimsoll sync push|pull DIR --repo OWNER/NAME`."""

import argparse
from collections.abc import Sequence

from plimsoll.cli import arguments
from plimsoll.cli.arguments import Parser
from plimsoll.cli.progress_bar import showing_progress
from plimsoll.hub import workspace
from plimsoll.hub.repo import Repo
from plimsoll.storage.contents import ProgressCallback, described


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    with showing_progress() as progress:
        outcome = args.action(Repo(args.repo, "dataset", public=args.public), args, progress)
    print(outcome)
    return 0


def _parser() -> Parser:
    parser = Parser(prog="plimsoll sync", description="Copy a folder to or from a data set repo on the Hub, verified.")
    verbs = parser.add_subparsers(required=True, metavar="push|pull")
    for action, loser in ((_push, "repo"), (_pull, "folder")):
        verb = verbs.add_parser(action.__name__.lstrip("_"), help=action.__doc__, description=action.__doc__)
        verb.add_argument("folder", type=arguments.path, metavar="DIR", help="The folder.")
        verb.add_argument("--repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help="The repo.")
        verb.add_argument("--force", action="store_true", help=f"Replace versions that only the {loser} has.")
        verb.set_defaults(action=action, public=False)
        if action is _push:
            arguments.add_public(verb)
    return parser


def _push(repo: Repo, args: argparse.Namespace, progress: ProgressCallback) -> str:
    """Make the repo hold the folder's files, hidden ones and credentials aside."""
    upload = workspace.push(args.folder, repo, args.force, progress)
    changes = f"{len(upload.to_send):,} sent, {len(upload.to_delete):,} deleted"
    return f"{repo.name} holds {described(upload.contents.files)}, verified: {changes}."


def _pull(repo: Repo, args: argparse.Namespace, progress: ProgressCallback) -> str:
    """Fetch what the folder lacks. Nothing in it is deleted."""
    return f"Fetched and verified {described(workspace.pull(args.folder, repo, args.force, progress))}."
