"""`plimsoll plan` for a real model: the probe's search, with the estimate in place of its trials."""

import math
from collections.abc import Iterator

from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import Settings
from plimsoll.config.units import counted, format_size
from plimsoll.data.reading.auto_objective import foreseen
from plimsoll.engine.specs import first_engine
from plimsoll.errors import InputError
from plimsoll.memory.execution import Execution
from plimsoll.model.teacher import cost_of
from plimsoll.plan.question import Question
from plimsoll.plan.sheet import SheetRow, Sizing, count_row, ranks_of, switch_row
from plimsoll.preflight.dry_run import outline, workload_of
from plimsoll.preflight.machine import describe_machine
from plimsoll.training.measures import measures
from plimsoll.training.memory_use import MemoryUse, checkpoint_bytes
from plimsoll.training.order import CostOrder
from plimsoll.training.probe.estimate import LONGEST_TRIED, Estimate
from plimsoll.training.probe.refusal import least_execution, more_host_memory, other_flags, smaller_budget
from plimsoll.training.probe.search import Attempt, Search
from plimsoll.training.probe.shapes import BatchShape
from plimsoll.training.teaching import describe_teacher
from plimsoll.training.warmstart import shaped_by_earlier_model

_PLAIN = "nothing is sharded, recomputed or offloaded"


def size_real_model(question: Question, given: Settings) -> tuple[Settings, Sizing]:
    """The settings with the trainer's defaults, and the model's memory."""
    if question.model_split > 1 or question.activations:
        raise InputError(
            "--tensor-parallel, --pipeline-parallel and --activations are not for a model that Plimsoll trains.",
            "Give --params in place of the model, or drop them.",
        )
    ranks = ranks_of(question, given)[0]
    implied = {"objective": "distill"} if given.teacher and given.objective == "auto" else {}
    given = Settings.model_validate(given.given() | implied | {"dry_run": True, "probe_only": False})
    settings = with_defaults(foreseen(shaped_by_earlier_model(given)), ranks)
    first_engine(settings).check(settings)
    settings, blueprint, assumption = outline(settings)
    machine = describe_machine(settings, question.gpu, ranks, question.host_memory)
    teacher = describe_teacher(settings, blueprint.vocabulary)
    order = CostOrder.of(settings, blueprint, machine, workload_of(settings, ranks), teacher)
    search, estimate = Search(order), Estimate(order, is_patient=True)
    found = search.by(estimate)
    stored = checkpoint_bytes(blueprint, order.size.optimizer_bytes)
    rows = [*_rows(search, estimate, found), _size_row("checkpoint", stored)]
    assumptions = [f"the tokenizer {assumption}"] if assumption else []
    if settings.load_in_4bit or settings.teacher_in_4bit or settings.precision == "fp8":
        assumptions.append("4-bit and FP8 layers are taken to have the activations of plain ones")
    if assumptions:
        rows.append(SheetRow("assumptions", assumptions, "", "; ".join(assumptions)))
    largest = math.ceil(found.execution.micro_tokens / settings.seq_len) if found else None
    return settings, Sizing(blueprint.n_params, stored, largest, rows, cost_of(blueprint, teacher).of_a_target)


def _rows(search: Search, estimate: Estimate, found: Attempt | None) -> Iterator[SheetRow]:
    order, shown = search.order, found or search.last_failure
    execution = shown.execution if shown else least_execution(order)
    parts = shown.sweep.parts if shown else estimate.need(execution, BatchShape(1, order.workload.longest))
    yield from _execution_rows(order, execution, fits=found is not None)
    yield from _memory_rows(order, execution, parts)
    if estimate.has_to_scan:
        yield from _verdict(order, found, longest=0)
        return
    longest = estimate.longest_sample()
    how = "tokens" + " or more" * (longest == LONGEST_TRIED) + " fit in some way, the model's own limit aside"
    yield count_row("longest_sample", longest, how if longest else "no sample fits")
    yield from _verdict(order, found, longest)


def _execution_rows(order: CostOrder, execution: Execution, fits: bool) -> Iterator[SheetRow]:
    machine, engine, length = order.machine, execution.placement.engine, order.workload.longest
    yield SheetRow("engine", engine, engine, f"{counted(machine.world_size, 'rank')} on {machine.name}")
    yield SheetRow("precision", machine.precision, machine.precision)
    taken = [f"{what}: {cost}" for what, cost in measures(order, execution)]
    taken = ["none fits, and this one needs the least:"] * (not fits) + (taken or [_PLAIN])
    shown = execution.model_dump(exclude={"batching"})
    yield SheetRow("execution", shown, "", "\n".join(taken))
    yield switch_row("grad_ckpt", execution.recomputation.blocks > 0, "activation checkpointing")
    yield switch_row("offload", execution.placement.offload, "the optimizer's state in host memory")
    samples = max(1, min(execution.micro_tokens, order.workload.most_tokens) // length)
    yield count_row("micro_tokens", samples * length, f"{samples} x {length:,} at a time")


def _memory_rows(order: CostOrder, execution: Execution, parts: MemoryUse) -> Iterator[SheetRow]:
    for name, size in parts.model_dump().items():
        if size:
            yield _size_row(name, size, "on fake tensors" * (name == "activations"))
    yield _size_row("estimate", parts.total, "per rank")
    yield _size_row("limit", order.machine.limit, f"with {order.settings.headroom:.0%} of it kept free")
    if (host := order.machine.host) and (state := order.on_host(execution)):
        yield _size_row("host_estimate", state.total, f"for {counted(host.ranks, 'rank')}: {state}")
        yield _size_row("host_limit", host.limit, host.name)


def _verdict(order: CostOrder, found: Attempt | None, longest: int) -> Iterator[SheetRow]:
    if found and not (found.sweep.wanted and order.explicit_budget):
        yield switch_row("fits", True, "as it is")
    elif found:
        yield switch_row("fits", True, "with the flags below")
        flags = smaller_budget(order.settings, found.execution.micro_tokens)[0]
        yield SheetRow("recommended_flags", flags, "", flags)
    else:
        host = more_host_memory(order)
        yield switch_row("fits", False, f"it would on a host with {format_size(host)} of memory" if host else "")
        if others := other_flags(order) + [f"--seq-len {longest}"] * (0 < longest < order.workload.longest):
            yield SheetRow("would_fit_with", others, "", ", or ".join(others))


def _size_row(name: str, n_bytes: int, how: str = "") -> SheetRow:
    """In the probe's units."""
    return SheetRow(f"{name}_bytes", n_bytes, format_size(n_bytes), how)
