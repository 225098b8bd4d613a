"""The flags of `plimsoll kaggle render eval`."""

from argparse import Namespace

from plimsoll.cli.model_flags import add_model, add_options, read_options
from plimsoll.cli.parser import Parser
from plimsoll.kaggle.evaluation import evaluation
from plimsoll.kaggle.kinds import Draft
from plimsoll.release.options import EvaluationOptions


def draft_eval(parser: Parser, argv: list[str]) -> tuple[Namespace, Draft]:
    """`parser` has the flags that all kinds of job share, and --cpu."""
    add_model(parser)
    add_options(parser, EvaluationOptions, {})
    args = parser.parse_args(argv)
    options = read_options(args, EvaluationOptions)
    return args, evaluation(args.model, options, args.trust_remote_code, uses_gpus=not args.cpu)
