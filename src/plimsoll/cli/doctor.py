"""`plimsoll doctor`: what is wrong with a run, and the smallest change that mends it."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from plimsoll.cli.arguments import Parser, add_encoding
from plimsoll.config.documents import FlatConfig
from plimsoll.config.units import counted
from plimsoll.console import printable
from plimsoll.errors import InputError
from plimsoll.plan.doctor.configs import read_config
from plimsoll.plan.doctor.diagnosis import Diagnosis, diagnose, remedy
from plimsoll.plan.doctor.facts import Facts
from plimsoll.plan.doctor.symptoms import Symptoms, read_log

_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".bin")


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    diagnosis = _diagnose(args.config, _further_facts(args.fact), args.log, args.encoding)
    if args.json:
        print(json.dumps(diagnosis.as_json()))
        sys.stderr.writelines(f"{printable(line)}\n" for line in _remarks(diagnosis))
    else:
        print(*map(printable, (*_findings(diagnosis), *_remarks(diagnosis))), sep="\n")
    return 1 if diagnosis.findings else 0


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll doctor",
        description="Diagnose a run. The exit status is 1 if there are findings.",
        epilog=f"The facts, which are also a flat config's fields: {', '.join(Facts.model_fields)}.",
    )
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="A Plimsoll config, run folder or Hub repo; a flat config; transformers' training arguments; or a "
        "DeepSpeed config. Files are JSON, YAML or TOML.",
    )
    parser.add_argument("--log", metavar="FILE", type=Path, help="What the run printed. Default: a run's own metrics.")
    parser.add_argument(
        "--fact",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="What the config does not say, such as gpu_name=T4. It may be repeated.",
    )
    add_encoding(parser, "the log, and of a config that is not UTF-8")
    parser.add_argument("--json", action="store_true", help="Print the codes, the fix and the work as JSON.")
    return parser


def _further_facts(pairs: Sequence[str]) -> FlatConfig:
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--fact {malformed[0]} has no value.", "Write it as NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


def _diagnose(where: str, further: FlatConfig, log: Path | None, encoding: str) -> Diagnosis:
    path = Path(where).expanduser()
    if not path.is_dir() and (path.exists() or path.suffix.lower() in _FILE_SUFFIXES):
        config = read_config(path, further, encoding)
        return diagnose(config, read_log(log, config.facts.audit_step, encoding) if log else Symptoms())
    # Imported late: a config file needs no store.
    from plimsoll.report.history import History

    return History.read(where).diagnose(further, log, encoding)


def _findings(diagnosis: Diagnosis) -> Iterator[str]:
    for finding in diagnosis.findings:
        yield finding.code
        yield f"  Evidence    {finding.evidence}"
        yield f"  Arithmetic  {finding.arithmetic}"
        yield f"  Fix         {remedy(finding)}\n"
    yield f"{counted(len(diagnosis.findings), 'finding')}." if diagnosis.findings else "No findings."


def _remarks(diagnosis: Diagnosis) -> Iterator[str]:
    for note in diagnosis.notes:
        yield f"{'Warning' if note.is_warning else 'Note'}: {note.text}"
    if diagnosis.unchecked:
        yield "Not checked, for lack of a fact (--fact NAME=VALUE gives one):"
        yield from (f"  {line}" for line in diagnosis.unchecked)
