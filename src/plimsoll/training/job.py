"""One launch of a run, on one rank: find the checkpoint, resolve the run, build, probe, train, export."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
import transformers

from plimsoll.checkpoint.choice import require_current_final, require_one_model
from plimsoll.checkpoint.state import Backoff, Checkpoint, TrainState
from plimsoll.config.given_rows import require_same_rows
from plimsoll.config.paths import require_usable_paths
from plimsoll.config.resolve import storable
from plimsoll.config.settings import Settings, flag
from plimsoll.console import announce, printing_notes
from plimsoll.engine.base import Engine
from plimsoll.engine.ranks import Ranks, connect
from plimsoll.errors import InputError
from plimsoll.memory.meter import open_meter
from plimsoll.store.layout import PROBE, PROGRESS
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import last_launch
from plimsoll.store.outputs import (
    note_adapter,
    require_inputs_to_stay,
    require_no_adapter_on_final,
    require_no_model_in,
    write_probe,
)
from plimsoll.training.banner import announce_execution, announce_measures, announce_origin, announce_run
from plimsoll.training.checkpointer import Checkpointer
from plimsoll.training.continuing import warn_of_the_transition
from plimsoll.training.divergence import last_good_step, require_sound_end, ruined
from plimsoll.training.finish import conclude, reviewing
from plimsoll.training.launches import has_gone_on_from_named, origin_of, require_whole_command, with_its_repo
from plimsoll.training.memory_use import checkpoint_bytes, whole_optimizer
from plimsoll.training.notes import Notes
from plimsoll.training.oom import OtherPlacementError, restarting_after_an_oom
from plimsoll.training.order import CostOrder
from plimsoll.training.overflow import NotFiniteError
from plimsoll.training.probe.fitting import fitted, order_here
from plimsoll.training.reference import Samples, gather_reference
from plimsoll.training.result import TrainResult
from plimsoll.training.same_run import carried_over
from plimsoll.training.spec import RunSpec, resolve_run
from plimsoll.training.stopping import Deadline, StopListener
from plimsoll.training.trainer import Trainer


@printing_notes()
def run_training(given: Settings, notes: Notes) -> TrainResult:
    if not sys.stdout.isatty() or os.environ.get("RANK", "0") != "0":
        transformers.utils.logging.disable_progress_bar()
    with closing(StopListener()) as listener:
        while True:
            try:
                return _launch(given, notes, listener)
            except OtherPlacementError as error:
                # All ranks are here, so they need no new processes.
                notes.put(f"execution-{os.environ.get('LOCAL_RANK', 0)}", error.execution.model_dump())


def _launch(given: Settings, notes: Notes, listener: StopListener) -> TrainResult:
    with connect(given.collective_timeout) as ranks, ExitStack() as stack:
        if given.nproc not in (None, ranks.on_node):
            raise InputError(
                f"torchrun started {ranks.on_node} ranks here, not --nproc {given.nproc}.", "Drop --nproc."
            )
        ranks.each(lambda: require_usable_paths(given))
        require_same_rows(ranks.together(lambda: given))
        given = ranks.on_lead(lambda: with_its_repo(given))
        checkpointer = Checkpointer(given, ranks)
        stack.enter_context(checkpointer.claimed())
        # Once a launch has made the folder its own, its restarts continue whatever is there.
        resume = ranks.on_lead(lambda: "auto" if notes.get("began") else given.resume)
        stored = checkpointer.find(resume, ranks.on_lead(lambda: has_gone_on_from_named(given, ranks.world_size)))
        with checkpointer.explaining_faults("prepare the folder"):
            ranks.on_lead(lambda: require_whole_command(given, stored))
        if stored is None:
            ranks.on_lead(lambda: _require_good_start(checkpointer.store, given))
        announce_origin(checkpointer.folder, stored)
        earlier = checkpointer.find_earlier(given) if given.continue_from and stored is None else None
        spec = resolve_run(given, stored, ranks, earlier)
        announce_run(spec)
        if earlier is not None:
            start = spec.data.steps.start(spec.settings.seq_len)
            warn_of_the_transition(earlier.records, spec.settings, spec.schedule, start)
        stack.enter_context(reviewing(spec.settings, checkpointer.folder, ranks))
        stack.enter_context(closing(spec.data.steps))
        if stored and not spec.settings.probe_only:
            require_sound_end(stored.records, spec.settings, spec.final_step(stored.records))
        if stored and _is_complete(spec, stored):
            announce("Complete", "the run has no steps left")
            checkpointer.finish_again(spec, stored)
        else:
            with (
                restarting_after_an_oom("loading or saving the model"),
                _going_back_if_ruined(spec, stored, checkpointer, ranks),
            ):
                _train(spec, stored, earlier, checkpointer, ranks, notes, listener)
        # The engine is gone by now, which leaves memory for the export.
        return ranks.on_lead(lambda: conclude(spec, checkpointer))


def _require_good_start(store: LocalStore, given: Settings) -> None:
    require_inputs_to_stay(store, given)
    require_no_model_in(store.root)
    if given.teacher:
        _require_model("teacher", given.teacher, is_adapted=False)
    if given.model:
        _require_model("model", given.model, is_adapted=bool(given.lora_rank))
    for model in filter(None, (given.model, given.warmstart_from, given.teacher)):
        require_current_final(Path(model).expanduser(), None, takes_step=False)


def _require_model(setting: str, name: str, is_adapted: bool) -> None:
    if (Path(name).expanduser() / PROGRESS).exists():
        fix = f"Give what `plimsoll export {name} --out DIR` makes."
        fix += " To go on with its run, give it to --resume." * (setting == "model")
        raise InputError(f"{flag(setting)} {name} is a checkpoint, not a model.", fix)
    require_one_model(name, is_adapted)


def _is_complete(spec: RunSpec, stored: Checkpoint) -> bool:
    has_other_work = stored.is_named or spec.settings.probe_only or stored.records.progress.owes_validation
    return stored.records.cursor.step == spec.final_step(stored.records) and not has_other_work


@contextmanager
def _going_back_if_ruined(
    spec: RunSpec, stored: Checkpoint | None, checkpointer: Checkpointer, ranks: Ranks
) -> Iterator[None]:
    """A run that diverged at its last save, or just after, has saved weights on which no step can be taken."""
    try:
        yield
    except NotFiniteError:
        if stored is None or stored.is_named:
            raise
        trouble = stored.records.progress.health.trouble
        # Sound weights from another precision may overflow fp16.
        was = ranks.on_lead(lambda: last_launch(checkpointer.folder).get("precision"))
        if trouble is None and spec.precision == "fp16" and was != "fp16":
            raise
        checkpointer.begin(spec, stored.files.manifest.size, None)
        good = checkpointer.point_back(last_good_step(trouble) if trouble else stored.records.cursor.step - 1)
        raise ruined(stored.records, good.records.cursor.step if good else None) from None


def _train(
    spec: RunSpec,
    stored: Checkpoint | None,
    earlier: Checkpoint | None,
    checkpointer: Checkpointer,
    ranks: Ranks,
    notes: Notes,
    listener: StopListener,
) -> None:
    settings = spec.settings
    optimizer = whole_optimizer(settings, spec.blueprint, ranks.device)
    n_bytes = checkpoint_bytes(spec.blueprint, optimizer.state)
    n_bytes += 0 if settings.lora_rank else spec.blueprint.tower_bytes
    if not settings.probe_only:
        ranks.on_lead(lambda: require_no_adapter_on_final(checkpointer.folder))
        checkpointer.require_space(spec, n_bytes)
    with ExitStack() as stack:
        meter = open_meter(ranks.device, settings.memory_limit, ranks.on_node)
        stack.callback(meter.release, thoroughly=True)
        records = stored.records if stored else None
        lacks_reference = gather_reference(spec, ranks, meter, notes)
        order = order_here(spec, optimizer, records, ranks, meter)
        weights = checkpointer.weights_of(source, spec.blueprint.shapes) if (source := stored or earlier) else None
        engine, backoff, result = stack.enter_context(fitted(spec, order, records, weights, ranks, meter, notes))
        announce_execution(settings, engine)
        with checkpointer.explaining_faults(f"write {PROBE}"):
            ranks.on_lead(lambda: write_probe(checkpointer.store, result.to_bytes()))
        announce("Probe", result)
        announce_measures(order, backoff.top, result.cheapest_bytes)
        if settings.probe_only:
            return
        with checkpointer.explaining_faults("open the tensors that do not train"):
            ranks.on_lead(spec.model_files.open)
        stack.callback(checkpointer.stop_saving)
        if earlier is not None:
            checkpointer.take_optimizer_of(earlier, engine)
        state = _starting_state(spec, stored, engine, backoff, checkpointer)
        checkpointer.begin(spec, n_bytes, stored)
        # A named checkpoint becomes the folder's own, and so does what an earlier run has given. A rollback needs
        # somewhere to go back to from the first step on.
        if stored.is_named if stored else earlier or settings.on_divergence == "rollback":
            checkpointer.save(engine, state)
        notes.put("began", True)
        _run_trainer(spec, order, engine, checkpointer, state, notes, listener, lacks_reference)


def _starting_state(
    spec: RunSpec, stored: Checkpoint | None, engine: Engine, backoff: Backoff, checkpointer: Checkpointer
) -> TrainState:
    state = spec.first_state(backoff)
    if stored is None:
        checkpointer.start_afresh()
        if spec.blueprint.lora:
            engine.ranks.on_lead(lambda: note_adapter(Path(str(spec.blueprint.pretrained)), checkpointer.folder))
    else:
        # The optimizer's state comes after the probe, which therefore sees the same memory as on a first launch.
        state = carried_over(checkpointer.restore(stored, engine, has_weights=True), state.progress)
        state.cursor = spec.resumed_at or state.cursor
    device = engine.ranks.device
    checkpointer.record_event(
        "start",
        state.cursor.step,
        settings=storable(spec.settings),
        **checkpointer.place,
        origin=origin_of(spec.settings, stored.files.manifest) if stored and stored.is_named else None,
        total_steps=spec.schedule.total_steps,
        parameters=spec.blueprint.n_params,
        world_size=engine.ranks.world_size,
        precision=spec.precision,
        execution=backoff.top.model_dump(),
        route=[kernel.name.lower() for kernel in engine.network.kernels],
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    )
    return state


def _run_trainer(
    spec: RunSpec,
    order: CostOrder,
    engine: Engine,
    checkpointer: Checkpointer,
    state: TrainState,
    notes: Notes,
    listener: StopListener,
    lacks_reference: list[Samples],
) -> None:
    settings = spec.settings
    # Both limits count from the launch's first attempt, so a restart extends neither.
    last_step = notes.first("first_step", state.cursor.step) + (settings.stop_after_steps or math.inf)
    deadline = Deadline(notes.get("started") + settings.max_time) if settings.max_time else None
    trainer = Trainer(spec, order, engine, checkpointer, state, listener.received, last_step, deadline, notes.caller)
    listener.start()
    reason = trainer.train(lacks_reference)
    listener.close()
    if reason:
        command = "the same command" + " without --resume" * (settings.resume != "auto")
        announce("Stopped", f"at step {trainer.state.cursor.step:,}, on {reason}; {command} continues the run")
