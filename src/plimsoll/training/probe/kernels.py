"""The user's card is the last test: before step 1, the run keeps those of Plimsoll's kernels that pass on it.

The tests are the first guard. This one is against what they cannot see: another card, driver, compiler or release.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from plimsoll.data.shards.cache import cache_folder
from plimsoll.engine.base import Engine
from plimsoll.engine.precision import DTYPES
from plimsoll.errors import first_line
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.meter import is_oom
from plimsoll.model.network import Kernel, KernelSet
from plimsoll.model.ops.compile import keep_compiled_code_in, root_cause
from plimsoll.model.ops.layers import default_chunk
from plimsoll.model.teacher import Teacher, teacher_of
from plimsoll.objectives.balancing import balanced
from plimsoll.objectives.choice import objective_of
from plimsoll.training.notes import Notes
from plimsoll.training.oom import DeviceLostError, RestartNeededError
from plimsoll.training.probe.comparison import Comparison
from plimsoll.training.probe.compiling import announcing_compilation, should_compile
from plimsoll.training.probe.teacher_comparison import TeacherComparison
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

_CHECKED_DISTILL_WEIGHT = 0.5

Difference = Callable[[KernelSet], str | None]


def choose_kernels(spec: RunSpec, engine: Engine, notes: Notes) -> None:
    """Leaves the engine on the fastest that passed, and says what it had to go without."""
    wanted = _wanted(spec, engine, should_compile(spec, engine))
    # The compiled loss is tuned for the chunk that it first sees.
    engine.network.loss_chunk = default_chunk(spec.blueprint.embedding_rows, engine.ranks.device)
    if teacher := teacher_of(engine.network):
        _choose_for_teacher(spec, engine, teacher, notes)
    with engine.leaving_no_trace(), _steady_loss(spec, engine, teacher) if teacher else nullcontext():
        comparison = Comparison(spec, engine, KernelSet(wanted.attention))
        kernels = _those_that_pass(wanted, partial(_failure_of, engine, notes, comparison.difference))
    engine.use(kernels)
    engine.network.configure(Recomputation(), engine.network.loss_chunk)
    engine.meter.release()


def _choose_for_teacher(spec: RunSpec, engine: Engine, teacher: Teacher, notes: Notes) -> None:
    wanted = teacher.fastest_kernels(engine.ranks.device, eager=spec.settings.attn == "eager")
    comparison = TeacherComparison(spec, engine, teacher, KernelSet(wanted.attention))
    failure_of = partial(_failure_of, engine, notes, comparison.difference)
    teacher.network.use(_those_that_pass(wanted, failure_of, whose=" for the teacher"))


@contextmanager
def _steady_loss(spec: RunSpec, engine: Engine, teacher: Teacher) -> Iterator[None]:
    """One in which only the student's kernels make a difference.

    Against a teacher that is like the student, KL and its gradient are all rounding, so the cross-entropy has half.
    """
    settings = spec.settings.model_copy(update={"distill_weight": _CHECKED_DISTILL_WEIGHT})
    objective = balanced(objective_of(settings, {}), spec.blueprint.skeleton, settings.balance_weight)
    with teacher.taking_samples_singly(), engine.network.computing(objective.score):
        yield


def _wanted(spec: RunSpec, engine: Engine, compiled: bool) -> KernelSet:
    model = engine.network.model
    eager, pairs = spec.settings.attn == "eager", spec.data.sides > 1
    kernels = KernelSet.fastest(
        model, engine.ranks.device, DTYPES[spec.precision], engine.accumulates_in_place, compiled, eager, pairs
    )
    if compiled:
        keep_compiled_code_in(cache_folder(spec.settings.cache_dir))
        if Kernel.FLAT_ATTENTION not in kernels:
            log.warning("Going on without %s, which need Plimsoll's own attention.", Kernel.COMPILED_BLOCKS.value)
    # What is compiled of the loss is the cross-entropy's.
    return replace(kernels, members=kernels.members - {Kernel.COMPILED_LOSS}) if spec.teacher else kernels


def _those_that_pass(
    wanted: KernelSet, failure_of: Callable[[KernelSet, str], str | None], whose: str = ""
) -> KernelSet:
    """If not all do, it adds one at a time, to find which is to blame."""
    if failure_of(wanted, f"all kernels{whose}") is None:
        return wanted
    passed = KernelSet(wanted.attention)
    for kernel in wanted:
        larger, name = passed.adding(kernel), kernel.value + whose
        if larger == passed:
            log.warning("Going on without %s too, for the same reason.", name)
        elif failure := failure_of(larger, name):
            log.warning("Going on without %s: %s.", name, failure)
        else:
            passed = larger
    return passed


def _failure_of(engine: Engine, notes: Notes, difference: Difference, kernels: KernelSet, name: str) -> str | None:
    """Why they cannot be used, on any rank."""
    ranks, where = engine.ranks, f"the check of {name}"
    note = f"check of {name} on {ranks.local_rank}"
    if not any(ranks.together(lambda: notes.get(note))):
        # A bad kernel can end the process. The restart then finds this note.
        notes.put(note, "the workers died while they tried it")
        notes.put(note, failure := _try(engine, difference, kernels, where))
        if failure and not _still_works(ranks.device):
            # Every later kernel would fail too, and be blamed.
            raise DeviceLostError(where, failure)
    return next(filter(None, ranks.together(lambda: notes.get(note))), None)


def _try(engine: Engine, difference: Difference, kernels: KernelSet, where: str) -> str | None:
    try:
        with announcing_compilation(kernels.compiled) if kernels.compiled else nullcontext():
            return difference(kernels)
    except Exception as error:
        cause = root_cause(error)
        if is_oom(cause) and engine.spec.shards_weights:
            # The other ranks may be waiting in a collective, and this one's engine is halfway through a pass.
            raise RestartNeededError(where) from None
        return f"it failed with {type(cause).__name__}: {first_line(cause)}"


def _still_works(device: torch.device) -> bool:
    try:
        return bool(torch.ones((), device=device))
    except RuntimeError:
        return False
