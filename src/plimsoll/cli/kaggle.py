"""`plimsoll kaggle`: plan, rehearse and drive a job across Kaggle sessions."""

import os
import re
import shlex
import shutil
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from functools import partial

import huggingface_hub

from plimsoll.cli import arguments
from plimsoll.cli.arguments import Parser, add_model, add_options, read_options
from plimsoll.cli.flags import parse_flags
from plimsoll.console import announce, printing_notes
from plimsoll.corpus.recipe import load_mix_recipe
from plimsoll.errors import InputError
from plimsoll.kaggle import kinds
from plimsoll.kaggle.bootstrap import TOKEN_FILE
from plimsoll.kaggle.client import SESSION_CAP_SECONDS, KaggleClient
from plimsoll.kaggle.driver import Driver
from plimsoll.kaggle.job_spec import GPUS
from plimsoll.kaggle.planning import find_progress, print_plan, print_sweep
from plimsoll.kaggle.render import TOKEN_DATASET, JobFolder, rehearse, render
from plimsoll.plan.sessions import SessionLimits, assumed_overhead, sweep
from plimsoll.release.options import EvaluationOptions


def run(argv: Sequence[str]) -> int:
    verb = argv[0] if argv else "--help"
    if verb in ("-h", "--help"):
        verbs = "".join(f"  {name:<10}{summary}\n" for name, (_, summary) in VERBS.items())
        print(f"usage: plimsoll kaggle VERB [flags]\n\n{verbs}\n`plimsoll kaggle VERB --help` lists a verb's flags.")
        return 0
    if verb not in VERBS:
        raise InputError(f"`plimsoll kaggle` has no verb {verb!r}.", f"The verbs are: {', '.join(VERBS)}.")
    act, summary = VERBS[verb]
    with printing_notes():
        act(Parser(prog=f"plimsoll kaggle {verb}", description=summary), argv[1:])
    return 0


def _plan(parser: Parser, argv: Sequence[str]) -> None:
    _add_run(parser)
    _add_session_time(parser)
    add = parser.add_argument
    add_time = partial(add, type=arguments.duration, metavar="TIME")
    add_time("--step-seconds", help="The time of one step. Default: the mean of the run's last 200.")
    add_time("--weekly-quota", default="30h", help="GPU time in a week. Default: 30h.")
    add_time("--quota-left", type=_duration_or_zero, help="Of this week's. Default: all of it.")
    add("--sweep", type=_counts, metavar="N,N,...", help="Also compare these values of --push-every-steps.")
    add_time("--save-seconds", default="5s", help="For --sweep: how long training waits for a save. Default: 5s.")
    add_time("--push-seconds", default="2m", help="For --sweep: how long a verified push takes. Default: 2m.")
    args, words = parser.parse_known_args(argv)
    settings = parse_flags(words)
    progress = find_progress(settings, args.step_seconds)
    overhead = assumed_overhead(args.session_time)
    limits = SessionLimits(args.session_time, overhead, args.session_steps, args.weekly_quota, args.quota_left)
    if stop := print_plan(progress, limits):
        launcher = ["torchrun", "--standalone", "--nproc-per-node", str(settings.nproc or GPUS), "train/train.py"]
        announce("Next", shlex.join([*launcher, *words, *stop]))
    if args.sweep and progress.work:
        print_sweep(sweep(progress.work, limits, args.sweep, args.save_seconds, args.push_seconds))


def _token(parser: Parser, argv: Sequence[str]) -> None:
    text = f"The dataset's name. Default: {TOKEN_DATASET}."
    parser.add_argument("--token-dataset", type=_slug, default=TOKEN_DATASET, metavar="SLUG", help=text)
    args = parser.parse_args(argv)
    if (token := huggingface_hub.get_token()) is None:
        raise InputError("There is no Hugging Face token here.", "Set HF_TOKEN, or run `hf auth login`.")
    kaggle = KaggleClient()
    dataset = f"{kaggle.user}/{args.token_dataset}"
    kaggle.keep_privately(dataset, TOKEN_FILE, token)
    announce("Token", f"in the private Kaggle dataset {dataset}")


