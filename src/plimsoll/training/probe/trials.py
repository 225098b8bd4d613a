"""Real forwards and backwards of growing size, measured and agreed over the ranks.

Each is predicted from the smaller ones before it, so that the probe never runs what might get it killed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from plimsoll.checkpoint.state import Execution
from plimsoll.config.settings import Batching
from plimsoll.data.sampling.batches import MOST_SAMPLES_PER_LONGEST, synthetic_samples
from plimsoll.engine.base import Engine
from plimsoll.engine.optimizers import Footprint
from plimsoll.engine.specs import ModelState
from plimsoll.errors import DoesNotFitError
from plimsoll.memory.meter import is_oom
from plimsoll.model.network import Kernel
from plimsoll.training.memory_use import MemoryUse
from plimsoll.training.oom import RestartNeededError, lower
from plimsoll.training.spec import RunSpec

_FIRST_LENGTH = 32
# Resident memory moves by whole pages and by what the interpreter allocates, so less than this is not a measurement.
_NOISE_BYTES = 1 << 20


@dataclass(frozen=True)
class BatchShape:
    samples: int
    length: int

    @property
    def tokens(self) -> int:
        return self.samples * self.length

    def uneven_lengths(self, batching: Batching, is_varlen: bool) -> list[int]:
        """Uneven samples take more than even ones: a mask for the padding, or a copy that joins their groups."""
        lengths = [self.length] * self.samples
        if is_varlen and batching == "flat":
            # Beside short ones fewer will do: each brings a token, which takes far more than is kept for a sample.
            return lengths + [1] * min(MOST_SAMPLES_PER_LONGEST - 1, self.length // 16) * self.samples
        if batching == "flat":
            return [*lengths[1:], self.length - 1, 1] if self.length > 2 else lengths
        return [*lengths[1:], self.length - 1] if self.samples > 1 else lengths


@dataclass(frozen=True)
class Trial:
    shape: BatchShape
    activations: int
    """The peak of a forward and a backward, above what is resident between two."""


def lengths_up_to(longest: int) -> list[BatchShape]:
    """Single samples, each twice as long as the one before, ending at the longest."""
    shapes = [BatchShape(1, longest)]
    while shapes[0].length > _FIRST_LENGTH:
        shapes.insert(0, BatchShape(1, -(-shapes[0].length // 2)))
    return shapes


def budgets_up_to(budget: int, longest: int, ragged: bool) -> list[BatchShape]:
    """The worst micro-batches of two, four, ... samples, ending at the worst that `budget` allows."""
    most = budget // longest
    counts = sorted({*(2**power for power in range(1, most.bit_length())), most} - {0, 1})
    shapes = [BatchShape(count, longest) for count in counts]
    # Shorter samples can fill what the longest ones leave of the budget.
    filled = BatchShape(most + 1, budget // (most + 1))
    if ragged and most and filled.length > 1 and filled.tokens > most * longest:
        shapes.append(filled)
    return shapes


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


@dataclass(frozen=True)
class Sweep:
    """How far a series of growing micro-batches got."""

    fitting: BatchShape | None
    """The largest that fits."""
    parts: MemoryUse
    """The need of the worst that fits."""
    wanted: MemoryUse | None = None
    """The need of the last of the series, if that does not fit: measured if it could be, or else predicted."""


class Trials:
    def __init__(
        self, spec: RunSpec, engine: Engine, state: ModelState, optimizer: Footprint, limit: int, ragged: bool
    ) -> None:
        self._spec, self._engine, self._state, self._ragged = spec, engine, state, ragged
        self._footprint = engine.prepare_probe(optimizer)
        self._allowed = limit * (1 - spec.settings.headroom)
        # A trial may use half of the headroom, which leaves the other half for an error in its prediction.
        self._safe = (limit + self._allowed) / 2
        # On a GPU the optimizer's state is really there during the trials, since it changes how the cache fragments.
        # On a CPU it is only added, and until then is a margin against the kernel's OOM killer.
        self._resident_state = self._footprint.state if self._footprint.state_is_resident else 0
        self._ballast = self._footprint.state - self._resident_state if engine.ranks.device.type == "cuda" else 0
        self._resident = 0
        self.count = 0

    def sweep(self, shapes: Sequence[BatchShape], required: BatchShape, execution: Execution) -> Sweep:
        """Go through `shapes` while they fit, passing over any but `required` that a later one is sure to cover."""
        self._engine.network.configure(execution.grad_ckpt, execution.loss_chunk)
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
        return self._parts(activations).total <= self._allowed

    def _worst(self, done: list[Trial]) -> MemoryUse:
        return self._parts(max((trial.activations for trial in done), default=0))

    def _parts(self, activations: int) -> MemoryUse:
        return MemoryUse(
            runtime=self._resident - self._state.weights - self._state.gradients - self._resident_state,
            weights=self._state.weights,
            gradients=self._state.gradients,
            optimizer_state=self._footprint.state,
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
        if self._ragged:
            lengths = shape.uneven_lengths(execution.batching, Kernel.VARLEN_KERNEL in self._engine.network.kernels)
        samples = synthetic_samples(lengths, self._spec.blueprint.embedding_rows)
        try:
            self._engine.backward(
                self._spec.objective.collate(samples, execution.batching).to(self._engine.ranks.device),
                1 / shape.tokens,
            )
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            if self._engine.spec.recovers_in_place:
                return False
            if smaller := lower(execution, shape.tokens, shape.samples, self._spec.may_checkpoint):
                raise RestartNeededError(f"the probe, on {shape.tokens:,} tokens", smaller) from None
            raise DoesNotFitError(
                f"Out of memory in the probe, on a single sample of {shape.length:,} tokens.",
                f"Use --seq-len {max(2, shape.length // 2)}, more ranks, or --offload.",
            ) from None
        return True

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with self._engine.leaving_no_trace():
            ballast = torch.empty(self._ballast, dtype=torch.uint8, device=self._engine.ranks.device)
            yield
            del ballast
