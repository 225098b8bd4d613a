"""`plimsoll eval`, `export`, and `publish` for a model.

Each imports its job late, so that --help and a mistyped flag do not wait for torch.
"""

from collections.abc import Callable, Sequence
from typing import get_args

from plimsoll import api
from plimsoll.cli import arguments
from plimsoll.cli.arguments import Parser, add_model, add_options, read_options
from plimsoll.cli.progress_bar import showing_progress
from plimsoll.console import printing_notes
from plimsoll.release.options import Dtype, EvaluationOptions, ExportOptions, GgufType


def run_eval(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="plimsoll eval",
        description="Run lm-eval's tasks, and measure perplexity on data. The same command skips what is done.",
    )
    add_model(parser)
    add_options(parser, EvaluationOptions, {})
    args = parser.parse_args(argv)
    options = read_options(args, EvaluationOptions)
    from plimsoll.release.evaluation.runner import evaluate

    with printing_notes():
        evaluate(args.model, options, args.trust_remote_code)
    return 0


def run_export(argv: Sequence[str]) -> int:
    parser = Parser(prog="plimsoll export", description="Write a model as a transformers folder, or as GGUF.")
    add_model(parser)
    arguments.add_step(parser)
    add = parser.add_argument
    add("--out", type=arguments.path, required=True, metavar="PATH", help="A new folder, or a file called NAME.gguf.")
    add("--merge", action="store_true", help=_help_of("merge"))
    storage = parser.add_mutually_exclusive_group()
    _add_dtype(storage.add_argument)
    storage.add_argument("--gguf-type", type=str.lower, choices=get_args(GgufType), help=_help_of("gguf_type"))
    text = "Do not load the export and compare it with what the model computed in training."
    add("--no-check", dest="check", action="store_false", help=text)
    given = vars(parser.parse_args(argv))
    api.export(given.pop("model"), **given)
    return 0


def run_publish(argv: Sequence[str]) -> int:
    parser = _publish_parser()
    given = vars(parser.parse_args(argv))
    model, verify_only = given.pop("model"), given.pop("verify_only")
    if model is None and not verify_only:
        parser.error("name the model or the mix to publish")
    if verify_only and given["dry_run"]:
        parser.error("--verify-only sends nothing, so it has no --dry-run")
    from plimsoll.release.clean_room import verify_published
    from plimsoll.release.publishing import PublishOptions, origin_of, publish_model

    options = PublishOptions(**given)
    with showing_progress() as progress:
        if verify_only:
            origin = model and origin_of(model, options.trust_remote_code, options.step)
            verify_published(options.repo, options.trust_remote_code, origin)
        else:
            publish_model(model, options, progress)
    return 0


def _publish_parser() -> Parser:
    parser = Parser(
        prog="plimsoll publish",
        description="Publish a model on the Hub, verified. After an interruption, the same command continues.",
        epilog="A mix's folder in place of MODEL is published as a data set, with --repo, --public and --dry-run.",
    )
    add_model(parser, optional=True)
    arguments.add_step(parser)
    add = parser.add_argument
    add("--repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help="Made if need be.")
    arguments.add_public(parser)
    add("--merge", action="store_true", help="Merge a LoRA adapter into its base.")
    _add_dtype(add)
    add("--evals", metavar="DIR_OR_REPO", help="Where `plimsoll eval` left results for the card. Default: evals.")
    add("--dry-run", action="store_true", help="Show the card and the files, and send nothing.")
    text = "Send nothing: download the repo's model afresh, hash it, load it, and compare its logits."
    add("--verify-only", action="store_true", help=text)
    return parser


def _add_dtype(add: Callable[..., object]) -> None:
    add("--dtype", type=str.lower, choices=get_args(Dtype), default="auto", help=_help_of("dtype"))


def _help_of(name: str) -> str | None:
    return ExportOptions.model_fields[name].description
