"""When no execution fits: where the memory goes, and the flags that would fit, each checked by the estimate.

What changes the mathematics, such as 16-bit weights or adapters, is only ever offered here.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plimsoll.config.settings import Settings
from plimsoll.config.units import format_size
from plimsoll.engine.specs import first_engine
from plimsoll.errors import DoesNotFitError, InputError
from plimsoll.memory.execution import Execution, Recomputation
from plimsoll.model.mixtures import expert_stacks
from plimsoll.model.quantization.four_bit import FourBit, is_stored_quantized
from plimsoll.plan.length import full_sample
from plimsoll.training.adapting import pretrained_blueprint
from plimsoll.training.dataset import RunData
from plimsoll.training.measures import FlagChange, measures_in_words, restrictions
from plimsoll.training.memory_use import MemoryUse
from plimsoll.training.order import CostOrder, Rung
from plimsoll.training.probe.estimate import Estimate
from plimsoll.training.probe.search import Attempt, Search
from plimsoll.training.probe.shapes import BatchShape

# Of a process's runtime. The engine's code and the kernels' workspaces are added to it once a model has been built.
_RUNTIME_GROWTH = 0.25


def refusal(search: Search, data: RunData) -> DoesNotFitError:
    order, failure = search.order, search.last_failure
    if failure is None:
        return model_refusal(order)
    with suppress(InputError):
        failure = _without_far_forecast(order, failure)
    sweep, longest = failure.sweep, order.workload.longest
    what = f"The longest sample, of {longest:,} tokens ({data.longest_origin}), does not fit in memory"
    what += f", even with {measures}." if (measures := measures_in_words(order, failure.execution)) else "."
    shorter = sweep.fitting.length if sweep.fitting and sweep.fitting.length < longest else None
    if shorter and (rows := data.rows_over(shorter)):
        what += f" {rows}, which do fit. Remove them, or cut them with --seq-len."
    advice = [_in_a_new_run(order, f"--seq-len {shorter}")] * bool(shorter) + other_flags(order, failure)
    parts = sweep.wanted or sweep.parts
    return _error(what, parts, order, advice + _more_room(order, parts), _one_at_a_time(order))


def _without_far_forecast(order: CostOrder, failure: Attempt) -> Attempt:
    """Trials that stop at short samples see no tile and no chunk fill up, so their forecast is far too high."""
    sweep, longest = failure.sweep, order.workload.longest
    if sweep.wanted is None or (sweep.fitting and 2 * sweep.fitting.length >= longest):
        return failure
    activations = Estimate(order).need(failure.execution, BatchShape(1, longest)).activations
    wanted = sweep.wanted.model_copy(update={"activations": activations})
    is_better = order.allowed < wanted.total < sweep.wanted.total
    return replace(failure, sweep=replace(sweep, wanted=wanted)) if is_better else failure


def budget_refusal(order: CostOrder, found: Attempt) -> DoesNotFitError:
    what = f"Micro-batches of {order.explicit_budget:,} tokens do not fit in memory."
    advice = smaller_budget(order.settings, found.execution.micro_tokens)
    with suppress(InputError):
        recomputing = replace(order, settings=order.settings.model_copy(update={"grad_ckpt": True}))
        if (then := Search(recomputing).by(Estimate(recomputing))) and not then.sweep.wanted:
            advice += ["--grad-ckpt"] * (then.execution.recomputation != found.execution.recomputation)
    parts = found.sweep.wanted or found.sweep.parts
    return _error(what, parts, order, advice + _more_room(order, parts))


def smaller_budget(settings: Settings, tokens: int) -> list[str]:
    if not settings.micro_batch:
        return [f"--micro-tokens {tokens}", "--micro-tokens auto"]
    # Or the step would shrink with the micro-batch.
    step = f" --batch-size {settings.batch_size}" if settings.batch_size else ""
    if samples := tokens // full_sample(settings):
        return [f"--micro-batch {samples}{step}"]
    return [f"--micro-tokens {tokens}{step} in place of --micro-batch" + " and --accum" * bool(settings.accum)]


def _one_at_a_time(order: CostOrder) -> str:
    """The other flags are checked for the longest sample alone, and a size that the user gave is never lowered."""
    longest = order.workload.longest
    if min(order.explicit_budget or 0, order.workload.most_tokens) <= longest:
        return ""
    return f" That is for one long sample at a time, so also give {smaller_budget(order.settings, longest)[0]}."


def model_refusal(order: CostOrder) -> DoesNotFitError:
    if not order.rungs:
        return _host_refusal(order)
    parts = order.before_activations(order.rungs[-1].placement)
    built = _with_more_runtime(order, round(_RUNTIME_GROWTH * order.machine.runtime))
    advice = other_flags(built)
    with suppress(InputError):
        least = least_execution(built)
        advice += _more_room(built, Estimate(built).need(least, BatchShape(1, order.workload.longest)))
    what = f"The model{' with its teacher' * bool(order.teacher)} does not fit in memory, before any activations."
    return _error(what, parts, order, advice, _one_at_a_time(order))


def least_execution(order: CostOrder) -> Execution:
    """The one that needs the least, whether or not it fits."""
    placement, recomputation = order.rungs[-1] if order.rungs else (order.placements[-1], Recomputation())
    least = {"micro_tokens": order.least_tokens(placement), "loss_chunk": order.loss_chunks[1]}
    return Execution(**least, batching="pad", placement=placement, recomputation=recomputation)


def _host_refusal(order: CostOrder) -> DoesNotFitError:
    host, headroom = order.machine.host, order.settings.headroom
    states = [state for each in order.placements if (state := order.on_host(Rung(each, Recomputation())))]
    assert host is not None
    state = min(states, key=lambda each: each.total)
    advice = [*other_flags(order), f"a machine with {format_size(state.total / (1 - headroom))} of host memory"]
    return DoesNotFitError(
        f"The run needs about {format_size(state.total)} of host memory ({state}), and {host.name} has "
        f"{format_size(host.limit)}, of which {headroom:.0%} is kept free.",
        f"Use {', or '.join(advice)}.",
    )


def more_host_memory(order: CostOrder) -> int | None:
    """How much would make the run fit, if any would."""
    if (host := order.machine.host) is None:
        return None
    roomy = replace(order, machine=replace(order.machine, host=replace(host, limit=2**62)))
    with suppress(InputError):
        found = Search(roomy).by(Estimate(roomy)) if roomy.rungs != order.rungs else None
        if found and (state := roomy.on_host(found.execution)):
            return math.ceil(state.total / (1 - order.settings.headroom))
    return None


def other_flags(order: CostOrder, failure: Attempt | None = None) -> list[str]:
    """Those with which the run would fit, from the ones that keep it the same run on."""
    with suppress(InputError):
        order = _calibrated(order, failure) if failure else order
    if failure and failure.sweep.wanted and failure.sweep.wanted.total <= order.allowed:
        # What ran out is nothing that the estimate knows of.
        return [each.flags for each in restrictions(order)]
    fitting = [flags for flags, changes in _same_run(order) if _fits(order, changes)]
    others = [flags for flags, changes in _other_runs(order) if _fits(order, changes)]
    return fitting + [_in_a_new_run(order, flags) for flags in others]


def _in_a_new_run(order: CostOrder, flags: str) -> str:
    """For those that a resume refuses."""
    return flags + " in a new run" * order.resumes


def _calibrated(order: CostOrder, failure: Attempt) -> CostOrder:
    """What a trial needed beyond its estimate, such as the kernels' workspaces, other flags would need too."""
    shape, measured = BatchShape(1, order.workload.longest), failure.sweep.wanted or failure.sweep.parts
    return _with_more_runtime(order, max(0, measured.total - Estimate(order).need(failure.execution, shape).total))