def _rehearse(parser: Parser, argv: Sequence[str]) -> None:
    _add_job(parser)
    text = "Run it with this Python, such as the one with Kaggle's versions that `make kaggle-env` builds."
    parser.add_argument("--python", type=_program, default=sys.executable, metavar="PATH", help=text)
    args = parser.parse_args(argv)
    rehearse(args.job, args.python)


def _push(parser: Parser, argv: Sequence[str]) -> None:
    _add_job(parser)
    driver = Driver(parser.parse_args(argv).job)
    driver.push(driver.status())


def _status(parser: Parser, argv: Sequence[str]) -> None:
    _add_job(parser)
    driver = Driver(parser.parse_args(argv).job)
    status = driver.status()
    announce("Session", status)
    announce("Job", status.progress)
    if tail := driver.log_tail(status):
        announce("Log", f"its last lines{tail}")


def _run(parser: Parser, argv: Sequence[str]) -> None:
    _add_job(parser)
    parser.add_argument("--until-done", action="store_true", help="Push each next session, until the job is complete.")
    args = parser.parse_args(argv)
    Driver(args.job).run(args.until_done)


def _render(parser: Parser, argv: Sequence[str]) -> None:
    """A kind of job is a function here, for its flags, and one in `kinds`."""
    is_named = bool(argv) and not argv[0].startswith("-")
    kind = argv[0] if is_named else "train"
    if kind not in _KINDS:
        raise InputError(
            f"There is no kind of job called {kind!r}.", f"The kinds are {', '.join(_KINDS)}; a run's file is --config."
        )
    parser.prog += f" {kind}"
    parser.description = f"{parser.description} The kinds of job are {', '.join(_KINDS)}; the first is the default."
    _add_render_flags(parser)
    args, draft = _KINDS[kind](parser, list(argv[is_named:]))
    if args.session_time > SESSION_CAP_SECONDS:
        raise InputError("Kaggle ends a session after 12 hours, without warning.", "Lower --session-time.")
    render(draft, args.job, args.session_time, args.kernel, args.token_dataset, args.code)


def _add_render_flags(parser: Parser) -> None:
    _add_job(parser)
    _add_session_time(parser)
    add = parser.add_argument
    add("--kernel", type=_kernel, metavar="OWNER/SLUG", help="Default: in your account, named after the repo.")
    add("--code", metavar="URL[#REV]", help="Take Plimsoll from this git commit. Default: as it is installed here.")
    add(
        "--token-dataset",
        type=lambda text: None if text == "none" else _slug(text),
        default=TOKEN_DATASET,
        metavar="SLUG|none",
        help=f"Your dataset with the Hub's token, or none to use a Kaggle secret. Default: {TOKEN_DATASET}.",
    )


def _add_cpu(parser: Parser) -> None:
    parser.add_argument("--cpu", action="store_true", help="Use a CPU session, which takes no quota, and not two T4s.")


def _draft_train(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.JobDraft]:
    _add_run(parser)
    _add_cpu(parser)
    args, words = parser.parse_known_args(argv)
    return args, kinds.training(parse_flags(words), args.session_steps, uses_gpus=not args.cpu)


