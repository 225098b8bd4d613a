"""The user's card is the last test: before step 1, the tuned route must give what the model's own forward gives.

The tests are the first guard. This one is against what they cannot see: another card, driver, compiler or release.
"""

import logging
import math
import statistics
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from plimsoll.config.settings import Batching, Precision
from plimsoll.data.batch import collate, synthetic_samples
from plimsoll.data.cache import cache_folder
from plimsoll.data.sample import Sample
from plimsoll.data.steps import Feed
from plimsoll.engine.base import Rehearsal
from plimsoll.engine.precision import DTYPES, wider_precisions
from plimsoll.errors import InputError, first_line
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.compile import keep_compiled_code_in, root_cause
from plimsoll.model.families import why_not_fast
from plimsoll.model.route import Part, Route
from plimsoll.training.compiling import should_compile, showing_progress
from plimsoll.training.notes import Notes
from plimsoll.training.recovery import DeviceLostError
from plimsoll.training.rig import Rig

log = logging.getLogger(__name__)

# The samples of two micro-batches. On a GPU, one is longer than a tile of its attention kernels.
_LENGTHS = {"cpu": ((16, 15, 7), (5,)), "cuda": ((150, 33, 7), (20,))}
# A GPU's compiler tunes its kernels for the first size that it sees, so the first batch is repeated up to this.
_TUNING_TOKENS = {"cpu": 0, "cuda": 4096}
# Relative, for the loss and for each parameter's gradient. fp32 on a GPU is TF32, which has fp16's digits.
_TOLERANCES: dict[Precision, tuple[float, float]] = {"fp32": (1e-4, 1e-2), "fp16": (1e-2, 0.2), "bf16": (3e-2, 0.5)}
_FP8_TOLERANCES = (5e-2, 1.0)
_FP16_SCALES = (2.0**10, 1.0, 2.0**-10)


def choose_route(rig: Rig, blueprint: Blueprint, feed: Feed, total_steps: int, notes: Notes) -> None:
    """Leaves the engine on the fastest route that passed, and says what it had to go without."""
    wanted = _wanted(rig, should_compile(rig, blueprint, feed, total_steps))
    with rig.leaving_no_trace():
        check = _Check(rig, blueprint, feed.longest, notes)
        route = wanted if check.failure_of(wanted, "all parts") is None else _parts_that_pass(check, wanted)
    rig.engine.take(route)
    rig.engine.objective.checkpoint_activations(False)
    rig.meter.release()


def _wanted(rig: Rig, compiled: bool) -> Route:
    settings, objective, reason = rig.settings, rig.engine.objective, why_not_fast(rig.engine.objective.model)
    if reason is not None:
        log.warning("The model takes its own forward, on padded batches and with full logits: %s.", reason)
    kernel = "sdpa" if settings.attn == "auto" and reason is None else objective.route.kernel
    in_place = rig.engine.accumulates_in_place
    route = Route.fastest(kernel, rig.ranks.device, DTYPES[rig.precision], reason is None, in_place, compiled)
    if compiled:
        keep_compiled_code_in(cache_folder(settings.cache_dir))
        if Part.COMPILED_BLOCKS not in route:
            log.warning("Going on without %s, which need Plimsoll's own attention.", Part.COMPILED_BLOCKS.value)
    return route


def _parts_that_pass(check: "_Check", wanted: Route) -> Route:
    """Adds one part at a time, to find which is to blame."""
    route = Route(wanted.kernel)
    for part in (part for part in Part if part in wanted):
        larger = route.adding(part)
        if larger == route:
            log.warning("Going on without %s too, for the same reason.", part.value)
        elif failure := check.failure_of(larger, part.name):
            log.warning("Going on without %s: %s.", part.value, failure)
        else:
            route = larger
    return route


@dataclass(frozen=True)
class _Case:
    samples: list[Sample]
    repeats: int
    recomputes: bool

    @property
    def targets(self) -> int:
        return sum(len(sample) - 1 for sample in self.samples)


