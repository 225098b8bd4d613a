"""What can be said of an objective from its settings alone: the passes that it takes, and where its loss lies."""

import math
from dataclasses import dataclass
from typing import Self

from plimsoll.config.settings import PAIRWISE, WITH_A_REFERENCE, Settings


@dataclass(frozen=True)
class Passes:
    """The costs are of a token, in units of one forward and backward."""

    sides: int
    """The sequences of a sample."""
    in_a_step: float
    of_reference: float
    """Once, however many epochs follow. The reference is taken to be of the model's size."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        # A frozen matrix gets no gradient, which saves one matmul of three.
        forward = 1 / 2 if settings.lora_rank else 1 / 3
        # KTO's baseline scores a mismatched reply for each row, under both the model and the reference.
        mismatches = settings.objective == "kto"
        of_reference = forward * (1 + mismatches) * (settings.objective in WITH_A_REFERENCE)
        return cls(2 if settings.objective in PAIRWISE else 1, 1 + forward * mismatches, of_reference)

    def in_all(self, tokens: float, first_epoch: float) -> float:
        """The tokens of a plain run that would cost the same."""
        return self.in_a_step * tokens + self.of_reference * first_epoch


def sample_noun(objective: object) -> str:
    return "pair" if objective in PAIRWISE else "sample"


def sound_loss(objective: str | None, beta: float | None, weights: tuple[float, float] | None = None) -> float:
    """A level that is no sign of divergence, however low the loss has been.

    Some pairs are far harder than others, so a preference loss swings widely between its lowest and where it began.
    """
    levels = {"dpo": math.log(2), "ipo": (2 * (beta or 0.1)) ** -2, "kto": max(weights or (1.0,))}
    return levels.get(objective or "", 0.0)