def _draft_mix(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.JobDraft]:
    add = parser.add_argument
    add("recipe", type=arguments.mix_recipe, metavar="RECIPE", help="As for `plimsoll mix`.")
    add("--repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help="The data set to publish it as.")
    arguments.add_public(parser)
    text = "The repo for the job's files and its heartbeat. Default: --repo, followed by -job."
    add("--hub-repo", type=arguments.repo, metavar="OWNER/NAME", help=text)
    arguments.add_encoding(parser, "the sources and benchmarks that name none", default=None)
    args = parser.parse_args(argv)
    recipe = load_mix_recipe(args.recipe, {}, args.encoding)
    return args, kinds.mix(recipe, args.repo, args.public, args.hub_repo or f"{args.repo}-job")


def _draft_eval(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.JobDraft]:
    _add_cpu(parser)
    add_model(parser)
    add_options(parser, EvaluationOptions, {})
    args = parser.parse_args(argv)
    options = read_options(args, EvaluationOptions)
    return args, kinds.evaluation(args.model, options, args.trust_remote_code, uses_gpus=not args.cpu)


def _draft_script(parser: Parser, argv: list[str]) -> tuple[Namespace, kinds.JobDraft]:
    parser.epilog = "Whatever follows `--` goes to the script."
    parser.add_argument(
        "file", type=arguments.path, help="A Python script. Modules that it imports from its folder go with it."
    )
    text = "The repo for the script's files and its heartbeat."
    parser.add_argument("--hub-repo", type=arguments.repo, required=True, metavar="OWNER/NAME", help=text)
    arguments.add_public(parser, "--hub-repo")
    _add_cpu(parser)
    end = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:end])
    return args, kinds.script(args.file, argv[end + 1 :], args.hub_repo, args.public, uses_gpus=not args.cpu)


def _counts(text: str) -> list[int]:
    return [arguments.count(word) for word in text.replace(",", " ").split()]


def _duration_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch("0+[smh]?", text) else float(arguments.duration(text))


def _slug(text: str) -> str:
    if not (re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", text) and 6 <= len(text) <= 50):
        raise ArgumentTypeError(f"{text!r} is not 6 to 50 lower-case letters, digits and hyphens")
    return text


def _kernel(text: str) -> str:
    owner, slash, name = text.partition("/")
    if not (slash and re.fullmatch(r"[\w.-]+", owner)):
        raise ArgumentTypeError(f"{text!r} is not OWNER/SLUG")
    return f"{owner}/{_slug(name)}"


def _program(text: str) -> str:
    if (found := shutil.which(os.path.expanduser(text))) is None:  # noqa: PTH111 (a Path would drop a leading ./)
        raise ArgumentTypeError(f"{text!r} is not a program that can be run")
    return found


def _add_job(parser: Parser) -> None:
    parser.add_argument(
        "--job",
        type=lambda text: JobFolder(arguments.path(text)),
        default="kaggle-job",
        metavar="DIR",
        help="The rendered job's folder. Default: kaggle-job.",
    )


def _add_session_time(parser: Parser) -> None:
    text = "The longest session. Default: 12h, which is Kaggle's cap."
    parser.add_argument("--session-time", type=arguments.duration, default="12h", metavar="TIME", help=text)


def _add_run(parser: Parser) -> None:
    parser.epilog = "All other flags, such as --config and --hub-repo, are those of `plimsoll train`."
    text = "The most steps in a session: a multiple of --push-every-steps. Default: as many as fit."
    parser.add_argument("--session-steps", type=arguments.count, metavar="N", help=text)


VERBS: dict[str, tuple[Callable[[Parser, Sequence[str]], None], str]] = {
    "plan": (_plan, "Split a run's remaining steps into sessions within the weekly quota, and print the next command."),
    "token": (_token, "Put your Hugging Face token in a private Kaggle dataset, where sessions find it."),
    "render": (_render, "Upload a job's code and files to the Hub, and write the script that runs it."),
    "rehearse": (_rehearse, "Run the rendered script on this machine's CPU, with a tiny model."),
    "push": (_push, "Start the job's next session."),
    "status": (_status, "Show the session's state, the job's progress and the end of the log."),
    "run": (_run, "Push a session, as soon as there is quota, and follow it to its end."),
}


_KINDS: dict[str, Callable[[Parser, list[str]], tuple[Namespace, kinds.JobDraft]]] = {
    "train": _draft_train,
    "mix": _draft_mix,
    "eval": _draft_eval,
    "script": _draft_script,
}
