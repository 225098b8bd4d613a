"""What an execution would need, with no weights and on any machine. A plan asks it, and a refusal for its advice."""

from bisect import bisect_left
from functools import cache, cached_property, partial

from plimsoll.engine.specs import spec_of, width
from plimsoll.memory.execution import Execution
from plimsoll.model.mixtures import expert_stacks
from plimsoll.model.ops.frozen_experts import WIDENED_AT_ONCE
from plimsoll.model.quantization.four_bit import FourBit, in_4bit
from plimsoll.training.memory_use import MemoryUse
from plimsoll.training.order import CostOrder
from plimsoll.training.probe.fake_pass import FakeModel
from plimsoll.training.probe.shapes import BatchShape, Sweep, budgets_up_to

_FIRST_GUESS = 4096
_PRECISION = 0.01


class Estimate:
    def __init__(self, order: CostOrder) -> None:
        self._order, eager = order, order.settings.attn == "eager"
        model = cache(partial(FakeModel, order.blueprint, order.machine.precision, eager=eager))
        self._activations = cache(lambda autocast, *batch: model(autocast).activations(*batch))

    def need(self, execution: Execution, shape: BatchShape) -> MemoryUse:
        order = self._order
        autocast = not spec_of(execution.placement).shards_optimizer
        activations = self._activations(autocast, shape, execution.recomputation, execution.loss_chunk)
        return MemoryUse.of(order.state(execution.placement), order.machine.runtime, activations + self._widened)

    def sweep(self, execution: Execution) -> Sweep:
        longest, need = self._order.workload.longest, partial(self.need, execution)
        budget = min(execution.micro_tokens, self._order.workload.most_tokens)
        shapes = [BatchShape(1, longest), *budgets_up_to(budget, longest, ragged=False)]
        if (wanted := need(shapes[-1])).total <= self._order.allowed:
            return Sweep(shapes[-1], wanted)
        count = bisect_left(shapes, True, hi=len(shapes) - 1, key=lambda each: need(each).total > self._order.allowed)
        return Sweep(shapes[count - 1] if count else None, need(shapes[max(0, count - 1)]), wanted)

    def fits_at_all(self) -> bool:
        return any(self._excess(self._order, index) <= 0 for index in reversed(range(len(self._order.stages))))

    def longest_sample(self) -> int:
        """That fits in any way, to within 1%, whatever the model's own limit."""
        fitting, length = 0, max(self._order.workload.longest, _FIRST_GUESS)
        too_long: int | None = None
        known: list[tuple[int, float]] = []
        while too_long is None or too_long - fitting > max(1, _PRECISION * fitting):
            known.append((length, excess := self._least_excess(length)))
            fitting, too_long = (length, too_long) if excess <= 0 else (fitting, length)
            length = _next_guess(known, fitting, too_long)
        return fitting if fitting > 1 else 0

    def _least_excess(self, length: int) -> float:
        order = self._order.for_samples_of(length)
        return min((self._excess(order, index) for index in range(len(order.stages))), default=float("inf"))

    def _excess(self, order: CostOrder, stage: int) -> float:
        """Of the least micro-batch over what is allowed, on the last rung of a stage."""
        rung, longest = order.stages[stage][-1], order.workload.longest
        if not order.has_room_for_model(rung.placement):
            return float("inf")
        execution = Execution(micro_tokens=longest, batching="pad", loss_chunk=order.loss_chunks[1], **rung._asdict())
        shape = BatchShape(order.least_tokens(rung.placement) // longest, max(2, longest))
        return self.need(execution, shape).total - order.allowed

    @cached_property
    def _widened(self) -> int:
        """A 4-bit layer is widened for its matmul. Experts are a few at a time, and on a CPU one by one."""
        blueprint, machine = self._order.blueprint, self._order.machine
        if blueprint.lora is None:
            return 0
        model, asked = blueprint.skeleton, blueprint.lora.four_bit
        stacks = {*expert_stacks(model)} if asked is FourBit.TEXT else set()
        at_once = WIDENED_AT_ONCE if machine.device == "cuda" else 0
        sizes = [model.get_parameter(name).numel() for name in {*in_4bit(model, blueprint.config, asked)} - stacks]
        sizes += [max(each[0].numel(), min(at_once, each.numel())) for each in map(model.get_parameter, stacks)]
        return max(sizes, default=0) * width(machine.precision)


def _next_guess(known: list[tuple[int, float]], fitting: int, too_long: int | None) -> int:
    """The need is nearly linear in the length, so a secant comes close. Bisection takes over where it does not."""
    fallback = 4 * fitting if too_long is None else (fitting + too_long) // 2
    if len(known) < 2 or len(known) > 6:
        return fallback
    (first, before), (second, after) = known[-2:]
    if not 0 < (slope := (after - before) / (second - first)) < float("inf"):
        return fallback
    # A little past the root, so that the next one lands on its other side.
    guess = round((second - after / slope) * (1 + (_PRECISION if after <= 0 else -_PRECISION) / 3))
    return guess if fitting < guess < (too_long or float("inf")) else fallback
