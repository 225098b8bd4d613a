"""`plimsoll checkpoints`: list, verify, pull or prune, in a folder or a Hub repo."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plimsoll.cli.arguments import Parser
from plimsoll.config.units import counted, format_size
from plimsoll.console import printable, printing_notes
from plimsoll.errors import CheckpointError, InputError
from plimsoll.storage.files import DamageError
from plimsoll.store.base import Store
from plimsoll.store.catalogue import GoneError
from plimsoll.store.layout import POINTER
from plimsoll.store.runs import candidates_at, catalogue_of_run, open_store, prune, pull


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    with printing_notes():
        args.action(open_store(args.run), args)
    return 0


def _parser() -> Parser:
    parser = Parser(prog="plimsoll checkpoints", description="Manage a run's checkpoints.")
    verbs = parser.add_subparsers(required=True, metavar="list|verify|pull|prune")
    parsers = {}
    for action in (_list, _verify, _pull, _prune):
        name = action.__name__.lstrip("_")
        parsers[name] = verbs.add_parser(name, help=action.__doc__, description=action.__doc__)
        parsers[name].add_argument("run", metavar="RUN", help="A run's folder, or its Hub repo as OWNER/NAME.")
        parsers[name].set_defaults(action=action)
    parsers["verify"].add_argument("--step", type=int, metavar="N", help="Only this one.")
    parsers["pull"].add_argument("--step", type=int, metavar="N", help="Default: the newest that is intact.")
    parsers["pull"].add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to resume in.")
    parsers["prune"].add_argument("--keep", type=int, metavar="N", help="Default: the run's --keep or --hub-keep.")
    return parser


def _list(store: Store[Any], _: argparse.Namespace) -> None:
    """Show the checkpoints, newest first. Nothing is hashed."""
    catalogue = catalogue_of_run(store)
    pointer = catalogue.pointer
    print(f"{'step':>9}  {'size':>10}  {'val loss':>8}  path")
    for each in catalogue.checkpoints:
        manifest = each.manifest
        marks = {
            "latest": pointer is not None and each.path == pointer.path,
            "milestone": manifest.milestone,
            "another run's": pointer is not None and manifest.run_id != pointer.run_id,
        }
        loss = "" if manifest.val_loss is None else f"{manifest.val_loss:.4f}"
        notes = "".join(f"  ({mark})" for mark, holds in marks.items() if holds)
        print(f"{manifest.step:>9}  {format_size(manifest.size):>10}  {loss:>8}  {each.path}{notes}")
    if pointer is None:
        print(f"{POINTER} is missing or damaged.")
    elif catalogue.find(pointer.manifest_sha256) is None:
        print(f"{POINTER} names step {pointer.step} at {printable(pointer.path)}, which is not here, or not whole.")


def _verify(store: Store[Any], args: argparse.Namespace) -> None:
    """Hash every file of every checkpoint that a resume could use."""
    candidates, intact = candidates_at(store, args.step), 0
    for candidate in candidates:
        try:
            files = counted(len(store.verify(candidate.reference).manifest.files), "file")
            print(f"ok       {printable(candidate.reference.path)}: {files} match their SHA-256")
            intact += 1
        except DamageError as error:
            state = "GONE" if isinstance(error, GoneError) else "DAMAGED"
            print(printable(f"{state:<9}{candidate.reference.path}: {error}"))
    if intact < len(candidates) or not candidates or store.catalogue().pointer is None:
        raise CheckpointError(
            f"{store.name} fails the check: {intact} of {counted(len(candidates), 'checkpoint')} intact.",
            "A resume takes the newest intact one, from the folder or the Hub. After --prune only the Hub has any.",
        )


def _pull(store: Store[Any], args: argparse.Namespace) -> None:
    """Copy a checkpoint into a folder, verified, so that the run resumes there."""
    pulled = pull(store, args.out.expanduser(), args.step)
    print(f"Step {pulled.manifest.step:,} is verified in {printable(pulled.folder)}.")
    if args.step is not None:
        resume = f"--resume {printable(pulled.folder)}"
        print(f"With --hub-repo a run takes the newest checkpoint there, unless it gets {resume}.")


def _prune(store: Store[Any], args: argparse.Namespace) -> None:
    """Verify the newest checkpoints, and delete older ones. On the Hub this frees their storage for good."""
    if args.keep is not None and args.keep < 1:
        raise InputError(f"--keep cannot be {args.keep}: the newest checkpoint always stays.", "Give 1 or more.")
    deleted = prune(store, args.keep)
    for each in deleted:
        print(f"deleted  {each.path}")
    print(f"{counted(len(deleted), 'checkpoint')} deleted from {printable(store.name)}.")
