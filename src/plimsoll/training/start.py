"""Putting a plan on this machine: the engine, the probe, the stored state, and the loop that runs them."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch

from plimsoll.checkpoint.companions import Companions
from plimsoll.checkpoint.state import Execution, Ladder, Progress
from plimsoll.config.resolve import storable
from plimsoll.config.settings import Precision, Settings
from plimsoll.config.units import FP32_BYTES
from plimsoll.console import announce
from plimsoll.data.sampling.steps import Feed
from plimsoll.engine.footprint import Footprint
from plimsoll.engine.ranks import Ranks
from plimsoll.memory.meter import is_oom, open_meter
from plimsoll.model.network import Part, Route
from plimsoll.plan.arithmetic import ModelState
from plimsoll.plan.schedule import Schedule
from plimsoll.storage.files import write_atomically
from plimsoll.store.catalogue import Verified
from plimsoll.store.layout import PROBE
from plimsoll.store.logs import record_event
from plimsoll.training.briefing import announce_execution
from plimsoll.training.executor import Executor
from plimsoll.training.folder import Origin, RunFolder
from plimsoll.training.inputs import Inputs
from plimsoll.training.ladder import lowest
from plimsoll.training.loop import Loop
from plimsoll.training.notes import Notes
from plimsoll.training.prefetch import Prefetcher
from plimsoll.training.probe.search import Demand, probe
from plimsoll.training.probe.static import can_offload, checkpoint_bytes, require_room_for_model, whole_optimizer
from plimsoll.training.recovery import RestartNeededError
from plimsoll.training.restore import SharedTensors
from plimsoll.training.rig import Rig, assemble
from plimsoll.training.routing import choose_route
from plimsoll.training.run import Run
from plimsoll.training.saving import Saver
from plimsoll.training.stepper import Stepper
from plimsoll.training.stopping import Stopper
from plimsoll.training.validation import Validator
from plimsoll.training.warmstart import warm_start
from plimsoll.training.watch import Watch


@dataclass(frozen=True)
class Plan:
    """What a run is, whatever executes it."""

    run_id: str
    origin: Origin | None
    adopts_origin: bool
    """The origin was named by the user, and the folder's pointer does not lead to it yet."""
    inputs: Inputs
    steps: Feed
    schedule: Schedule
    precision: Precision
    fp8: bool
    companions: Companions

    @property
    def settings(self) -> Settings:
        return self.inputs.settings


