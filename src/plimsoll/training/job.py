"""One start of a run, on one rank: find the checkpoint, load the inputs, probe, train, export."""

import logging
import os
import sys
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import transformers

from plimsoll.config.resolve import resumed_settings, with_defaults
from plimsoll.config.settings import LENGTHS, Settings
from plimsoll.console import announce, printing_notes
from plimsoll.engine.precision import choose_precision, use_fp8
from plimsoll.engine.ranks import Ranks, connect
from plimsoll.engine.select import check_combination
from plimsoll.errors import InputError
from plimsoll.model.lora import base_revision
from plimsoll.plan.schedule import Schedule
from plimsoll.store.catalogue import Verified
from plimsoll.training import length
from plimsoll.training.briefing import announce_plan
from plimsoll.training.finish import conclude
from plimsoll.training.folder import Origin, RunFolder
from plimsoll.training.inputs import Inputs, load_inputs
from plimsoll.training.notes import Notes
from plimsoll.training.restore import require_same_run
from plimsoll.training.result import TrainResult
from plimsoll.training.review import reviewing
from plimsoll.training.start import Plan, Start
from plimsoll.training.warmstart import shaped_by_earlier_model

log = logging.getLogger(__name__)


def run_training(given: Settings, notes: Notes) -> TrainResult:
    _hide_loading_bars()
    with printing_notes(), ExitStack() as stack:
        ranks = stack.enter_context(connect(given.collective_timeout))
        if given.nproc not in (None, ranks.on_node):
            raise InputError(
                f"torchrun started {ranks.on_node} ranks here, not --nproc {given.nproc}.", "Drop --nproc."
            )
        folder = RunFolder(given)
        ranks.on_lead(lambda: stack.enter_context(folder.store.claimed()))
        stack.callback(folder.keeper.close)
        plan = _make_plan(given, folder, ranks, notes)
        stack.enter_context(reviewing(plan.settings, folder.path, ranks))
        stack.callback(plan.steps.close)
        checkpoint = _train(plan, folder, ranks, notes)
        return ranks.on_lead(lambda: conclude(plan, folder, checkpoint))


def _hide_loading_bars() -> None:
    if not sys.stdout.isatty() or os.environ.get("RANK", "0") != "0":
        transformers.utils.logging.disable_progress_bar()


def _make_plan(given: Settings, folder: RunFolder, ranks: Ranks, notes: Notes) -> Plan:
    # Once a launch has made the folder its own, its restarts continue whatever is there.
    resume = ranks.on_lead(lambda: "auto" if notes.get("began") else given.resume)
    origin = ranks.on_lead(lambda: folder.find_origin(resume))
    shaped = given if origin else ranks.on_lead(lambda: shaped_by_earlier_model(given))
    settings = _settle_settings(shaped, origin, folder.path, ranks.world_size)
    check_combination(settings)
    precision = ranks.on_lead(lambda: choose_precision(settings.precision, ranks.device))
    fp8 = ranks.on_lead(lambda: use_fp8(settings.precision, settings.fp8_fallback, ranks.device))
    inputs = _with_base_revision(load_inputs(settings, shaped, ranks), origin, ranks)
    settings, steps = inputs.settings, inputs.data.steps
    if origin is not None:
        require_same_run(origin.records, inputs, steps.start(settings.seq_len))
    schedule = Schedule.of(settings, ranks.on_lead(lambda: _total_steps(inputs, origin)))
    announce_plan(inputs, schedule)
    return Plan(
        run_id=origin.checkpoint.manifest.run_id if origin else ranks.on_lead(lambda: uuid.uuid4().hex),
        origin=origin,
        adopts_origin=origin is not None and resume != "auto",
        inputs=inputs,
        steps=steps,
        schedule=schedule,
        precision=precision,
        fp8=fp8,
        companions=inputs.companions(),
    )


def _settle_settings(given: Settings, origin: Origin | None, out: Path, world_size: int) -> Settings:
    if origin is None:
        announce("Run", f"{out}, from the start")
        return with_defaults(given, world_size)
    announce("Run", f"{out}, resuming at step {origin.records.cursor.step:,} from {origin.checkpoint.folder}")
    settings, changes = resumed_settings(given, origin.records.settings.settings, world_size)
    for change in changes:
        announce("Changed", change)
    return settings


def _with_base_revision(inputs: Inputs, origin: Origin | None, ranks: Ranks) -> Inputs:
    """A checkpoint under LoRA holds no base, so every start and every node must load the very same."""
    if inputs.blueprint.lora is None:
        return inputs
    base, stored = str(inputs.settings.model), origin.records.progress.base_revision if origin else None
    revision = ranks.on_lead(lambda: base_revision(base, stored))
    ranks.once_per_node(lambda: ranks.is_lead or base_revision(base, revision))
    return replace(inputs, blueprint=replace(inputs.blueprint, revision=revision))


def _total_steps(inputs: Inputs, origin: Origin | None) -> int:
    settings, steps = inputs.settings, inputs.data.steps
    if origin is None:
        return length.total_steps(settings, steps, inputs.blueprint.n_params)
    stored, before = origin.records, origin.records.progress.total_steps
    if all(stored.settings.settings[name] == getattr(settings, name) for name in LENGTHS):
        return before
    total = length.total_steps(settings, steps, inputs.blueprint.n_params)
    if total < stored.cursor.step:
        raise InputError(
            f"The run is at step {stored.cursor.step:,}, past its new length of {total:,} steps.",
            "Give a longer length, or start a new run in another --out.",
        )
    if total != before:
        log.warning("The run now has %d steps instead of %d, and the schedule is laid over those.", total, before)
    return total


def _train(plan: Plan, folder: RunFolder, ranks: Ranks, notes: Notes) -> Verified | None:
    """The checkpoint that this start ends on. The engine is gone by then, which leaves memory for the export."""
    origin = plan.origin
    is_complete = origin is not None and origin.records.cursor.step == plan.schedule.total_steps
    if origin is not None and is_complete and not (plan.adopts_origin or plan.settings.probe_only):
        announce("Complete", "the run has no steps left")
        ranks.on_lead(lambda: _secure_again(origin, plan.settings, folder))
        return origin.checkpoint
    with closing(Start(plan, folder, ranks, notes)) as start:
        return start.train()


def _secure_again(origin: Origin, settings: Settings, folder: RunFolder) -> None:
    """The start that completed the run may have died before it had pushed or pruned."""
    folder.rewind(origin)
    folder.begin_keeping(settings, origin)
    with folder.explaining_faults("finish a checkpoint"):
        folder.keeper.secure(origin.checkpoint, is_healthy=origin.records.progress.health.trouble is None)
