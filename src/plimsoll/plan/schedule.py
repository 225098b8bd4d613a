"""How long a run is, and its learning rate at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from plimsoll.config.settings import ScheduleName, Settings
from plimsoll.config.units import counted
from plimsoll.errors import InputError
from plimsoll.plan.arithmetic import TOKENS_PER_PARAMETER

if TYPE_CHECKING:
    from plimsoll.data.sampling.steps import Feed

MAX_PASSES = 10**6


@dataclass(frozen=True)
class RunLength:
    """The limits of a run. It ends at the first that it meets."""

    steps: int | None = None
    tokens: int | None = None
    epochs: float | None = None
    is_default: bool = False

    @classmethod
    def of(cls, settings: Settings, n_params: int) -> Self:
        if settings.max_steps or settings.tokens or settings.epochs:
            return cls(settings.max_steps, settings.tokens, settings.epochs)
        if settings.model or settings.continue_from:
            return cls(epochs=1, is_default=True)
        return cls(tokens=TOKENS_PER_PARAMETER * n_params, is_default=True)

    def in_steps(self, of_tokens: Callable[[int], int], of_epochs: Callable[[float], int] | None) -> int | None:
        """Without the data, epochs cannot be counted, and the result may be `None`."""
        counts = (
            self.steps,
            self.tokens and of_tokens(self.tokens),
            self.epochs and of_epochs and of_epochs(self.epochs),
        )
        return min((int(count) for count in counts if count), default=None)

    def steps_over(self, feed: "Feed") -> int:
        """Refuses a run of over `MAX_PASSES`. The settings see to it that a stream is never measured in epochs."""
        passes = self._passes(feed)
        if passes and min(passes.values()) > MAX_PASSES:
            raise self._too_long(*min(passes.items(), key=lambda item: item[1]))
        beyond_reach: dict[str, Any] = {limit: None for limit, count in passes.items() if count > MAX_PASSES}
        steps = replace(self, **beyond_reach).in_steps(feed.count_for_tokens, feed.count_for_epochs)
        assert steps is not None
        return steps

    def _passes(self, feed: "Feed") -> dict[str, float]:
        """Over the data, by each limit. Empty for a stream that is too long to be repeated often."""
        step_tokens = feed.most_tokens_per_rank(1)
        most_tokens = min(self.tokens or math.inf, (self.steps or math.inf) * step_tokens)
        if (epoch := feed.measure_epoch(up_to=most_tokens / MAX_PASSES)) is None:
            return {}
        passes = {"epochs": self.epochs, "tokens": self.tokens and self.tokens / epoch, "steps": self.steps}
        # A pass takes at least a step, so only this many need to be counted.
        if self.steps and self.steps > MAX_PASSES:
            passes["steps"] = self.steps / feed.count_for_tokens(epoch)
        return {limit: count for limit, count in passes.items() if count}

    def _too_long(self, limit: str, passes: float) -> InputError:
        asked = f"--{'max-steps' if limit == 'steps' else limit} {getattr(self, limit):,.15g}"
        if self.is_default:
            asked = f"The default length, {TOKENS_PER_PARAMETER} tokens per parameter,"
        return InputError(
            f"{asked} would repeat the data {math.ceil(passes):,.15g} times, and the limit is {MAX_PASSES:,}.",
            "Give a shorter length, such as --epochs 3 or --max-steps 1000, or more data.",
        )


@dataclass(frozen=True)
class Schedule:
    shape: ScheduleName
    peak: float
    floor: float
    total_steps: int
    warmup_steps: int
    decay_steps: int

    @classmethod
    def of(cls, settings: Settings, total_steps: int) -> Self:
        """A warm-up that is longer than the run keeps its slope, so a short trial begins as the real run would."""
        warmup = round(settings.warmup_frac * total_steps) if settings.warmup_steps is None else settings.warmup_steps
        after_warmup = max(0, total_steps - warmup)
        decay = {"wsd": min(after_warmup, round(settings.decay_frac * total_steps)), "constant": 0}
        return cls(
            shape=settings.schedule,
            peak=settings.lr,
            floor=settings.min_lr,
            total_steps=total_steps,
            warmup_steps=warmup,
            decay_steps=decay.get(settings.schedule, after_warmup),
        )

    def rate(self, step: int) -> float:
        """The rate of `step`, counted from 1. Neither the first step nor the last is wasted on a rate of zero."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        decayed_steps = step - 1 - (self.total_steps - self.decay_steps)
        if decayed_steps <= 0:
            return self.peak
        progress = decayed_steps / self.decay_steps
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.shape == "cosine" else 1 - progress
        return self.floor + (self.peak - self.floor) * remaining

    def rate_after(self, steps_done: int) -> float:
        """The rate as textbooks count it: the peak after no steps without warm-up, and the floor after the last."""
        return self.rate(min(steps_done, self.total_steps) + 1)

    def __str__(self) -> str:
        decay = f", {self.decay_steps:,} decaying to {self.floor:g}" if self.decay_steps else ""
        if self.warmup_steps > self.total_steps:
            decay = f", so the run ends before the peak, at {self.rate(self.total_steps):.3g}"
        return f"{self.shape} with peak {self.peak:g}: {counted(self.warmup_steps, 'step')} warming up{decay}"
