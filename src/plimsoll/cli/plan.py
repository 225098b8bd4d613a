"""`plimsoll plan`: will it fit, how long will it take, and what will it cost?"""

import argparse
import json
import sys
from collections.abc import Sequence
from difflib import get_close_matches

from plimsoll.cli.arguments import Parser
from plimsoll.cli.flags import build_parser
from plimsoll.config.documents import read_document
from plimsoll.config.parsing import ALIASES, canonical_name, load_settings
from plimsoll.config.recipes import PLANS, RUNS, file_or_recipe
from plimsoll.config.settings import ABOUT, GEOMETRY, Settings, flag, plain_name
from plimsoll.console import printable
from plimsoll.errors import InputError
from plimsoll.plan.question import Question
from plimsoll.plan.sheet import Sheet, SheetRow, size_by_the_textbook
from plimsoll.release.options import validated

_DESCRIPTION = """Work out a run with no GPU and no weights, from its config or from numbers such as 32B, 5.5T or 1e9.
Beside the flags below it takes those of `plimsoll train`, above all --model, --preset, --tokens, --epochs,
--batch-size, --batch-tokens, --micro-batch, --accum, --seq-len, --pack, --engine, --optim, --grad-ckpt, --memory-limit,
--teacher, --teacher-in-4bit, --lr and --schedule. CONFIG may hold any of them. As a flag,
--encoding NAME is that of CONFIG."""
_MODEL_SETTINGS = ("model", "preset", "head_rank", "warmstart_from", "continue_from", *GEOMETRY)
# What an answer takes beside the figure that asks for it.
_NEEDS = {
    "price": ("cost_usd", "--segments, or a length and --tokens-per-sec"),
    "tokens_per_sec": ("hours", "a length: --tokens, or --examples"),
    "avg_len": ("examples_per_rank", "--examples"),
    "at_step": ("lr_at_step", "--max-steps, or a length and a batch"),
    "disk": ("checkpoints_that_fit", "--params or a model"),
    "host_memory": ("host_limit_bytes", "a model in place of --params, and --gpu"),
    "activations": ("largest_batch", "--params, and --gpu or --memory-limit"),
}


def run(argv: Sequence[str]) -> int:
    question, settings, as_json = _parse(argv)
    if question.params is None and any(getattr(settings, name) for name in _MODEL_SETTINGS):
        if sys.stderr.isatty():
            print("Estimating the model's memory on fake tensors...", file=sys.stderr)
        # Imported late: bare numbers need no torch.
        from plimsoll.preflight.sizing import size_real_model

        settings, sizing = size_real_model(question, settings)
    else:
        settings = Settings.model_validate({"warmup_frac": 0} | settings.given())
        sizing = size_by_the_textbook(question, settings)
    rows = Sheet(question, settings, sizing).rows()
    _require_answers(question, rows)
    print(json.dumps({row.key: row.value for row in rows}, indent=2) if as_json else printable(_table(rows)))
    return 0


def _parse(argv: Sequence[str]) -> tuple[Question, Settings, bool]:
    own, rest = _parser().parse_known_args(argv)
    of_train, rest = build_parser().parse_known_args(rest)
    given = vars(own) | vars(of_train)
    as_json, config = given.pop("json", False), given.pop("config", None)
    if config is None and rest and not rest[0].startswith("-"):
        config = rest.pop(0)
    if rest:
        if rest[0].startswith("-"):
            _name(rest[0].partition("=")[0].lstrip("-"))
        raise InputError(f"{rest[0]!r} is not a flag, nor the value of one.", "`plimsoll plan --help` lists the flags.")
    overridden = {_name(name) for name in given}
    # The config is the only text that a plan reads.
    encoding = load_settings(None, {"encoding": given.get("encoding")}).encoding
    from_file = read_document(file_or_recipe(config, RUNS, PLANS), encoding) if config else {}
    values = {name: value for name, value in from_file.items() if _name(name) not in overridden} | given
    numbers = {_name(name): values.pop(name) for name in list(values) if _name(name) in Question.model_fields}
    question = validated(Question, {name: value for name, value in numbers.items() if value is not None})
    return question, load_settings(None, values), as_json


def _name(written: str) -> str:
    name = plain_name(written)
    if name in Question.model_fields:
        return name
    close = get_close_matches(name, [*Question.model_fields, *ABOUT, *ALIASES["train"]], n=1)
    if close and close[0] in Question.model_fields:
        raise InputError(f"There is no setting called {written!r}.", f"Did you mean {flag(close[0])}?")
    return canonical_name(written)


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll plan",
        usage="%(prog)s [CONFIG] [flags]",
        description=_DESCRIPTION,
        argument_default=argparse.SUPPRESS,
    )
    for name, field in Question.model_fields.items():
        parser.add_argument(flag(name), metavar=field.title, help=field.description)
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of the table.")
    return parser


def _require_answers(question: Question, rows: list[SheetRow]) -> None:
    keys = {row.key for row in rows}
    for name, (key, needs) in _NEEDS.items():
        if name in question.model_fields_set and key not in keys:
            raise InputError(f"Nothing follows from {flag(name)} yet.", f"Also give {needs}.")
    if not rows:
        raise InputError("There is nothing to plan.", "Give a config, a --model, or numbers: `--params 7B --gpu H100`.")


def _table(rows: list[SheetRow]) -> str:
    labels = [row.key.removesuffix("_bytes").removesuffix("_usd").replace("_", " ") for row in rows]
    left, middle = max(map(len, labels)), max(len(row.shown) for row in rows)
    hows = [row.how.replace("\n", "\n" + " " * (left + middle + 4)) for row in rows]
    lines = (
        f"{label:<{left}}  {row.shown:>{middle}}  {how}" for label, row, how in zip(labels, rows, hows, strict=True)
    )
    return "\n".join(line.rstrip() for line in lines)
