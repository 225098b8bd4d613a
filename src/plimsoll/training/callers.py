"""The programs that wait in `plimsoll.train`, hear of each step, and may stop the run there."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from plimsoll.engine.ranks import Ranks


@dataclass(frozen=True)
class StepReport:
    """It is all JSON, since the caller may be another process."""

    out: str
    step: int
    total_steps: int
    metrics: dict[str, Any] | None
    """`None` in the report with which the workers begin, or begin again."""
    status: str
    """What stands beside the progress bar. Only the lead has it."""


class Caller(Protocol):
    @property
    def is_notebook(self) -> bool:
        """If so, it draws the progress itself."""

    def hear(self, report: StepReport) -> bool:
        """Whether to stop at that step. The run waits for the answer."""


@dataclass(frozen=True)
class Callers:
    """Those of all ranks. A launcher is the caller of its node's first rank; under torchrun, each rank is its own."""

    own: Caller | None
    ranks: "Ranks"
    out: Path
    total_steps: int

    @classmethod
    def among(cls, own: Caller | None, ranks: "Ranks", out: Path, total_steps: int) -> "Callers | None":
        """`None` if no rank has one, which spares each step a collective."""
        return cls(own, ranks, out.absolute(), total_steps) if any(ranks.together(lambda: own is not None)) else None

    def stop_reason(self, step: int, metrics: dict[str, Any] | None = None, status: str = "") -> str | None:
        report = StepReport(str(self.out), step, self.total_steps, metrics, status)
        return (
            "a callback" if any(self.ranks.together(lambda: self.own is not None and self.own.hear(report))) else None
        )
