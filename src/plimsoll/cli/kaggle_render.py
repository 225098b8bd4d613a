"""`plimsoll kaggle render [KIND]`. A kind is a function here, for its flags, and one in `plimsoll.kaggle`."""

from argparse import Namespace
from collections.abc import Callable, Sequence

from plimsoll.cli import arguments
from plimsoll.cli import kaggle_flags as flags
from plimsoll.cli.flags import parse_flags
from plimsoll.cli.model_flags import add_model, add_options, read_options
from plimsoll.cli.parser import Parser
from plimsoll.corpus.recipe import load_mix_recipe
from plimsoll.errors import InputError
from plimsoll.kaggle import kinds
from plimsoll.kaggle import render as rendering
from plimsoll.kaggle.evaluation import evaluation
from plimsoll.release.options import EvaluationOptions

_CAP_SECONDS = 12 * 3600


def render(parser: Parser, argv: Sequence[str]) -> None:
    is_named = bool(argv) and not argv[0].startswith("-")
    kind = argv[0] if is_named else "train"
    if kind not in _KINDS:
        raise InputError(
            f"There is no kind of job called {kind!r}.", f"The kinds are {', '.join(_KINDS)}; a run's file is --config."
        )
    parser.prog += f" {kind}"
    parser.description = f"{parser.description} The kinds of job are {', '.join(_KINDS)}; the first is the default."
    _add_common_flags(parser)
    args, draft = _KINDS[kind](parser, list(argv[is_named:]))
    if args.session_time > _CAP_SECONDS:
        raise InputError("Kaggle ends a session after 12 hours, without warning.", "Lower --session-time.")
    rendering.render(draft, rendering.Options(args.session_time, args.kernel, args.token_dataset, args.code), args.job)


def _add_common_flags(parser: Parser) -> None:
    flags.add_job(parser)
    flags.add_session_time(parser)
    add = parser.add_argument
    add("--kernel", type=flags.kernel, metavar="OWNER/SLUG", help="Default: in your account, named after the repo.")
    add("--code", metavar="URL[#REV]", help="Take Plimsoll from this git commit. Default: as it is installed here.")
    add(
        "--token-dataset",
        type=lambda text: None if text == "none" else flags.slug(text),
        default=rendering.TOKEN_DATASET,
        metavar="SLUG|none",
        help=f"Your dataset with the Hub's token, or none to use a Kaggle secret. Default: {rendering.TOKEN_DATASET}.",
    )


def _add_cpu(parser: Parser) -> None:
    parser.add_argument("--cpu", action="store_true", help="Use a CPU session, which takes no quota, and not two T4s.")


def _train(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.Draft]:
    flags.add_run(parser)
    _add_cpu(parser)
    args, words = parser.parse_known_args(argv)
    return args, kinds.training(parse_flags(words), args.session_steps, uses_gpus=not args.cpu)


def _mix(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.Draft]:
    add = parser.add_argument
    add("recipe", type=arguments.path, metavar="RECIPE", help="As for `plimsoll mix`.")
    add("--repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help="The data set to publish it as.")
    arguments.add_private(parser, default=False)
    text = "The repo for the job's files and its heartbeat. Default: --repo, followed by -job."
    add("--hub-repo", type=arguments.repo, metavar="OWNER/NAME", help=text)
    arguments.add_encoding(parser, "the sources and benchmarks that name none", default=None)
    args = parser.parse_args(argv)
    recipe = load_mix_recipe(args.recipe, {}, args.encoding)
    return args, kinds.mix(recipe, args.repo, args.private, args.hub_repo or f"{args.repo}-job")


def _eval(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.Draft]:
    _add_cpu(parser)
    add_model(parser)
    add_options(parser, EvaluationOptions, {})
    args = parser.parse_args(argv)
    options = read_options(args, EvaluationOptions)
    return args, evaluation(args.model, options, args.trust_remote_code, uses_gpus=not args.cpu)


def _script(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.Draft]:
    parser.epilog = "Whatever follows `--` goes to the script."
    parser.add_argument(
        "file", type=arguments.path, help="A Python script. Modules that it imports from its folder go with it."
    )
    text = "The repo for the script's files and its heartbeat."
    parser.add_argument("--hub-repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help=text)
    _add_cpu(parser)
    end = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:end])
    return args, kinds.script(args.file, argv[end + 1 :], args.hub_repo, uses_gpus=not args.cpu)


_KINDS: dict[str, Callable[[Parser, list[str]], tuple[Namespace, kinds.Draft]]] = {
    "train": _train,
    "mix": _mix,
    "eval": _eval,
    "script": _script,
}
