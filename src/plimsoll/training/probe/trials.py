"""Real forwards and backwards of growing size, measured and agreed over the ranks.

Each is predicted from the smaller ones before it, so that the probe never runs what might get it killed.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from plimsoll.console import announce
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.engine.base import Engine
from plimsoll.engine.optimizers import Footprint
from plimsoll.memory.execution import Execution
from plimsoll.memory.meter import is_oom
from plimsoll.model.network import Kernel
from plimsoll.model.teacher import readable_ids
from plimsoll.training.measures import measures_in_words
from plimsoll.training.memory_use import MemoryUse
from plimsoll.training.oom import restart_after
from plimsoll.training.order import CostOrder
from plimsoll.training.probe.shapes import BatchShape, Sweep, budgets_up_to, lengths_up_to
from plimsoll.training.spec import RunSpec

# Resident memory moves by whole pages and by what the interpreter allocates, so less than this is not a measurement.
_NOISE_BYTES = 1 << 20
_SECONDS_BETWEEN_LINES = 15


@dataclass(frozen=True)
class Trial:
    shape: BatchShape
    activations: int
    """The peak of a forward and a backward, above what is resident between two."""


def upper_bound(trial: Trial, shape: BatchShape) -> int:
    """Holds even if all of the trial's memory was attention that is quadratic in the length."""
    growth = max(1.0, shape.tokens / trial.shape.tokens) * max(1.0, shape.length / trial.shape.length)
    return round(max(trial.activations, _NOISE_BYTES) * growth)


def predict(trials: Sequence[Trial], shape: BatchShape) -> int:
    """The trend of the last trials, carried on. It bends upwards only while samples are getting longer."""
    last = trials[-1]
    if len(trials) == 1:
        return round(last.activations * shape.tokens / last.shape.tokens)
    slope = _slope(trials[-2], last)
    if len(trials) > 2 and shape.length > last.shape.length:
        bend = (slope - _slope(trials[-3], trials[-2])) / (last.shape.tokens - trials[-3].shape.tokens)
        slope += max(0.0, bend) * (shape.length - trials[-2].shape.length)
    return min(upper_bound(last, shape), round(last.activations + slope * (shape.tokens - last.shape.tokens)))


def _slope(first: Trial, second: Trial) -> float:
    return max(0, second.activations - first.activations) / (second.shape.tokens - first.shape.tokens)


