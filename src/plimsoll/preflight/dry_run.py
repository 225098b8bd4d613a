"""`--dry-run`: what can be said of a run with no weights, no data, no tokenizer download and no GPU."""

import math
import os
from pathlib import Path

import torch

from plimsoll.config.presets import DEFAULT_VOCABULARY, VOCABULARIES
from plimsoll.config.resolve import is_demo, run_folder, with_defaults
from plimsoll.config.settings import LENGTHS, PAIRWISE, Settings
from plimsoll.config.units import counted, format_size
from plimsoll.console import announce, printing_notes
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading.auto_objective import foreseen
from plimsoll.engine.precision import training_precision
from plimsoll.engine.specs import first_engine
from plimsoll.errors import CheckpointError, InputError
from plimsoll.memory.machine import Host, Machine
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.teacher import TeacherBlueprint, cost_of
from plimsoll.objectives.balancing import with_balance_weight
from plimsoll.plan.arithmetic import FLOPS_PER_MULTIPLICATION, n_steps
from plimsoll.plan.length import full_sample
from plimsoll.plan.objectives import Passes
from plimsoll.plan.schedule import RunLength, Schedule
from plimsoll.store.layout import POINTER
from plimsoll.training.banner import advise, announce_model, announce_objective, announce_optimizer, announce_teacher
from plimsoll.training.launches import (
    Glimpse,
    has_gone_on_from_named,
    named_glimpse,
    newest_glimpse,
    require_no_run_in_the_demos_way,
    with_its_repo,
)
from plimsoll.training.memory_use import checkpoint_bytes
from plimsoll.training.order import CostOrder, Workload
from plimsoll.training.result import TrainResult
from plimsoll.training.same_run import inherited
from plimsoll.training.spec import describe_model
from plimsoll.training.teaching import describe_teacher
from plimsoll.training.warmstart import shaped_by_earlier_model


@printing_notes()
def dry_run(given: Settings) -> TrainResult:
    """The result has the run's steps, if they do not depend on the data."""
    world_size = int(os.environ.get("WORLD_SIZE") or given.nproc or torch.cuda.device_count() or 1)
    if stored := _origin(given := with_its_repo(given), world_size):
        announce("Run", f"{run_folder(given)}, resuming at step {stored.manifest.step:,} from {stored.where}")
        settings = inherited(given, stored.settings, world_size)[0]
    else:
        require_no_run_in_the_demos_way(given)
        settings = with_defaults(foreseen(shaped_by_earlier_model(given)), world_size)
        if settings.objective == "auto" and given.data:
            announce("Objective", "taken to be lm, as the data is not read here. For pairs, give --objective dpo")
    first_engine(settings).check(settings)
    if stored and Path(stored.where).is_dir() and not settings.trust_remote_code:
        # As on a resume, the model's own folder may be gone, unless its code is needed.
        own = {"tokenizer": stored.where, "model": settings.model and stored.where}
        _, blueprint, assumption = outline(settings.model_copy(update=own))
    else:
        settings, blueprint, assumption = outline(settings)
    settings = with_balance_weight(settings, given, blueprint.skeleton, is_resumed=stored is not None)
    if assumption:
        announce("Tokenizer", assumption)
    announce_model(settings, blueprint)
    embeddings = blueprint.n_embedding_params
    announce("", f"{embeddings:,} in the embeddings and the head, {blueprint.n_params - embeddings:,} in the rest")
    revision = stored.progress.teacher_revision if stored else None
    if teacher := describe_teacher(settings, blueprint.vocabulary, revision):
        announce_teacher(settings, teacher)
    _announce_sources(settings)
    _announce_step(settings, world_size)
    if not (stored or settings.cuts_rows or settings.streaming) and settings.data:
        announce("", "The data is not read here. Its rows set the real --seq-len, and may lower a default batch size.")
    if stored and all(stored.settings.get(name) == getattr(settings, name) for name in LENGTHS):
        total_steps: int | None = stored.progress.total_steps
        announce("Length", counted(stored.progress.total_steps, "step"))
    else:
        total_steps = _announce_length(settings, blueprint, teacher)
    announce_optimizer(settings, Schedule.of(settings, total_steps) if total_steps else None)
    _announce_memory(settings, blueprint, teacher, world_size)
    advise(settings)
    return TrainResult(out=run_folder(given), total_steps=total_steps)


def in_place_of_the_demo(given: Settings) -> Settings:
    """The settings of the stored run, if `given` does no more than name one."""
    stored = _origin(given := with_its_repo(given), 1) if is_demo(given) else None
    return inherited(given, stored.settings, 1)[0] if stored and stored.settings["data"] else given


