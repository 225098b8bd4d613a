"""A config on its way to being ours: the values so far, and an account of every key that gave none."""

from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from plimsoll.config.documents import FlatConfig, Section, flattened
from plimsoll.config.settings import plain_name, reason_of
from plimsoll.migration.rules import NoCounterpartError, Rules, Values, is_false


@dataclass
class Translation:
    path: Path
    values: Values = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """The key that gave each value. A default has none."""
    dropped: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Both by key, with the reason."""
    notes: list[str] = field(default_factory=list)
    """What had to be assumed, and where the trainers differ whatever the config says."""

    def read(self, document: FlatConfig, rules: Rules, prefix: str = "") -> Values:
        values: Values = {}
        origins = {} if prefix else self.origins
        for key, value in document.items():
            for name, new in self._read_key(key, value, rules, prefix).items():
                old = values.get(name)
                if isinstance(old, tuple):
                    new = tuple(dict.fromkeys(old + new))
                elif old not in (None, new):
                    self.problems[prefix + key] = f"it contradicts {origins[name]}"
                values[name], origins[name] = new, prefix + key
        return values

    def entries(self, name: str, rules: Rules) -> list[Values]:
        """Takes out a value that is a list of sections, and reads each."""
        listed, key, read = self.values.pop(name, []), self.key_of(name), []
        if not (type(listed) is list and all(isinstance(entry, Section) for entry in listed)):
            self.problems[key] = "expected a list of sections"
            return []
        for index, entry in enumerate(listed):
            place = f"{key}[{index}]"
            read.append({"place": place} | self.read(flattened(entry, self.path), rules, f"{place}."))
        return read

    def key_of(self, name: str) -> str:
        return self.origins.get(name, name)

    def drop(self, why: str, *names: str) -> None:
        for name in names:
            if self.values.pop(name, None) is not None and name in self.origins:
                self.dropped[self.origins[name]] = why

    def _read_key(self, key: str, value: Any, rules: Rules, prefix: str) -> Values:
        pattern = _pattern_for(plain_name(key), rules)
        if value is None and pattern:
            return rules[pattern].if_null
        if value in (None, "", []) or (is_false(value) and not (pattern and rules[pattern].heeds_false)):
            return {}
        if pattern is None:
            close = get_close_matches(key, [each for each in rules if "*" not in each], n=1, cutoff=0.85)
            self.problems[prefix + key] = "this key is not known" + "".join(f"; is it {each}?" for each in close)
            return {}
        shown = prefix + (pattern.removesuffix(".*") if pattern.endswith(".*") else key)
        try:
            outcome = rules[pattern].read(value)
        except NoCounterpartError as error:
            self.problems[shown] = str(error)
        except ValidationError as error:
            self.problems[shown] = f"it cannot be {value!r}: {reason_of(error)}"
        else:
            if not isinstance(outcome, str):
                return outcome
            self.dropped[shown] = outcome
        return {}


def _pattern_for(key: str, rules: Rules) -> str | None:
    return key if key in rules else next((pattern for pattern in rules if fnmatchcase(key, pattern)), None)
