"""What a rule is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from plimsoll.plan.doctor.configs import TrainerConfig
from plimsoll.plan.doctor.facts import Facts
from plimsoll.plan.doctor.symptoms import Sign, Symptoms


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str
    arithmetic: str
    fix: Mapping[str, object]
    work: Mapping[str, float] = field(default_factory=dict)
    """The numbers on the way to the fix."""
    advice: str = ""
    """What no field can say."""


@dataclass(frozen=True)
class Note:
    """Worth knowing, and not a fault."""

    text: str
    is_warning: bool = False


class UnknownFactsError(Exception):
    """A rule cannot decide without the facts that are this error's arguments."""


@dataclass(frozen=True)
class Case:
    config: TrainerConfig
    log: Symptoms
    mended: Facts
    """The facts once the fixes of the earlier rules are made, so that all the fixes hold together."""

    @property
    def facts(self) -> Facts:
        return self.config.facts

    def need(self, *names: str) -> list[Any]:
        """The values of these facts. If any is unknown, the rule ends, and is reported as not checked."""
        if unknown := [name for name in names if getattr(self.facts, name) is None]:
            raise UnknownFactsError(*(self.config.name_of(name) for name in unknown))
        return [getattr(self.facts, name) for name in names]

    def data_ranks(self) -> int:
        """The copies of the model, each of which takes a batch of its own."""
        ranks: int = self.need("world_size")[0]
        return ranks // self.facts.model_split or ranks

    def says(self, *names: str) -> str:
        """The facts that are known, as the user wrote them."""
        known = {name: value for name in names if (value := getattr(self.facts, name)) is not None}
        fields = self.config.in_own_fields(known)
        return ", ".join(f"{name} = {show(value)}" for name, value in fields.items())

    def quoting(self, sign: Sign) -> str:
        """A clause to add to the evidence, if the log has this sign."""
        return f'; the log has "{self.log.signs[sign]}"' if sign in self.log.signs else ""


Rule = Callable[[Case], Iterator[Finding | Note]]


def show(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6g}" if isinstance(value, float) else str(value)
