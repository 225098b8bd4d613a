"""`plimsoll kaggle`: plan, rehearse and drive a job across Kaggle sessions."""

import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial

import huggingface_hub

from plimsoll.cli import kaggle_flags as flags
from plimsoll.cli.flags import parse_flags
from plimsoll.cli.kaggle_render import render
from plimsoll.cli.parser import Parser
from plimsoll.console import announce, printing_notes
from plimsoll.errors import InputError
from plimsoll.kaggle.bootstrap import TOKEN_FILE
from plimsoll.kaggle.client import Kaggle
from plimsoll.kaggle.driver import Driver
from plimsoll.kaggle.job import GPUS
from plimsoll.kaggle.planning import find_progress, print_plan, print_sweep
from plimsoll.kaggle.rehearsal import rehearse
from plimsoll.kaggle.render import TOKEN_DATASET
from plimsoll.plan.sessions import Limits, assumed_overhead, sweep


def run(argv: Sequence[str]) -> int:
    verb = argv[0] if argv else "--help"
    if verb in ("-h", "--help"):
        verbs = "".join(f"  {name:<10}{summary}\n" for name, (_, summary) in _VERBS.items())
        print(f"usage: plimsoll kaggle VERB [flags]\n\n{verbs}\n`plimsoll kaggle VERB --help` lists a verb's flags.")
        return 0
    if verb not in _VERBS:
        raise InputError(f"`plimsoll kaggle` has no verb {verb!r}.", f"The verbs are: {', '.join(_VERBS)}.")
    act, summary = _VERBS[verb]
    with printing_notes():
        act(Parser(prog=f"plimsoll kaggle {verb}", description=summary), argv[1:])
    return 0


def _plan(parser: Parser, argv: Sequence[str]) -> None:
    flags.add_run(parser)
    flags.add_session_time(parser)
    add = parser.add_argument
    add_time = partial(add, type=flags.duration, metavar="TIME")
    add_time("--step-seconds", help="The time of one step. Default: the mean of the run's last 200.")
    add_time("--weekly-quota", default="30h", help="GPU time in a week. Default: 30h.")
    add_time("--quota-left", type=flags.duration_or_zero, help="Of this week's. Default: all of it.")
    add("--sweep", type=flags.counts, metavar="N,N,...", help="Also compare these values of --push-every-steps.")
    add_time("--save-seconds", default="5s", help="For --sweep: how long training waits for a save. Default: 5s.")
    add_time("--push-seconds", default="2m", help="For --sweep: how long a verified push takes. Default: 2m.")
    args, words = parser.parse_known_args(argv)
    settings = parse_flags(words)
    progress = find_progress(settings, args.step_seconds)
    overhead = assumed_overhead(args.session_time)
    limits = Limits(args.session_time, overhead, args.session_steps, args.weekly_quota, args.quota_left)
    if stop := print_plan(progress, limits):
        launcher = ["torchrun", "--standalone", "--nproc-per-node", str(settings.nproc or GPUS), "train/train.py"]
        announce("Next", shlex.join([*launcher, *words, *stop]))
    if args.sweep and progress.work:
        print_sweep(sweep(progress.work, limits, args.sweep, args.save_seconds, args.push_seconds))


def _token(parser: Parser, argv: Sequence[str]) -> None:
    text = f"The dataset's name. Default: {TOKEN_DATASET}."
    parser.add_argument("--token-dataset", type=flags.slug, default=TOKEN_DATASET, metavar="SLUG", help=text)
    args = parser.parse_args(argv)
    if (token := huggingface_hub.get_token()) is None:
        raise InputError("There is no Hugging Face token here.", "Set HF_TOKEN, or run `hf auth login`.")
    kaggle = Kaggle()
    dataset = f"{kaggle.user}/{args.token_dataset}"
    kaggle.keep_privately(dataset, TOKEN_FILE, token)
    announce("Token", f"in the private Kaggle dataset {dataset}")


def _rehearse(parser: Parser, argv: Sequence[str]) -> None:
    flags.add_job(parser)
    text = "Run it with this Python, such as the one with Kaggle's versions that `make kaggle-env` builds."
    parser.add_argument("--python", type=flags.program, default=sys.executable, metavar="PATH", help=text)
    args = parser.parse_args(argv)
    rehearse(args.job, args.python)


def _push(parser: Parser, argv: Sequence[str]) -> None:
    flags.add_job(parser)
    driver = Driver(parser.parse_args(argv).job)
    driver.push(driver.status())


def _status(parser: Parser, argv: Sequence[str]) -> None:
    flags.add_job(parser)
    driver = Driver(parser.parse_args(argv).job)
    status = driver.status()
    announce("Session", status)
    announce("Job", status.progress)
    if tail := driver.log_tail(status):
        announce("Log", f"its last lines{tail}")


def _run(parser: Parser, argv: Sequence[str]) -> None:
    flags.add_job(parser)
    parser.add_argument("--until-done", action="store_true", help="Push each next session, until the job is complete.")
    args = parser.parse_args(argv)
    Driver(args.job).run(args.until_done)


_VERBS: dict[str, tuple[Callable[[Parser, Sequence[str]], None], str]] = {
    "plan": (_plan, "Lay a run's remaining steps on sessions and the weekly quota, and print the next command."),
    "token": (_token, "Put your Hugging Face token in a private Kaggle dataset, where sessions find it."),
    "render": (render, "Upload a job's code and files to the Hub, and write the script that runs it."),
    "rehearse": (_rehearse, "Run the rendered script on this machine's CPU, with a tiny model."),
    "push": (_push, "Start the job's next session."),
    "status": (_status, "Show the session's state, the job's progress and the end of the log."),
    "run": (_run, "Push a session, as soon as there is quota, and follow it to its end."),
}
