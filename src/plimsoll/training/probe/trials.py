"""Real forwards and backwards of growing size, measured and agreed over the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from plimsoll.checkpoint.state import Execution
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.engine.footprint import Footprint
from plimsoll.errors import DoesNotFitError
from plimsoll.memory.meter import is_oom
from plimsoll.plan.arithmetic import ModelState
from plimsoll.training.ladder import descend
from plimsoll.training.probe.forecast import Shape, Trial, predict, upper_bound
from plimsoll.training.probe.verdict import Parts
from plimsoll.training.recovery import RestartNeededError
from plimsoll.training.rig import Rig


@dataclass(frozen=True)
class Ascent:
    """How far a series of growing micro-batches got."""

    fitting: Shape | None
    """The largest that fits."""
    parts: Parts
    """The need of the worst that fits."""
    wanted: Parts | None = None
    """The need of the last of the series, if that does not fit: measured if it could be, or else predicted."""


class Trials:
    def __init__(
        self, rig: Rig, state: ModelState, optimizer: Footprint, vocabulary: int, limit: int, samples: int
    ) -> None:
        """`samples` is how many a micro-batch may hold, if their number costs memory."""
        self._rig, self._state, self._vocabulary, self._samples = rig, state, vocabulary, samples
        self._footprint = rig.engine.prepare_probe(rig.meter, optimizer)
        self._allowed = limit * (1 - rig.settings.headroom)
        # A trial may use half of the headroom, which leaves the other half for an error in its prediction.
        self._safe = (limit + self._allowed) / 2
        # On a GPU the optimizer's state is really there during the trials, since it changes how the cache fragments.
        # On a CPU it is only added, and until then is a margin against the kernel's OOM killer.
        self._resident_state = self._footprint.state if self._footprint.state_is_resident else 0
        self._ballast = self._footprint.state - self._resident_state if rig.ranks.device.type == "cuda" else 0
        self._resident = 0
        self.count = 0

    def ascend(self, shapes: Sequence[Shape], required: Shape, execution: Execution) -> Ascent:
        """Go through `shapes` while they fit, passing over any but `required` that a later one is sure to cover."""
        self._rig.apply(execution)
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
                    # Something that the meter cannot see is short, such as address space. Go on rung by rung.
                    may_leap = False
                else:
                    known = [*done, trial] if trial else done
                    wanted = self._parts(predict(known, shapes[-1]) if known else 0)
                    return Ascent(done[-1].shape if done else None, self._worst(done), wanted)
        return Ascent(shapes[-1], self._worst(done))

    def _furthest_sure(self, done: list[Trial], shapes: Sequence[Shape], index: int, required: Shape) -> int:
        while index + 1 < len(shapes) and shapes[index] != required and self._surely_fits(done, shapes[index + 1]):
            index += 1
        return index

    def _surely_fits(self, done: list[Trial], shape: Shape) -> bool:
        return bool(done) and self._fits(upper_bound(done[-1], shape))

    def _fits(self, activations: int) -> bool:
        return self._parts(activations).total <= self._allowed

    def _worst(self, done: list[Trial]) -> Parts:
        return self._parts(max((trial.activations for trial in done), default=0))

    def _parts(self, activations: int) -> Parts:
        return Parts(
            runtime=self._resident - self._state.weights - self._state.gradients - self._resident_state,
            weights=self._state.weights,
            gradients=self._state.gradients,
            optimizer_state=self._footprint.state,
            activations=activations,
            optimizer_scratch=self._footprint.scratch,
            reduction_buffers=self._footprint.reduction,
        )

    def _run(self, shape: Shape, execution: Execution) -> Trial | None:
        """`None` if any rank ran out of memory."""
        meter = self._rig.meter
        self.count += 1
        meter.reset_peak()
        survived = self._forward_and_backward(shape, execution)
        peak = meter.peak() - self._ballast
        meter.release(thoroughly=not survived)
        reports = self._rig.ranks.together(lambda: (survived, meter.used() - self._ballast, peak))
        if not all(survived for survived, _, _ in reports):
            self._rig.engine.drop_gradients()
            self._resident = self._resident or max(resident for _, resident, _ in reports)
            return None
        self._resident = max(resident for _, resident, _ in reports)
        return Trial(shape, max(0, max(peak for _, _, peak in reports) - self._resident))

    def _forward_and_backward(self, shape: Shape, execution: Execution) -> bool:
        samples = synthetic_samples(
            shape.lengths(self._samples if execution.batching == "flat" else 0), self._vocabulary
        )
        try:
            self._rig.engine.backward(collate(samples, execution.batching).to(self._rig.ranks.device), 1 / shape.tokens)
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            if self._rig.engine.recovers_in_place:
                return False
            if smaller := descend(execution, shape.tokens, shape.samples, self._rig.may_checkpoint):
                raise RestartNeededError(f"the probe, on {shape.tokens:,} tokens", smaller) from None
            raise DoesNotFitError(
                f"Out of memory in the probe, on a single sample of {shape.length:,} tokens.",
                f"Use --seq-len {max(2, shape.length // 2)}, more ranks, or --offload.",
            ) from None
        return True

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with self._rig.leaving_no_trace():
            ballast = torch.empty(self._ballast, dtype=torch.uint8, device=self._rig.ranks.device)
            yield
            del ballast