class Trials:
    def __init__(self, spec: RunSpec, engine: Engine, order: CostOrder) -> None:
        self._spec, self._engine, self._order, self._state = spec, engine, order, order.state(engine.placement)
        self._footprint = engine.prepare_probe(Footprint(order.size.optimizer_bytes, order.size.optimizer_scratch))
        # A trial may use half of the headroom, which leaves the other half for an error in its prediction.
        self._safe = (order.machine.limit + order.allowed) / 2
        # On a GPU the optimizer's state is really there during the trials, since it changes how the cache fragments.
        # On a CPU it is only added, and until then is a margin against the kernel's OOM killer.
        self._resident_state = self._footprint.state if self._footprint.state_is_resident else 0
        self._ballast = self._footprint.state - self._resident_state if engine.ranks.device.type == "cuda" else 0
        self._resident = 0
        self.count, self._last_line = 0, time.monotonic()

    def sweep(self, execution: Execution) -> Sweep:
        workload = self._order.workload
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            announce("Probe", f"trying {measures_in_words(self._order, execution) or 'a smaller micro-batch'}")
        budget, longest = min(execution.micro_tokens, workload.most_tokens), workload.longest
        knees = execution.recomputation.tile_tokens, execution.loss_chunk
        shapes = [*lengths_up_to(longest, knees), *budgets_up_to(budget, longest, workload.ragged)]
        # The last shape may trade length for tokens, and then proves nothing about full-length samples.
        return self._sweep(shapes, [shape for shape in shapes if shape.length == longest][-1], execution)

    def _sweep(self, shapes: Sequence[BatchShape], required: BatchShape, execution: Execution) -> Sweep:
        """Go through `shapes` while they fit, passing over any but `required` that a later one is sure to cover."""
        self._engine.network.configure(execution.recomputation, execution.loss_chunk)
        done: list[Trial] = []
        with self._leaving_no_trace():
            # Unmeasured: the first pass also loads kernels and makes their workspaces, which then stay.
            self._run(shapes[0], execution)
            reached, may_leap = 0, True
            while reached < len(shapes):
                index = self._furthest_sure(done, shapes, reached, required) if may_leap else reached
                is_safe = not done or self._resident + self._ballast + predict(done, shapes[index]) <= self._safe
                trial = self._run(shapes[index], execution) if is_safe else None
                if trial is not None and self._fits(trial.activations):
                    done.append(trial)
                    reached = index + 1
                elif index > reached:
                    # Something that the meter cannot see is short, such as address space. Go on one at a time.
                    may_leap = False
                else:
                    known = [*done, trial] if trial else done
                    wanted = self._parts(predict(known, shapes[-1]) if known else 0)
                    return Sweep(done[-1].shape if done else None, self._worst(done), wanted)
        return Sweep(shapes[-1], self._worst(done))

    def _furthest_sure(self, done: list[Trial], shapes: Sequence[BatchShape], index: int, required: BatchShape) -> int:
        while index + 1 < len(shapes) and shapes[index] != required and self._surely_fits(done, shapes[index + 1]):
            index += 1
        return index

    def _surely_fits(self, done: list[Trial], shape: BatchShape) -> bool:
        return bool(done) and self._fits(upper_bound(done[-1], shape))

    def _fits(self, activations: int) -> bool:
        return self._parts(activations).total <= self._order.allowed

    def _worst(self, done: list[Trial]) -> MemoryUse:
        return self._parts(max((trial.activations for trial in done), default=0))

    def _parts(self, activations: int) -> MemoryUse:
        state = self._state
        return MemoryUse(
            runtime=self._resident - state.weights - state.gradients - state.teacher - self._resident_state,
            weights=state.weights,
            gradients=state.gradients,
            optimizer_state=self._footprint.state,
            teacher=state.teacher,
            activations=activations,
            optimizer_scratch=self._footprint.scratch,
            reduction_buffers=self._footprint.reduction,
        )

    def _run(self, shape: BatchShape, execution: Execution) -> Trial | None:
        """`None` if any rank ran out of memory."""
        meter = self._engine.meter
        self.count += 1
        meter.reset_peak()
        survived = self._forward_and_backward(shape, execution)
        peak = meter.peak() - self._ballast
        meter.release(thoroughly=not survived)
        reports = self._engine.ranks.together(lambda: (survived, meter.used() - self._ballast, peak))
        if not all(survived for survived, _, _ in reports):
            self._engine.drop_gradients()
            self._resident = self._resident or max(resident for _, resident, _ in reports)
            return None
        self._resident = max(resident for _, resident, _ in reports)
        return Trial(shape, max(0, max(peak for _, _, peak in reports) - self._resident))

    def _forward_and_backward(self, shape: BatchShape, execution: Execution) -> bool:
        lengths = [shape.length] * shape.samples
        if self._order.workload.ragged:
            lengths = shape.uneven_lengths(execution.batching, Kernel.VARLEN_KERNEL in self._engine.network.kernels)
        samples = synthetic_samples(lengths, readable_ids(self._spec.blueprint, self._spec.teacher))
        try:
            self._engine.backward(
                collate(samples, execution.batching).to(self._engine.ranks.device),
                1 / shape.tokens,
            )
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            if self._engine.spec.recovers_in_place:
                return False
            smaller = self._order.lower(execution, shape.tokens, shape.samples)
            raise restart_after(self._order, f"the probe, on {shape.tokens:,} tokens", smaller, shape.length) from None
        return True

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with self._engine.leaving_no_trace():
            ballast = torch.empty(self._ballast, dtype=torch.uint8, device=self._engine.ranks.device)
            yield
            del ballast
