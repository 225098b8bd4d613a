"""`plimsoll plan` for a real model: the simplest way to run it that fits, found as the probe would find it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch

from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import Settings
from plimsoll.config.units import FP32_BYTES, counted, format_size
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.specs import ENGINES, EngineSpec
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.mixtures import expert_stacks
from plimsoll.model.ops.frozen_experts import WIDENED_AT_ONCE
from plimsoll.model.ops.layers import default_chunk
from plimsoll.model.quantization.four_bit import FourBit
from plimsoll.plan.host import HostState
from plimsoll.plan.question import Question
from plimsoll.plan.sheet import SheetRow, Sizing, count_row, ranks_of, switch_row
from plimsoll.preflight.activations import MicroBatchPlan, estimate_activations
from plimsoll.preflight.dry_run import outline
from plimsoll.preflight.machine import describe_machine
from plimsoll.training.memory_use import MemoryUse, checkpoint_bytes, size_of, state_per_rank, whole_optimizer
from plimsoll.training.probe.search import AMPLE_BUDGET
from plimsoll.training.probe.trials import BatchShape
from plimsoll.training.warmstart import shaped_by_earlier_model


@dataclass(frozen=True)
class _Way:
    engine: EngineSpec
    offload: bool
    grad_ckpt: bool
    samples: int


def size_real_model(question: Question, given: Settings) -> tuple[Settings, Sizing]:
    """The settings with the trainer's defaults, and the model's memory."""
    if question.model_split > 1 or question.activations:
        raise InputError(
            "--tensor-parallel, --pipeline-parallel and --activations are not for a model that Plimsoll trains.",
            "Give --params in place of the model, or drop them.",
        )
    ranks = ranks_of(question, given)[0]
    given = Settings.model_validate(given.given() | {"dry_run": True, "probe_only": False})
    settings = with_defaults(shaped_by_earlier_model(given), ranks)
    ENGINES[settings.engine].check(settings)
    settings, blueprint, assumption = outline(settings)
    sizer = _Sizer(settings, blueprint, question, ranks)
    way, parts = sizer.choose()
    stored = checkpoint_bytes(blueprint, sizer.optimizer.state)
    assumptions = [f"the tokenizer {assumption}"] if assumption else []
    if settings.load_in_4bit or settings.precision == "fp8":
        assumptions.append("4-bit and FP8 layers are taken to have the activations of plain ones")
    rows = [*sizer.rows(way, parts), _size_row("checkpoint", stored)]
    if assumptions:
        rows.append(SheetRow("assumptions", assumptions, "", "; ".join(assumptions)))
    largest = way.samples if sizer.fits(way, parts) else None
    return settings, Sizing(blueprint.n_params, stored, largest, rows, blueprint.cost.of_a_target)


def _size_row(name: str, n_bytes: int, how: str = "") -> SheetRow:
    """In the probe's units."""
    return SheetRow(f"{name}_bytes", n_bytes, format_size(n_bytes), how)


def _is_allowed(settings: Settings) -> bool:
    try:
        ENGINES[settings.engine].check(settings)
    except InputError:
        return False
    return True


