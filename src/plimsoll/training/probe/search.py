"""Going down the order of cost until an execution fits: by real trials before step 1, or by the estimate in a plan."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from plimsoll.config.settings import Batching
from plimsoll.memory.execution import Execution
from plimsoll.training.memory_use import MemoryUse
from plimsoll.training.order import CostOrder, Rung
from plimsoll.training.probe.shapes import Sweep


class Gauge(Protocol):
    """Tells what micro-batches need."""

    def sweep(self, execution: Execution) -> Sweep:
        """From one sample up to the execution's budget."""


@dataclass(frozen=True)
class Attempt:
    execution: Execution
    sweep: Sweep


class Search:
    def __init__(self, order: CostOrder, start: Execution | None = None) -> None:
        """It goes no higher than `start`."""
        self.order = order
        self._start = start or Execution(micro_tokens=order.budget, batching="pad", loss_chunk=order.loss_chunks[0])
        self._first = (start and order.position(start)) or 0
        self.first_need: MemoryUse | None = None
        """Of the cheapest way, if that does not fit."""
        self.last_failure: Attempt | None = None

    def stages(self) -> Iterator[list[Rung]]:
        """Those that are worth an engine."""
        left = set(self.order.rungs[self._first :])
        for stage in filter(None, ([rung for rung in stage if rung in left] for stage in self.order.stages)):
            if self.order.has_room_for_model(stage[0].placement):
                yield stage
            else:
                self.first_need = self.first_need or self.order.before_activations(stage[0].placement)

    def by(self, gauge: Gauge) -> Attempt | None:
        """With one that serves every placement."""
        return next(filter(None, (self.within(stage, gauge, "pad") for stage in self.stages())), None)

    def within(self, stage: list[Rung], gauge: Gauge, batching: Batching) -> Attempt | None:
        """The first rung on which the longest sample fits, with the largest micro-batch that fits there."""
        start = self._start.model_copy(update={"batching": batching})
        if found := self._widest(self.order.at(stage[0], start), gauge):
            return found
        if (narrow := self._cheapest(stage, gauge, start)) is None:
            return None
        rung, chunk = Rung(narrow.execution.placement, narrow.execution.recomputation), narrow.execution.loss_chunk
        wide = self.order.at(rung, start).model_copy(update={"loss_chunk": chunk})
        if wide.micro_tokens <= narrow.execution.micro_tokens:
            return replace(narrow, execution=wide)
        # A second measurement of what only just fitted may differ.
        return self._widest(wide, gauge) or replace(narrow, sweep=replace(narrow.sweep, wanted=narrow.sweep.parts))

    def _widest(self, execution: Execution, gauge: Gauge) -> Attempt | None:
        sweep = gauge.sweep(execution)
        if sweep.wanted is None:
            return Attempt(execution, sweep)
        if sweep.fitting is None or sweep.fitting.tokens < self.order.least_tokens(execution.placement):
            return None
        return Attempt(execution.model_copy(update={"micro_tokens": sweep.fitting.tokens}), sweep)

    def _cheapest(self, stage: list[Rung], gauge: Gauge, start: Execution) -> Attempt | None:
        usual, small = start.loss_chunk, self.order.loss_chunks[1]
        tried: dict[tuple[Rung, int], Attempt] = {}

        def fits(rung: Rung, chunk: int = small) -> bool:
            if (rung, chunk) not in tried:
                least = {"micro_tokens": self.order.least_tokens(rung.placement), "loss_chunk": chunk}
                execution = self.order.at(rung, start.model_copy(update=least))
                tried[rung, chunk] = Attempt(execution, gauge.sweep(execution))
            return tried[rung, chunk].sweep.wanted is None

        if fits(stage[0]):
            return tried[stage[0], small]
        self.first_need = self.first_need or tried[stage[0], small].sweep.wanted
        if not fits(stage[-1]):
            self.last_failure = tried[stage[-1], small]
            return None
        rung = stage[bisect_left(stage, True, 1, len(stage) - 1, key=fits)]
        # What a costlier measure has freed may let the loss have its usual chunk again.
        return tried[rung, usual if fits(rung, usual) else small]
