"""From a run's spec to an engine that holds its model, in one order: load, adapt, quantize, shard, fill in, compile.

A teacher is loaded once the engine has its model, so ZeRO-3, which shards all that loads meanwhile, leaves it whole.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pkgutil import resolve_name

import torch

from plimsoll.config.settings import PREFERENCES
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.engine.base import Engine, WeightSource
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.precision import DTYPES, configure_cuda
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.specs import spec_of
from plimsoll.memory.execution import Placement
from plimsoll.memory.meter import Meter
from plimsoll.model.network import Network, turn_dropout_off
from plimsoll.model.ops.fp8 import convert_to_fp8
from plimsoll.model.teacher import Student, TeacherBlueprint
from plimsoll.training.adapting import naming
from plimsoll.training.continuing import first_weights
from plimsoll.training.notes import Notes
from plimsoll.training.probe.kernels import choose_kernels
from plimsoll.training.spec import RunSpec
from plimsoll.training.warmstart import warm_start


@contextmanager
def build(
    spec: RunSpec, placement: Placement, stored: WeightSource | None, ranks: Ranks, meter: Meter, notes: Notes
) -> Iterator[Engine]:
    """With the `stored` weights, or a new run's, and on the fastest kernels that pass on this machine."""
    settings, blueprint = spec.settings, spec.blueprint
    configure_cuda(ranks.device, spec.precision)
    if stored is None and settings.continue_from is not None:
        stored = first_weights(settings, ranks)
    is_overwritten = stored is not None or blueprint.pretrained is None
    engine: Engine = resolve_name(spec_of(placement).implementation)(settings, placement, spec.precision, ranks, meter)
    recipe = OptimizerRecipe.of(settings, blueprint)
    engine.load(partial(_network, spec, engine, is_overwritten), recipe, spec.objective.n_sums)
    with closing(engine), ExitStack() as stack:
        if spec.teacher is not None:
            stack.enter_context(_teaching(spec, spec.teacher, engine))
        if engine.spec.loads_piecewise and (blueprint.lora is not None or not is_overwritten):
            ranks.each(lambda: engine.load_weights(*blueprint.pretrained_weights()))
        elif blueprint.frozen and engine.narrowed and not is_overwritten:
            # The engine has seen them only in 16 bits.
            ranks.each(lambda: engine.load_weights(blueprint.pretrained_weights()[0], engine.narrowed))
        if stored is not None:
            engine.load_weights(stored)
        elif blueprint.new_names:
            engine.load_weights(partial(blueprint.first_weight, seed=settings.seed), blueprint.new_names)
        if stored is None and settings.warmstart_from is not None:
            warm_start(settings, blueprint, engine)
        choose_kernels(spec, engine, notes)
        if (parts := engine.network.fp32_parts).names:
            announce("In fp32", f"what would overflow fp16: {parts}")
        yield engine


@contextmanager
def _teaching(spec: RunSpec, teacher: TeacherBlueprint, engine: Engine) -> Iterator[None]:
    student, ranks = engine.network, engine.ranks
    assert isinstance(student, Student)
    with naming("teacher"):
        student.learn_from(ranks.each(lambda: teacher.build(DTYPES[spec.precision], _attention(spec), ranks.device)))
    try:
        yield
    finally:
        del student.teacher


def _attention(spec: RunSpec) -> str | None:
    return None if spec.settings.attn == "auto" else spec.settings.attn


def _network(spec: RunSpec, engine: Engine, is_overwritten: bool, dtype: torch.dtype) -> Network:
    settings, blueprint, device = spec.settings, spec.blueprint, engine.ranks.device
    attention = _attention(spec)
    # An engine that shards places the model itself.
    target = None if engine.spec.shards_optimizer else device
    if engine.spec.loads_piecewise:
        model = blueprint.build_unallocated(dtype, attention)
    elif blueprint.lora is not None:
        model = blueprint.build_adapted(DTYPES[spec.precision], dtype, attention, target)
    elif is_overwritten:
        model = blueprint.build_empty(dtype, attention)
    else:
        model = blueprint.build_pretrained(dtype, attention, settings.seed, device_map=target)
    if settings.objective in PREFERENCES:
        turn_dropout_off(model)
    if spec.fp8:
        layers = convert_to_fp8(model, emulate=device.type != "cuda")
        announce("FP8", f"the matmuls of {counted(layers, 'linear layer')}")
    return (Student if spec.teacher else Network)(model, spec.objective.score)
