"""`plimsoll publish MODEL --repo OWNER/NAME`, for whatever is not a mix."""

from collections.abc import Sequence

from plimsoll.cli import arguments
from plimsoll.cli.model_flags import add_model
from plimsoll.cli.parser import Parser
from plimsoll.cli.progress import showing_progress


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    model, verify_only = options.pop("model"), options.pop("verify_only")
    if model is None and not verify_only:
        parser.error("name the model or the mix to publish")
    if verify_only and options["dry_run"]:
        parser.error("--verify-only sends nothing, so it has no --dry-run")
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from plimsoll.release.clean_room import verify_published
    from plimsoll.release.publish import Publication, origin_of, publish_model

    wish = Publication(**options)
    with showing_progress() as progress:
        if verify_only:
            verify_published(wish.repo, wish.trust_remote_code, model and origin_of(model, wish.trust_remote_code))
        else:
            publish_model(model, wish, progress)
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll publish",
        description="Publish a model on the Hub, verified. After an interruption, the same command continues.",
        epilog="A mix's folder in place of MODEL is published as a data set, with --repo, --private and --dry-run.",
    )
    add_model(parser, optional=True)
    add = parser.add_argument
    add("--repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help="Made if need be.")
    arguments.add_private(parser, default=False)
    add("--merge", action="store_true", help="Merge a LoRA adapter into its base.")
    add("--evals", metavar="DIR_OR_REPO", help="Where `plimsoll eval` left results for the card. Default: evals.")
    add("--dry-run", action="store_true", help="Show the card and the files, and send nothing.")
    text = "Only the clean room: download the repo's model afresh, hash it, load it, and compare its logits."
    add("--verify-only", action="store_true", help=text)
    return parser
