"""From a config to facts, and from a fix back to the config's own fields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from plimsoll.config.documents import FlatConfig, read_document
from plimsoll.config.parsing import ALIASES, load_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import ABOUT, plain_name, reason_of
from plimsoll.errors import InputError
from plimsoll.plan.doctor.facts import DEEPSPEED, FLAT, PLIMSOLL, SPELLINGS, TRANSFORMERS, Dialect, Facts, Spelling

_NESTED = "deepspeed."
_SAYS_NOTHING = ("auto", "", "none", "null")
_READ = {spelling.field for spelling in SPELLINGS}


@dataclass(frozen=True)
class _Source:
    """Where a fact was read."""

    written: str
    spelling: Spelling
    value: object

    def fields_for(self, value: object) -> dict[str, object]:
        section = _NESTED if plain_name(self.written).startswith(_NESTED) else ""
        return {
            self.written if name == self.spelling.field else section + name: each
            for name, each in self.spelling.fields_for(value).items()
        }


@dataclass(frozen=True)
class TrainerConfig:
    dialect: Dialect
    facts: Facts
    sources: Mapping[str, list[_Source]]
    remarks: tuple[str, ...]
    """On how the file was read."""

    def name_of(self, fact: str) -> str:
        return self.sources[fact][0].written if fact in self.sources else self._own_spelling(fact).field

    def has_field_for(self, fact: str) -> bool:
        return fact in self.sources or self._own_spelling(fact).field in self.dialect.fields

    def in_own_fields(self, fix: Mapping[str, object]) -> dict[str, object]:
        fields: dict[str, object] = {}
        for fact, value in fix.items():
            places: list[_Source | Spelling] = [*self.sources.get(fact, [self._own_spelling(fact)])]
            for place in places:
                fields |= place.fields_for(value)
        return fields

    def _own_spelling(self, fact: str) -> Spelling:
        own = (each for each in SPELLINGS if each.fact == fact and each.field in self.dialect.fields)
        return next(own, Spelling(fact, fact))


def read_config(path: Path, further: FlatConfig, encoding: str | None = None) -> TrainerConfig:
    """`further` has facts that the file lacks, or that replace the file's."""
    if path.suffix == ".bin":
        raise InputError(f"{path} is a pickle, which is never opened.", "Save `args.to_json_string()` as a .json file.")
    document = read_document(path, encoding)
    names = {plain_name(name) for name in document}
    if is_plimsolls(names):
        given = load_settings(path, {"dry_run": True, "probe_only": False}, encoding)
        return config_of_run(with_defaults(given, given.nproc or 1).model_dump(mode="json"), further)
    if not any(name.removeprefix(_NESTED) in _READ for name in names):
        raise InputError(f"No field of {path} is one that the doctor knows.", "`plimsoll doctor --help` lists them.")
    dialect = next((each for each in (TRANSFORMERS, DEEPSPEED) if each.signs & names), FLAT)
    if dialect is TRANSFORMERS and "eval_batch_size" in names:
        # The Trainer adds these two when it reports its arguments. Unlike DeepSpeed's, they are of one process.
        document.pop("train_batch_size", None)
    document, remarks = with_deepspeed_file(document, path.parent, encoding)
    if dialect is FLAT and (unread := [name for name in document if plain_name(name) not in _READ]):
        remarks.append(f"No rule uses {', '.join(unread[:8])}{' and others' * (len(unread) > 8)}.")
    return _interpret(document, further, dialect, remarks)


def config_of_run(settings: Mapping[str, Any], further: FlatConfig) -> TrainerConfig:
    """`settings` are a Plimsoll run's, with the defaults filled in."""
    method = "lora" if settings.get("lora_rank") else "full" if settings.get("model") else "pretrain"
    return _interpret({"method": method, **settings}, further, PLIMSOLL, [])


def is_plimsolls(names: set[str]) -> bool:
    """A misspelt setting does not make it someone else's config. A field of another trainer does."""
    unknown = names - ABOUT.keys() - ALIASES["train"].keys()
    foreign = _READ | TRANSFORMERS.signs
    return bool(names & PLIMSOLL.signs) and not unknown & foreign and 2 * len(unknown) <= len(names)


def with_deepspeed_file(document: FlatConfig, folder: Path, encoding: str | None) -> tuple[FlatConfig, list[str]]:
    name = document.get("deepspeed")
    if not isinstance(name, str) or name.lower() in _SAYS_NOTHING:
        return document, []
    path = next((each for each in (folder / name, Path(name), folder / Path(name).name) if each.is_file()), None)
    if path is None:
        return document, [f"The DeepSpeed config {name} is not here, so its fields are unknown."]
    return document | {_NESTED + field: value for field, value in read_document(path, encoding).items()}, []


def _interpret(document: FlatConfig, further: FlatConfig, dialect: Dialect, remarks: list[str]) -> TrainerConfig:
    if unknown := [name for name in further if plain_name(name) not in _READ]:
        raise InputError(f"No rule uses a fact called {unknown[0]!r}.", "`plimsoll doctor --help` lists the facts.")
    # Trainers take no limit on the norm for no clipping, and not for their default.
    document = {name: 0 if name == "max_grad_norm" and value is None else value for name, value in document.items()}
    sources: dict[str, list[_Source]] = {}
    for source in _sources(document):
        agreeing = sources.setdefault(source.spelling.fact, [])
        if not agreeing or agreeing[0].value == source.value:
            agreeing.append(source)
        else:
            remarks.append(f"{agreeing[0].written} and {source.written} disagree, and the first counts.")
    values = dict(dialect.implied) | {fact: found[0].value for fact, found in sources.items()}
    values |= {source.spelling.fact: source.value for source in _sources(further)}
    if dialect is DEEPSPEED:
        values = _implied_ranks(Facts.model_validate(values)) | values
    return TrainerConfig(dialect, Facts.model_validate(values), sources, tuple(remarks))


def _sources(document: FlatConfig) -> Iterator[_Source]:
    by_field: dict[str, list[str]] = {}
    for written, value in document.items():
        if str(value).strip().lower() not in _SAYS_NOTHING:
            by_field.setdefault(plain_name(written).removeprefix(_NESTED), []).append(written)
    for spelling in SPELLINGS:
        for written in by_field.get(spelling.field, []):
            if (value := _checked(spelling, written, document[written])) is not None:
                yield _Source(written, spelling, value)


def _checked(spelling: Spelling, written: str, value: object) -> object:
    try:
        fact = spelling.read(value.strip() if isinstance(value, str) else value)
        return None if fact is None else getattr(Facts.model_validate({spelling.fact: fact}), spelling.fact)
    except (ValueError, TypeError) as error:
        reason = reason_of(error) if isinstance(error, ValidationError) else "expected a number"
        raise InputError(f"{written} cannot be {value!r}: {reason}.", f"Correct {written}, or leave it out.") from None


def _implied_ranks(facts: Facts) -> dict[str, object]:
    """DeepSpeed starts only if its batch is micro-batch x accumulation x ranks, so that gives away the ranks."""
    target, batch, accum = facts.target_effective_batch, facts.per_device_batch_size, facts.grad_accum_steps
    if target and batch and accum and target % (batch * accum) == 0:
        return {"world_size": target // (batch * accum) * facts.model_split}
    return {}