def _with_more_runtime(order: CostOrder, n_bytes: int) -> CostOrder:
    return replace(order, machine=replace(order.machine, runtime=order.machine.runtime + n_bytes))


def _same_run(order: CostOrder) -> Iterator[FlagChange]:
    yield from (lifted := restrictions(order))
    if len(lifted) > 1:
        together = {name: value for each in lifted for name, value in each.settings.items()}
        yield FlagChange(" ".join(each.flags for each in lifted), together)


def _other_runs(order: CostOrder) -> Iterator[FlagChange]:
    yield from (own := list(_other_students(order)))
    if order.teacher and not (order.teacher.rounded or is_stored_quantized(order.teacher.model.config)):
        yield (rounded := FlagChange("--teacher-in-4bit", {"teacher_in_4bit": True}))
        if not any(_fits(order, each.settings) for each in (rounded, *own)):
            yield from (FlagChange(f"{rounded.flags} {each.flags}", rounded.settings | each.settings) for each in own)


def _other_students(order: CostOrder) -> Iterator[FlagChange]:
    settings, machine, lora = order.settings, order.machine, order.blueprint.lora
    if settings.lora_rank is None:
        has_bf16 = machine.precision == "bf16" or (machine.device == "cpu" and settings.precision == "auto")
        names = ["adamw_bf16"] * has_bf16 + ["adamw_8bit", "adafactor"]
        yield from (FlagChange(f"--optim {name}", {"optim": name}) for name in names if name != settings.optim)
    if settings.model is None:
        return
    if settings.lora_rank is None:
        yield FlagChange("--lora-rank 16", adapters := {"lora_rank": 16, "lora_alpha": 32.0})
        yield FlagChange("--lora-rank 16 --load-in-4bit", adapters | {"load_in_4bit": True})
    elif not (settings.load_in_4bit or (lora and lora.four_bit)):
        yield FlagChange("--load-in-4bit", {"load_in_4bit": True})
    if lora and not settings.lora_targets and expert_stacks(order.blueprint.skeleton):
        yield FlagChange("--lora-targets all-linear,-experts", {"lora_targets": ("all-linear", "-experts")})


