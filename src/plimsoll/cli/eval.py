"""`plimsoll eval MODEL`."""

from collections.abc import Sequence

from plimsoll.cli.model_flags import add_model, add_options, read_options
from plimsoll.cli.parser import Parser
from plimsoll.console import printing_notes
from plimsoll.release.options import EvaluationOptions


def run(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="plimsoll eval",
        description="Run lm-eval's tasks, and measure perplexity on data. The same command skips what is done.",
    )
    add_model(parser)
    add_options(parser, EvaluationOptions, {})
    args = parser.parse_args(argv)
    options = read_options(args, EvaluationOptions)
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from plimsoll.release.evaluation.job import evaluate

    with printing_notes():
        evaluate(args.model, options, args.trust_remote_code)
    return 0