class _Sizer:
    def __init__(self, settings: Settings, blueprint: Blueprint, question: Question, ranks: int) -> None:
        self._settings, self._blueprint = settings, blueprint
        self.optimizer = whole_optimizer(settings, blueprint, torch.device("cpu"))
        self._machine = describe_machine(settings, question.gpu, ranks, question.host_memory)
        self._size = size_of(blueprint)
        self._activations = cache(partial(estimate_activations, blueprint))
        explicit = settings.micro_tokens or (settings.micro_batch or 0) * settings.seq_len
        step = settings.batch_size or max(1, (settings.batch_tokens or 0) // settings.seq_len)
        budget = explicit or AMPLE_BUDGET[self._machine.device.type]
        samples = max(1, min(budget // settings.seq_len, math.ceil(step / ranks)))
        self._asked = _Way(ENGINES[settings.engine], settings.offload, bool(settings.grad_ckpt), samples)

    def fits(self, way: _Way, parts: MemoryUse) -> bool:
        return self._device_holds(parts) and self._host_holds(way)

    def _device_holds(self, parts: MemoryUse) -> bool:
        return parts.total <= self._machine.limit * (1 - self._settings.headroom)

    def _host_holds(self, way: _Way) -> bool:
        host = self._machine.host
        return host is None or host.holds(self._on_host(way), self._settings.headroom)

    def _on_host(self, way: _Way) -> HostState:
        assert self._machine.host is not None
        settings = self._settings.model_copy(update={"engine": way.engine.name, "offload": way.offload})
        return self._machine.host.state(settings, self._size, self._machine.precision)

    def choose(self) -> tuple[_Way, MemoryUse]:
        """The first way that fits, or else the one that was asked for."""
        for way in self._ways():
            if not self.fits(way, self._parts(way, activations=0)):
                continue
            if self._device_holds(parts := self._estimate(way)):
                return way, parts
            if self._device_holds(single := self._estimate(replace(way, samples=1))):
                way = replace(way, samples=self._samples_between(single, parts, way.samples))
                return way, self._estimate(way)
        way = replace(self._asked, samples=1)
        return way, self._estimate(way)

    def _ways(self) -> Iterator[_Way]:
        """The settings as they are, and then each engine from the simplest on."""
        settings, machine = self._settings, self._machine
        others = [(each, False) for each in ENGINES.values() if machine.ranks > 1 or not each.shards_optimizer]
        if machine.device.type == "cuda":
            others += [(each, True) for each in ENGINES.values() if each.shards_gradients]
        engines = [(self._asked.engine, settings.offload)]
        for engine, offload in others:
            if _is_allowed(settings.model_copy(update={"engine": engine.name, "offload": offload})):
                engines.append((engine, offload))
        may_checkpoint = self._blueprint.skeleton.supports_gradient_checkpointing
        for engine, offload in dict.fromkeys(engines):
            for grad_ckpt in dict.fromkeys([self._asked.grad_ckpt, may_checkpoint]):
                yield _Way(engine, offload, grad_ckpt, self._asked.samples)

    def _samples_between(self, single: MemoryUse, full: MemoryUse, most: int) -> int:
        """The probe doubles its samples. A peak is convex in them, so the line between two estimates errs upwards."""
        slope, samples = (full.total - single.total) / (most - 1), 1
        allowed = self._machine.limit * (1 - self._settings.headroom)
        while single.total + slope * (2 * samples - 1) <= allowed:
            samples *= 2
        return samples

    def _estimate(self, way: _Way) -> MemoryUse:
        settings, machine = self._settings, self._machine
        plan = MicroBatchPlan(
            shape=BatchShape(way.samples, settings.seq_len),
            precision=machine.precision,
            autocast=not way.engine.shards_optimizer,
            grad_ckpt=way.grad_ckpt,
            eager=settings.attn == "eager",
            loss_chunk=default_chunk(self._blueprint.embedding_rows, machine.device),
        )
        # ZeRO-3 gathers the weights that are in use, and the largest of them is a table or a head.
        gathered = self._size.largest * DTYPES[machine.precision].itemsize if way.engine.shards_weights else 0
        return self._parts(way, self._activations(plan) + gathered + self._widened_experts)

    @cached_property
    def _widened_experts(self) -> int:
        """4-bit experts are widened a few at a time, and on a CPU one by one."""
        lora, skeleton, machine = self._blueprint.lora, self._blueprint.skeleton, self._machine
        if lora is None or lora.four_bit is not FourBit.TEXT:
            return 0
        at_once = WIDENED_AT_ONCE if machine.device.type == "cuda" else 0
        stacks = map(skeleton.get_parameter, expert_stacks(skeleton))
        most = max((max(each[0].numel(), min(at_once, each.numel())) for each in stacks), default=0)
        return most * DTYPES[machine.precision].itemsize

    def _parts(self, way: _Way, activations: int) -> MemoryUse:
        machine, offload = self._machine, way.offload and self._machine.device.type == "cuda"
        blueprint, optimizer = self._blueprint, self.optimizer
        state = state_per_rank(blueprint, optimizer.state, way.engine, machine.precision, machine.ranks, offload)
        # ZeRO copies its shard of the gradients for the update.
        shard = 0 if offload else FP32_BYTES * blueprint.n_stored // machine.ranks
        scratch = shard if way.engine.shards_optimizer else optimizer.scratch
        return MemoryUse(runtime=machine.runtime, **vars(state), activations=activations, optimizer_scratch=scratch)

    def rows(self, way: _Way, parts: MemoryUse) -> Iterator[SheetRow]:
        machine, settings, fits = self._machine, self._settings, self.fits(way, parts)
        where = f"{counted(machine.ranks, 'rank')} on {machine.name}"
        yield SheetRow("engine", way.engine.name, way.engine.name, where + ", offloaded to host memory" * way.offload)
        yield SheetRow("precision", machine.precision, machine.precision)
        yield switch_row("grad_ckpt", way.grad_ckpt, "activation checkpointing")
        yield count_row(
            "micro_tokens", way.samples * settings.seq_len, f"{way.samples} x {settings.seq_len:,} at a time"
        )
        for name, size in parts.model_dump().items():
            if size:
                yield _size_row(name, size, "on fake tensors" * (name == "activations"))
        yield _size_row("estimate", parts.total, "per rank")
        yield _size_row("limit", machine.limit, f"with {settings.headroom:.0%} of it kept free")
        if machine.host is not None:
            state = self._on_host(way)
            yield _size_row("host_estimate", state.total, f"for {counted(machine.host.ranks, 'rank')}: {state}")
            yield _size_row("host_limit", machine.host.limit, machine.host.name)
        if not fits:
            yield switch_row("fits", False, self._why_not())
        elif flags := " ".join(self._flags(way)):
            yield switch_row("fits", True, "with the flags below")
            yield SheetRow("recommended_flags", flags, "", flags)
        else:
            yield switch_row("fits", True, "as it is")

    def _why_not(self) -> str:
        fix = "try more or larger GPUs, a lower --seq-len, or --lora-rank"
        hopeful = [way for way in self._ways() if self._device_holds(self._parts(way, activations=0))]
        if needs := [self._on_host(way).total for way in hopeful if not self._host_holds(way)]:
            enough = format_size(min(needs) / (1 - self._settings.headroom))
            return f"with no settings: those that the GPUs may hold take a host with {enough} of memory. Or {fix}"
        return f"with no settings: {fix}"

    def _flags(self, way: _Way) -> Iterator[str]:
        """What the trainer would not do by itself."""
        settings = self._settings
        if way.engine != self._asked.engine:
            yield f"--engine {way.engine.name}"
        if way.offload != settings.offload:
            yield "--offload" if way.offload else "--no-offload"
        if way.grad_ckpt and settings.grad_ckpt is False:
            yield "--grad-ckpt"
        if way.samples < self._asked.samples and settings.micro_tokens:
            yield f"--micro-tokens {way.samples * settings.seq_len}"
        if way.samples < self._asked.samples and settings.micro_batch:
            yield f"--micro-batch {way.samples}"
            # Or the step would shrink with the micro-batch.
            yield from [f"--batch-size {settings.batch_size}"] if settings.batch_size else []