def _fits(order: CostOrder, changes: dict[str, Any]) -> bool:
    """Not if it cannot be told here, as when an extra is missing."""
    settings, blueprint, machine = order.settings.model_copy(update=changes), order.blueprint, order.machine
    if changes.get("optim") == "adamw_bf16" or "precision" in changes:
        machine = replace(machine, precision="bf16")
    try:
        first_engine(settings).check(settings.model_copy(update={"dry_run": True}))
        if any(name.startswith(("lora", "load")) for name in changes):
            blueprint = pretrained_blueprint(settings, blueprint.vocabulary)
        teacher = order.teacher and replace(order.teacher, rounded=FourBit.TEXT if settings.teacher_in_4bit else None)
        return Estimate(CostOrder.of(settings, blueprint, machine, order.workload, teacher)).fits_at_all()
    except InputError:
        return False


def _more_room(order: CostOrder, need: MemoryUse) -> list[str]:
    """The flags that would allow this much."""
    settings, limit, flags = order.settings, order.machine.limit, []
    if order.allowed < need.total < limit * 0.97:
        flags.append(f"--headroom {math.floor(98 - 100 * need.total / limit) / 100:g}")
    enough = math.ceil(need.total / (1 - settings.headroom) * 1.02 / 2**20)
    # A limit that the machine has lowered is no use raised.
    if settings.memory_limit == limit < enough * 2**20:
        flags.append(f"--memory-limit {enough}MiB")
    return flags


def _error(what: str, parts: MemoryUse, order: CostOrder, advice: list[str], also: str = "") -> DoesNotFitError:
    if parts.total <= order.allowed:
        what += " A trial ran out of memory below the limit, so something else is using it, or bounds it."
    if parts.total > order.allowed and (n_bytes := more_host_memory(order)):
        advice = [*advice, f"a machine with {format_size(n_bytes)} of host memory"]
    return DoesNotFitError(
        f"{what}\n{parts.table(order.machine.limit, order.settings.headroom)}",
        f"Use {', or '.join(advice)}.{also}" if advice else "Use a smaller model, or a machine with more memory.",
    )
