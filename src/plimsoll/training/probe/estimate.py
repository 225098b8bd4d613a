"""What an execution would need, with no weights and on any machine. A plan asks it, and a refusal for its advice."""

from bisect import bisect_left
from functools import cached_property, partial

from torch import nn

from plimsoll.engine.specs import spec_of, width
from plimsoll.errors import InputError
from plimsoll.memory.execution import Execution, Placement
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import family_of
from plimsoll.model.mixtures import expert_stacks
from plimsoll.model.ops.compile import compilable_blocks
from plimsoll.model.ops.frozen_experts import WIDENED_AT_ONCE
from plimsoll.model.quantization.four_bit import FourBit, in_4bit
from plimsoll.training.memory_use import MemoryUse
from plimsoll.training.order import CostOrder
from plimsoll.training.probe.fake_pass import FakeModel
from plimsoll.training.probe.shapes import BatchShape, Sweep, budgets_up_to

LONGEST_TRIED = 2_000_000
_LENGTHS = [
    length
    for scale in (1, 10, 100, 1000, 10_000)
    for digits in range(100, 1000)
    if (length := digits * scale) <= LONGEST_TRIED
]


class Estimate:
    def __init__(self, order: CostOrder, is_patient: bool = False) -> None:
        """A plan is patient. A refusal does without its advice, rather than keep the user waiting for it."""
        self._order, self._is_patient = order, is_patient
        self._models: dict[tuple[bool, ...], FakeModel] = {}

    def need(self, execution: Execution, shape: BatchShape) -> MemoryUse:
        if self.has_to_scan and not self._is_patient:
            raise InputError("This model's recurrence is slow to estimate.", "Use `plimsoll plan`.")
        order, model = self._order, self._model(execution.placement)
        plan = execution.recomputation
        if self._may_compile(execution.placement):
            # A compiled block keeps what the compiler has chosen.
            plan = plan.model_copy(update={"cheap_parts": False})
        activations = model.activations(shape, plan, execution.loss_chunk)
        return MemoryUse.of(order.state(execution.placement), order.machine.runtime, activations + self._widened)

    def sweep(self, execution: Execution) -> Sweep:
        longest, need = self._order.workload.longest, partial(self.need, execution)
        budget = min(execution.micro_tokens, self._order.workload.most_tokens)
        shapes = [BatchShape(1, longest), *budgets_up_to(budget, longest, ragged=False)]
        if (wanted := need(shapes[-1])).total <= self._order.allowed:
            return Sweep(shapes[-1], wanted)
        count = bisect_left(shapes, True, hi=len(shapes) - 1, key=lambda each: need(each).total > self._order.allowed)
        return Sweep(shapes[count - 1] if count else None, need(shapes[max(0, count - 1)]), wanted)

    def fits_at_all(self, length: int | None = None) -> bool:
        order = self._order.for_samples_of(length) if length else self._order
        longest, chunk = order.workload.longest, order.loss_chunks[1]
        for *_, rung in reversed(order.stages):
            execution = Execution(micro_tokens=longest, batching="pad", loss_chunk=chunk, **rung._asdict())
            shape = BatchShape(order.least_tokens(rung.placement) // longest, longest)
            if order.has_room_for_model(rung.placement) and self.need(execution, shape).total <= order.allowed:
                return True
        return False

    def longest_sample(self) -> int:
        """That fits in any way, whatever the model's own limit. It is rounded down, and at most `LONGEST_TRIED`."""
        count = bisect_left(_LENGTHS, True, key=lambda length: not self.fits_at_all(length))
        return _LENGTHS[count - 1] if count else 0

    @cached_property
    def has_to_scan(self) -> bool:
        """A recurrence that cannot be extrapolated is traced to its end, which for long samples takes hours."""
        order = self._order
        models = [order.blueprint.skeleton, *([order.teacher.model.skeleton] if order.teacher else [])]
        # In Mamba and its kin, a convolution precedes each recurrence.
        recurrent = (model for model in models if any(isinstance(layer, nn.Conv1d) for layer in model.modules()))
        return any(family_of(model) is None or order.settings.attn == "eager" for model in recurrent)

    def _may_compile(self, placement: Placement) -> bool:
        order, asked = self._order, self._order.settings.torch_compile
        is_wanted = order.machine.device == "cuda" if asked == "auto" else asked
        return is_wanted and spec_of(placement).can_compile and bool(compilable_blocks(order.blueprint.skeleton))

    def _model(self, placement: Placement) -> FakeModel:
        """Placements whose activations are alike share one, and so its passes."""
        engine = spec_of(placement)
        if (key := (engine.shards_optimizer, engine.counts_all_gradients, placement.accumulates)) not in self._models:
            self._models[key] = FakeModel(self._order, engine, placement.accumulates)
        return self._models[key]

    @cached_property
    def _widened(self) -> int:
        blueprint, teacher = self._order.blueprint, self._order.teacher
        own = self._widened_in(blueprint, blueprint.lora.four_bit) if blueprint.lora else 0
        return max(own, self._widened_in(teacher.model, teacher.rounded) if teacher else 0)

    def _widened_in(self, blueprint: Blueprint, asked: FourBit | None) -> int:
        """A 4-bit layer is widened for its matmul. Experts are a few at a time, and on a CPU one by one."""
        model, machine = blueprint.skeleton, self._order.machine
        stacks = {*expert_stacks(model)} if asked is FourBit.TEXT else set()
        at_once = WIDENED_AT_ONCE if machine.device == "cuda" else 0
        sizes = [model.get_parameter(name).numel() for name in {*in_4bit(model, blueprint.config, asked)} - stacks]
        sizes += [max(each[0].numel(), min(at_once, each.numel())) for each in map(model.get_parameter, stacks)]
        return max(sizes, default=0) * width(machine.precision)