class _Check:
    def __init__(self, rig: Rig, blueprint: Blueprint, longest: int, notes: Notes) -> None:
        self._rig, self._engine, self._notes, device = rig, rig.engine, notes, rig.ranks.device.type
        self._can_recompute = bool(blueprint.skeleton.supports_gradient_checkpointing)
        first, second = (
            synthetic_samples([min(length, max(2, longest)) for length in lengths], blueprint.embedding_rows)
            for lengths in _LENGTHS[device]
        )
        # No more tokens than the longest sample, and with recomputation: it fits wherever the run does.
        repeats = max(1, min(longest, _TUNING_TOKENS[device]) // sum(map(len, first)))
        self._cases = [_Case(first, repeats, recomputes=self._can_recompute), _Case(second, 1, recomputes=False)]
        self._has_dropout = False
        if self._engine.objective.blocks:
            # The only one of transformers' kernels that leaves out nothing, such as Gemma 2's cap.
            self._engine.take(Route("eager"))
        self._expected = [self._reference(case) for case in self._cases]

    def failure_of(self, route: Route, name: str) -> str | None:
        """Why the route cannot be used, on any rank."""
        note = f"route-{name}-{self._rig.ranks.local_rank}"
        if not any(self._rig.ranks.together(lambda: self._notes.get(note))):
            # A bad kernel can end the process, or leave its GPU of no use. The restart then finds this note.
            self._notes.put(note, "the workers died while they tried it")
            self._notes.put(note, failure := self._try(route))
            if failure and not _still_works(self._rig.ranks.device):
                # Every later part would fail too, and be blamed.
                raise DeviceLostError(f"the check of {name.lower().replace('_', ' ')}", failure)
        return next(filter(None, self._rig.ranks.together(lambda: self._notes.get(note))), None)

    def _try(self, route: Route) -> str | None:
        try:
            with showing_progress(route.compiled) if route.compiled else nullcontext():
                self._engine.take(route)
                for case, (scale, expected) in zip(self._cases, self._expected, strict=True):
                    if difference := _difference(self._run(case, scale), expected, self._tolerances):
                        return difference
                if self._has_dropout:
                    self._run(self._cases[-1], 1.0, with_dropout=True)
        except Exception as error:
            cause = root_cause(error)
            return f"it failed with {type(cause).__name__}: {first_line(cause)}"
        return None

    def _reference(self, case: _Case) -> tuple[float, Rehearsal]:
        """Each sample alone, and the loss scale at which that did not overflow."""
        for scale in _FP16_SCALES if self._rig.precision == "fp16" else (1.0,):
            before = _generator_state(self._rig.ranks.device)
            expected = self._run(case, scale, is_reference=True)
            if not torch.equal(before, _generator_state(self._rig.ranks.device)) and not self._has_dropout:
                # Two routes draw different masks, so they are compared without any.
                self._has_dropout = True
                return self._reference(case)
            is_finite = math.isfinite(expected.loss) and all(g.isfinite().all() for g in expected.gradients.values())
            if all(self._rig.ranks.together(partial(bool, is_finite))):
                return scale, expected
        raise _not_finite(self._rig)

    def _run(self, case: _Case, scale: float, is_reference: bool = False, with_dropout: bool = False) -> Rehearsal:
        objective, repeats = self._engine.objective, 1 if is_reference else case.repeats
        batching: Batching = "flat" if Part.FLAT_ATTENTION in objective.route else "pad"
        pieces = [[sample] for sample in case.samples] if is_reference else [case.samples * repeats]
        objective.checkpoint_activations(case.recomputes)
        objective.train(with_dropout or not self._has_dropout)
        try:
            batches = [collate(piece, batching).to(self._rig.ranks.device) for piece in pieces]
            result = self._engine.rehearse(batches, scale / (repeats * case.targets))
        finally:
            objective.train()
        return replace(result, loss=result.loss / (repeats * case.targets))

    @property
    def _tolerances(self) -> tuple[float, float]:
        is_tf32 = self._rig.precision == "fp32" and self._rig.ranks.device.type == "cuda"
        if self._rig.settings.precision == "fp8":
            return _FP8_TOLERANCES
        return _TOLERANCES["fp16" if is_tf32 else self._rig.precision]


def _difference(actual: Rehearsal, expected: Rehearsal, tolerances: tuple[float, float]) -> str | None:
    if not math.isclose(actual.loss, expected.loss, rel_tol=tolerances[0]):
        return f"it gave a loss of {actual.loss:.6g} where the model gives {expected.loss:.6g}"
    if expected.grad_norm and not math.isclose(actual.grad_norm or 0, expected.grad_norm, rel_tol=tolerances[1]):
        return f"it gave a gradient norm of {actual.grad_norm:.6g} where the model gives {expected.grad_norm:.6g}"
    sizes = {name: _size(gradient) for name, gradient in expected.gradients.items()}
    # A gradient that is zero but for rounding, as that of the keys' bias is, is judged by the others' size.
    floor = statistics.median(sizes.values())
    for name, gradient in expected.gradients.items():
        error = _size(gradient - actual.gradients.get(name, 0))
        if not error <= tolerances[1] * max(sizes[name], floor):
            return f"the gradient of {name} was {error / (sizes[name] or math.nan):.0%} off the model's own"
    return None


def _size(gradient: torch.Tensor) -> float:
    return gradient.square().mean().sqrt().item()


def _still_works(device: torch.device) -> bool:
    try:
        return bool(torch.ones((), device=device))
    except RuntimeError:
        return False


def _generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _not_finite(rig: Rig) -> InputError:
    if rig.precision == "fp16":
        return InputError(
            "This model overflows fp16: before any training, its loss or its gradients are not finite.",
            f"Use --precision {wider_precisions(rig.ranks.device)}.",
        )
    return InputError(
        "Before any training, the model's loss or its gradients are not finite.", "Check its weights for NaN."
    )
