"""A mix's recipe: its sources and their weights, and the benchmarks to keep out of it."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from plimsoll.config.documents import Section, read_sections, unparsable
from plimsoll.config.presets import DEFAULT_TOKENIZER
from plimsoll.config.settings import (
    UTF8,
    BelowOne,
    Count,
    Encoding,
    IdOrFolder,
    JsonObject,
    Positive,
    Text,
    plain_name,
    reason_of,
)
from plimsoll.data.reading.names import numbered_apart, public_name
from plimsoll.data.reading.rows import NO_TEMPLATE, ChatOptions, FieldNames, TrainOn
from plimsoll.data.reading.source import Source
from plimsoll.errors import InputError

_FIX = "Correct it. docs/corpus.md lists what a recipe holds."
_KEYS_OF_FLAGS = {
    "--data-config": "`config`",
    "--data-split": "`split`",
    "--data-revision": "`revision`",
    "--text-field": "`text_field`",
    "--prompt-field": "`prompt_field`",
    "--response-field": "`response_field`",
    "--encoding NAME": "--encoding NAME or the source's own `encoding`",
    "--skip-broken-rows": "`skip_broken_rows = true`",
}
CHAT_KEYS = ("chat_template", "template_args", "system", "train_on")


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: object) -> object:
        if not isinstance(values, dict):
            raise ValueError("expected keys with values")
        for key in sorted(values.keys() - cls.model_fields.keys()):
            close = get_close_matches(key, cls.model_fields, n=1)
            hint = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(cls.model_fields)}"
            raise ValueError(f"there is no key `{key}` ({hint})")
        return {key: value for key, value in values.items() if value is not None}


class SourceSpec(_Table):
    """Rows to read, and how. A benchmark is this and no more."""

    data: Text
    name: Text | None = None
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    text_field: Text | None = None
    prompt_field: Text | None = None
    response_field: Text | None = None
    encoding: Encoding | None = None
    by_line: bool = False
    skip_broken_rows: bool = False

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if (self.prompt_field is None) != (self.response_field is None) or (self.text_field and self.prompt_field):
            raise ValueError("give `text_field` alone, or `prompt_field` with `response_field`")
        return self

    def read_in(self, encoding: str | None) -> Self:
        return self if self.encoding or not encoding else self.model_copy(update={"encoding": encoding})

    @property
    def source(self) -> Source:
        return Source(
            self.data,
            config=self.config,
            split=self.split,
            revision=self.revision,
            fields=FieldNames(self.text_field, self.prompt_field, self.response_field),
            skip_broken=self.skip_broken_rows,
            by_line=self.by_line,
            encoding=self.encoding or UTF8,
        )

    @property
    def origin(self) -> str:
        """Where the rows are from, in words that can be published."""
        return ":".join(filter(None, (public_name(self.data), self.config, self.split)))


class WeightedSource(SourceSpec):
    weight: Positive = 1.0
    license: Text | None = None


class MixRecipe(_Table):
    tokenizer: Text = Field(default_factory=lambda: os.environ.get("TOKENIZER_ID") or DEFAULT_TOKENIZER)
    budget_tokens: Count | None = None
    val_frac: BelowOne = 0.005
    near_duplicates: Annotated[float, Field(ge=0.3, le=0.95)] | None = None
    license: Text | None = None
    chat_template: IdOrFolder | None = None
    template_args: JsonObject = Field(default_factory=dict)
    system: Text | None = None
    train_on: TrainOn = "replies"
    sources: list[WeightedSource] = Field(default_factory=list)
    benchmarks: list[SourceSpec] = Field(default_factory=list)

    @property
    def chat_options(self) -> ChatOptions:
        chosen = self.model_dump(include={"template_args", "system", "train_on"})
        return ChatOptions(raw_pairs=self.chat_template == NO_TEMPLATE, **chosen)

    def quotas(self) -> list[int | None]:
        """Each source's share of the budget, rounded up."""
        weights, budget = [Fraction(str(source.weight)) for source in self.sources], self.budget_tokens
        return [None if budget is None else math.ceil(budget * weight / sum(weights)) for weight in weights]


def distinct_names(readings: Iterable[SourceSpec]) -> list[str]:
    return numbered_apart(reading.name or reading.origin for reading in readings)


def load_recipe(path: Path | None, overrides: Mapping[str, object], encoding: str | None = None) -> MixRecipe:
    """The recipe in `path`, if any, and those of `overrides` that are not `None`.

    `encoding` is that of the sources and benchmarks that name none of their own, and of a recipe that is not UTF-8.
    """
    given = {key: value for key, value in overrides.items() if value is not None}
    values = {} if path is None else _table(read_sections(path, encoding), path)
    try:
        recipe = MixRecipe.model_validate(values | given)
    except ValidationError as error:
        problem = error.errors()[0]
        place = [f"entry {part + 1}" if isinstance(part, int) else f"`{part}`" for part in problem["loc"]]
        from_flag = path is None or (problem["loc"] and problem["loc"][0] in given)
        where = ", ".join(["The flags" if from_flag else str(path), *place])
        raise InputError(f"{where}: {reason_of(error)}.", _FIX) from None
    lists: dict[str, Sequence[SourceSpec]] = {"sources": recipe.sources, "benchmarks": recipe.benchmarks}
    return recipe.model_copy(update={key: [each.read_in(encoding) for each in rows] for key, rows in lists.items()})


def load_mix_recipe(path: Path, overrides: Mapping[str, object], encoding: str | None = None) -> MixRecipe:
    """One to build from. An audit's may have benchmarks alone."""
    recipe = load_recipe(path, overrides, encoding)
    if not recipe.sources:
        raise InputError(f"{path} has no sources.", 'Add a [[sources]] table with `data = "FILE"` for each.')
    return recipe


@contextmanager
def in_recipe_terms() -> Iterator[None]:
    """The reader's advice names the trainer's flags, which here are keys of a source."""
    try:
        yield
    except InputError as error:
        fix = error.fix
        for flag, key in _KEYS_OF_FLAGS.items():
            fix = fix.replace(flag, key)
        raise InputError(error.cause, fix) from None


def _table(section: Section, path: Path) -> dict[str, object]:
    table: dict[str, object] = {}
    for spelling, value in section:
        if (key := plain_name(spelling)) in table:
            raise unparsable(path, f"`{key}` is given twice")
        table[key] = _value(value, path, is_verbatim=key == "template_args")
    return table


def _value(value: object, path: Path, is_verbatim: bool) -> object:
    """The names of a template's variables are not ours to tidy."""
    if isinstance(value, Section):
        return {key: _value(each, path, True) for key, each in value} if is_verbatim else _table(value, path)
    return [_value(each, path, is_verbatim) for each in value] if isinstance(value, list) else value