class Start:
    def __init__(self, plan: Plan, folder: RunFolder, ranks: Ranks, notes: Notes) -> None:
        self._plan, self._folder, self._ranks, self._notes = plan, folder, ranks, notes
        self._settings, self._blueprint = plan.settings, plan.inputs.blueprint
        self._tensors = SharedTensors(plan.origin.checkpoint, ranks) if plan.origin else None
        self._budget_cap = plan.steps.most_tokens_per_rank(ranks.world_size)
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def train(self) -> Verified | None:
        """The checkpoint that training ends on, or `None` after --probe-only."""
        try:
            return self._train()
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            raise RestartNeededError("loading or saving the model") from None

    def _train(self) -> Verified | None:
        optimizer = whole_optimizer(self._settings, self._blueprint, self._ranks.device)
        n_bytes = checkpoint_bytes(self._blueprint, optimizer.state)
        if not self._settings.probe_only:
            self._ranks.on_lead(lambda: self._require_disk_space(n_bytes))
        rig, state = self._assemble(optimizer.state)
        execution = self._probe(rig, state, optimizer)
        if self._settings.probe_only:
            return None
        run = self._begin(rig, execution, n_bytes)
        if reason := self._loop(run).train():
            command = "the same command" + " without --resume" * (self._settings.resume != "auto")
            announce("Stopped", f"at step {run.cursor.step:,}, on {reason}; {command} continues the run")
        return self._ranks.on_lead(lambda: run.saver.newest)

    def _require_disk_space(self, n_bytes: int) -> None:
        """A new checkpoint is whole before an old one goes, so the disk holds one more than are kept."""
        settings, total = self._settings, self._plan.schedule.total_steps
        milestones = total // settings.milestone_steps if settings.milestone_steps and not settings.prune else 0
        # One that is on its way to the Hub stays, however many newer ones there are.
        count = min(settings.keep + settings.keep_best + milestones + bool(settings.hub_repo), total) + 1
        self._folder.require_space(self._plan.run_id, n_bytes, count, FP32_BYTES * self._blueprint.n_stored)

    def _assemble(self, optimizer_bytes: int) -> tuple[Rig, ModelState]:
        settings, blueprint, precision, ranks = self._settings, self._blueprint, self._plan.precision, self._ranks
        meter = open_meter(ranks.device, settings.memory_limit, ranks.on_node)
        self._cleanup.callback(meter.release, thoroughly=True)
        resumes = self._tensors is not None
        state = ranks.each(
            lambda: require_room_for_model(settings, blueprint, optimizer_bytes, precision, ranks, meter, resumes)
        )
        may_offload = ranks.each(lambda: can_offload(settings, blueprint, precision, ranks, meter))
        if tensors := self._tensors:
            ranks.on_lead(lambda: tensors.stored.check_shapes(blueprint.shapes))
        rig = assemble(
            settings,
            blueprint,
            precision,
            self._plan.fp8,
            ranks,
            meter,
            tensors.weight if tensors else None,
            may_offload,
        )
        self._cleanup.callback(rig.engine.close)
        if settings.warmstart_from is not None and self._plan.origin is None:
            warm_start(rig, blueprint)
        choose_route(rig, blueprint, self._plan.steps, self._plan.schedule.total_steps, self._notes)
        announce_execution(rig)
        return rig, state

    def _probe(self, rig: Rig, state: ModelState, optimizer: Footprint) -> Execution:
        data, origin = self._plan.inputs.data, self._plan.origin
        ragged = not data.steps.packed
        longest = origin.records.cursor.allowed_length(data.longest) if origin else data.longest
        samples = math.ceil(data.steps.typical_samples / self._ranks.world_size)
        demand = Demand(longest, data.longest_origin, ragged, self._budget_cap, samples, self._blueprint.embedding_rows)
        noted = self._ranks.together(lambda: self._notes.get(f"execution-{self._ranks.local_rank}"))
        imposed = lowest([Execution(**each) for each in noted if each]) if any(noted) else None
        stored = origin.records.progress.ladder.top if origin else None
        execution, verdict = probe(rig, demand, state, optimizer, stored, imposed)
        with self._folder.explaining_faults(f"write {PROBE}"):
            self._ranks.on_lead(lambda: write_atomically(self._folder.path / PROBE, verdict.to_bytes()))
        announce("Probe", verdict)
        return execution

    def _begin(self, rig: Rig, execution: Execution, n_bytes: int) -> Run:
        plan, origin = self._plan, self._plan.origin
        saver = Saver(rig, self._folder, plan.companions, plan.run_id, n_bytes)
        self._cleanup.callback(saver.close)
        cursor = origin.records.cursor if origin else plan.steps.start(self._settings.seq_len)
        run = Run(rig, self._folder, saver, cursor, self._progress(execution))
        if origin is not None and self._tensors is not None:
            # After the probe, which therefore sees the same memory as on a first start.
            rig.engine.load_optimizer_state(self._tensors.optimizer_state)
            rig.engine.load_scaler(origin.records.scaler)
            saver.newest, saver.measured_seconds = origin.checkpoint, origin.records.progress.save_seconds
            run.saved_step = cursor.step
        self._ranks.on_lead(lambda: self._prepare_folder(rig.engine.objective.route))
        # A rollback needs somewhere to go back to from the first step on.
        if plan.adopts_origin or (origin is None and self._settings.on_divergence == "rollback"):
            run.save(in_background=False)
        self._notes.put("began", True)
        return run

    def _prepare_folder(self, route: Route) -> None:
        plan, device = self._plan, self._ranks.device
        self._folder.rewind(plan.origin)
        record_event(
            self._folder.path,
            "start",
            plan.origin.records.cursor.step if plan.origin else 0,
            settings=storable(self._settings),
            total_steps=plan.schedule.total_steps,
            parameters=self._blueprint.n_params,
            world_size=self._ranks.world_size,
            precision=plan.precision,
            route=[part.name.lower() for part in Part if part in route],
            gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        )
        self._folder.begin_keeping(self._settings, None if plan.adopts_origin else plan.origin)

    def _progress(self, execution: Execution) -> Progress:
        inputs, origin = self._plan.inputs, self._plan.origin
        fresh = Progress(
            total_steps=self._plan.schedule.total_steps,
            tokenizer_sha=inputs.tokenizer_sha,
            validation_sha=inputs.data.validation.fingerprint if inputs.data.validation else None,
            base_revision=self._blueprint.revision,
            ladder=Ladder(top=execution, now=execution),
        )
        if origin is None:
            return fresh
        stored = origin.records.progress
        renewed = {"total_steps"}
        if stored.ladder.top != execution:
            renewed.add("ladder")
        if stored.validation_sha != fresh.validation_sha:
            renewed |= {"validation_sha", "val_loss", "best_val_loss", "best_step"}
        return stored.model_copy(update={name: getattr(fresh, name) for name in renewed})

    def _loop(self, run: Run) -> Loop:
        plan, rig, inputs, total = self._plan, run.rig, self._plan.inputs, self._plan.schedule.total_steps
        executor, held_out = Executor(rig, self._budget_cap), inputs.data.validation
        steps = self._cleanup.enter_context(closing(Prefetcher(plan.steps, executor, self._ranks.device)))
        return Loop(
            run=run,
            steps=steps,
            schedule=plan.schedule,
            stepper=Stepper(rig, executor, steps),
            validator=Validator(rig, executor, held_out, inputs.tokenizer, total) if held_out else None,
            stopper=self._stopper(run.cursor.step),
            watch=Watch(rig, self._folder.path, plan.run_id, run.cursor.step, total),
        )

    def _stopper(self, step: int) -> Stopper:
        """Both limits count from the launch's first attempt, so a restart extends neither."""
        last_step = self._notes.first("first_step", step) + (self._settings.stop_after_steps or math.inf)
        return Stopper(last_step, self._notes.get("started") + (self._settings.max_time or math.inf))