def _origin(given: Settings, world_size: int) -> Glimpse | None:
    if given.resume == "never":
        return None
    # A whole command for a new folder needs no network.
    asks_hub = is_demo(given) or (run_folder(given) / POINTER).exists()
    if given.resume == "auto" or (asks_hub and has_gone_on_from_named(given, world_size)):
        return newest_glimpse(given, asks_hub)
    if (named := named_glimpse(given)) is None:
        raise CheckpointError(
            f"There is no checkpoint at {given.resume}.", "Give --resume a checkpoint or a run's folder."
        )
    return named


def outline(settings: Settings) -> tuple[Settings, Blueprint, str | None]:
    """The model with no tokenizer downloaded, and what had to be assumed for that."""
    assert settings.tokenizer is not None
    vocabulary, assumption = VOCABULARIES.get(settings.tokenizer, 0), None
    try:
        if not vocabulary:
            vocabulary = len(load_tokenizer(settings.tokenizer, settings.trust_remote_code, download=False))
    except InputError:
        assumed = "the model's own vocabulary" if settings.model else f"a vocabulary of {DEFAULT_VOCABULARY:,}"
        vocabulary = 0 if settings.model else DEFAULT_VOCABULARY
        assumption = f"{settings.tokenizer} is not on this machine, so {assumed} is assumed"
    return *describe_model(settings, vocabulary, tokenizer=None), assumption


def workload_of(settings: Settings, world_size: int) -> Workload:
    """With no data to ask, every sample is taken to be full."""
    most_tokens = math.ceil(_samples_in_a_step(settings) / world_size) * full_sample(settings)
    return Workload(settings.seq_len, most_tokens, sides=Passes.of(settings).sides)


def _samples_in_a_step(settings: Settings) -> int:
    return settings.batch_size or max(1, (settings.batch_tokens or 0) // full_sample(settings))


def _announce_sources(settings: Settings) -> None:
    if settings.data_weights:
        pairs = zip(settings.data or ["the demo's text"], settings.data_weights, strict=True)
        announce("Epoch", " + ".join(f"{weight:g} x {name}" for name, weight in pairs))
    if settings.max_rows:
        announce("Rows", f"the first {settings.max_rows} of each --data")


def _announce_step(settings: Settings, world_size: int) -> None:
    samples = _samples_in_a_step(settings)
    count = f"{counted(samples, 'pair')} x 2" if settings.objective in PAIRWISE else f"{samples:,}"
    tokens = f"{count} x {settings.seq_len:,} = {samples * full_sample(settings):,} tokens"
    announce("Step", f"{tokens}, over {counted(world_size, 'rank')}")
    if settings.objective != "auto":
        announce_objective(settings)


def _announce_length(settings: Settings, blueprint: Blueprint, teacher: TeacherBlueprint | None) -> int | None:
    length = RunLength.of(settings, blueprint.n_params)
    step_tokens = _samples_in_a_step(settings) * full_sample(settings)
    if (steps := length.in_steps(lambda tokens: n_steps(tokens, step_tokens), of_epochs=None)) is None:
        announce("Length", f"{length.epochs:g} x the data")
        return None
    tokens = steps * step_tokens
    announce("Length", f"{'at most ' if settings.epochs else ''}{counted(steps, 'step')}, if every sample is full")
    flops = (
        FLOPS_PER_MULTIPLICATION * cost_of(blueprint, teacher).of_a_target * Passes.of(settings).in_all(tokens, tokens)
    )
    announce("", f"{tokens:,} tokens, {tokens / blueprint.n_params:.1f} per parameter, {flops:.2e} FLOPs")
    return steps


def _announce_memory(
    settings: Settings, blueprint: Blueprint, teacher: TeacherBlueprint | None, world_size: int
) -> None:
    # A precision that is asked for is taken at its word: the plan may be for another machine.
    device = torch.device("cuda" if settings.precision == "auto" and torch.cuda.is_available() else "cpu")
    precision = training_precision(settings, device)
    machine = Machine("any", device.type, precision, 2**62, world_size, world_size, host=Host("any", 2**62, world_size))
    order = CostOrder.of(settings, blueprint, machine, workload_of(settings, world_size), teacher)
    placement = order.rungs[0].placement
    state = order.state(placement)
    sizes = {"weights": state.weights, "gradients": state.gradients, "optimizer state": state.optimizer_state}
    sizes["teacher"] = state.teacher
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items() if size)
    parts += f"; and {format_size(state.offloaded)} in host memory" * bool(state.offloaded)
    announce("Memory", f"{format_size(state.total)} per rank under {placement.engine} in {precision}: {parts}")
    announce("", "activations come on top, and a run that does not fit shards, recomputes or offloads what it must")
    announce("", "`plimsoll plan` estimates that for a card, and --probe-only measures it here")
    stored = checkpoint_bytes(blueprint, order.size.optimizer_bytes)
    announce("Checkpoint", f"{format_size(stored)} each, keeping {settings.keep}")
