"""What can become of one key of another trainer's config. The tables are made of these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from plimsoll.config.settings import Count, Names, Settings, Text
from plimsoll.plan.doctor.facts import Quantity, is_on

Values = dict[str, Any]
"""By the names of our settings, and of the few quantities that `settling.py` makes settings from."""

NO_COUNTERPART = "it changes the result, and has no counterpart"
MERGE_IT = "merge that adapter into its base, and give the result as the model"


class NoCounterpartError(Exception):
    """Its text is a clause that follows the key."""


@dataclass(frozen=True)
class KeyRule:
    read: Callable[[Any], Values | str]
    """Gives the values that the key stands for, or the reason why it is dropped."""
    heeds_false: bool = False
    """Otherwise `false` is the same as leaving the key out."""
    if_null: Values = field(default_factory=dict)
    """For a limit of which null is not the default, but no limit."""


Rules = Mapping[str, KeyRule]
"""By key. A key may have a `*`, and one that ends in `.*` stands for a section."""

count: Callable[[Any], int] = TypeAdapter(Count).validate_python
number: Callable[[Any], float] = TypeAdapter(Annotated[Quantity, Field(allow_inf_nan=False)]).validate_python
names: Callable[[Any], tuple[str, ...]] = TypeAdapter(Names).validate_python
text: Callable[[Any], str] = TypeAdapter(Text).validate_python


def is_false(value: object) -> bool:
    return str(value).lower() in ("false", "no", "off")


def to(name: str, read: Callable[[Any], object] | None = None) -> KeyRule:
    """Without `read`, the value is read as our setting of that name is."""
    read = read or TypeAdapter(Settings.model_fields[name].rebuild_annotation()).validate_python
    return KeyRule(lambda value: {name: read(value)})


def sections(name: str) -> KeyRule:
    """For a list that `Translation.entries` reads later."""
    return KeyRule(lambda value: {name: value})


def switch(name: str) -> KeyRule:
    return KeyRule(lambda value: {name: is_on(value)}, heeds_false=True)


def if_on(**values: object) -> KeyRule:
    return KeyRule(lambda value: dict(values) if is_on(value) else {})


def choice(table: Mapping[str, Values], fix: str = "") -> KeyRule:
    def read(value: object) -> Values:
        # TRL takes a list of losses, which mostly has one.
        word = " + ".join(map(str, value)) if isinstance(value, list) else str(value).strip()
        if word.lower() not in table:
            raise NoCounterpartError(f"{word} has no counterpart; {fix or 'these have one: ' + ', '.join(table)}")
        return table[word.lower()]

    return KeyRule(read, heeds_false="true" in table)


def only(*words: str) -> KeyRule:
    """For a choice of which Plimsoll always does these."""
    return choice({word: {} for word in words})


def dropped(why: str) -> KeyRule:
    return KeyRule(lambda _: why, heeds_false=True)


def refused(fix: str = "", has_off: bool = True) -> KeyRule:
    """`has_off` is whether 0 and false turn it off. Of some keys they are values like any other."""

    def read(value: object) -> Values:
        if has_off and str(value).removesuffix(".0") == "0":
            return {}
        raise NoCounterpartError(NO_COUNTERPART + (fix and f"; {fix}"))

    return KeyRule(read, heeds_false=not has_off)


def each(rule: KeyRule, keys: str) -> dict[str, KeyRule]:
    return dict.fromkeys(keys.split(), rule)


EXECUTION = dropped("it only tunes execution, which Plimsoll works out")
REPORTING = dropped("it only concerns logging, evaluation or saving")
LOADING = dropped("it only concerns how files are loaded")
ORDER = dropped("Plimsoll shuffles in its own way")
IDLE = dropped("it has no effect on this run")
