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
from plimsoll.memory.execution import Recomputation
from plimsoll.model.mixtures import expert_stacks
from plimsoll.training.adapting import pretrained_blueprint
from plimsoll.training.dataset import RunData
from plimsoll.training.measures import FlagChange, measures_in_words, restrictions
from plimsoll.training.memory_use import MemoryUse
from plimsoll.training.order import CostOrder, Rung
from plimsoll.training.probe.estimate import Estimate
from plimsoll.training.probe.search import Attempt, Search
from plimsoll.training.probe.shapes import BatchShape


def refusal(search: Search, data: RunData) -> DoesNotFitError:
    order, failure = search.order, search.last_failure
    if failure is None:
        return model_refusal(order)
    sweep, longest = failure.sweep, order.workload.longest
    what = f"The longest sample, of {longest:,} tokens ({data.longest_origin}), does not fit in memory"
    what += f", even with {measures}." if (measures := measures_in_words(order, failure.execution)) else "."
    shorter = sweep.fitting.length if sweep.fitting and sweep.fitting.length < longest else None
    if shorter and (rows := data.rows_over(shorter)):
        what += f" {rows}, which do fit. Remove them, or cut them with --seq-len."
    advice = [f"--seq-len {shorter}"] * bool(shorter) + other_flags(order, failure)
    return _error(what, sweep.wanted or sweep.parts, order, advice)


def budget_refusal(order: CostOrder, found: Attempt) -> DoesNotFitError:
    what = f"Micro-batches of {order.explicit_budget:,} tokens do not fit in memory."
    advice = smaller_budget(order.settings, found.execution.micro_tokens)
    with suppress(InputError):
        recomputing = replace(order, settings=order.settings.model_copy(update={"grad_ckpt": True}))
        if (then := Search(recomputing).by(Estimate(recomputing))) and not then.sweep.wanted:
            advice += ["--grad-ckpt"] * (then.execution.recomputation != found.execution.recomputation)
    return _error(what, found.sweep.wanted or found.sweep.parts, order, advice)


def smaller_budget(settings: Settings, tokens: int) -> list[str]:
    if not settings.micro_batch:
        return [f"--micro-tokens {tokens}", "--micro-tokens auto"]
    # Or the step would shrink with the micro-batch.
    step = f" --batch-size {settings.batch_size}" if settings.batch_size and not settings.accum else ""
    return [
        f"--micro-batch {max(1, tokens // settings.seq_len)}{step}" + " with a larger --accum" * bool(settings.accum)
    ]


def model_refusal(order: CostOrder) -> DoesNotFitError:
    if not order.rungs:
        return _host_refusal(order)
    parts = order.before_activations(order.rungs[-1].placement)
    return _error("The model does not fit in memory, before any activations.", parts, order, other_flags(order))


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
    found = Search(roomy).by(Estimate(roomy)) if roomy.rungs != order.rungs else None
    state = roomy.on_host(found.execution) if found else None
    return math.ceil(state.total / (1 - order.settings.headroom)) if state else None


def other_flags(order: CostOrder, failure: Attempt | None = None) -> list[str]:
    """Those with which the run would fit, from the ones that keep it the same run on."""
    with suppress(InputError):
        order = _calibrated(order, failure) if failure else order
    if failure and failure.sweep.wanted and failure.sweep.wanted.total <= order.allowed:
        # What ran out is nothing that the estimate knows of.
        return [each.flags for each in restrictions(order)]
    fitting = [flags for flags, changes in _same_run(order) if _fits(order, changes)]
    others = [flags for flags, changes in _other_runs(order) if _fits(order, changes)]
    return fitting + [flags + " in a new run" * order.resumes for flags in others]


def _calibrated(order: CostOrder, failure: Attempt) -> CostOrder:
    """What a trial needed beyond its estimate, such as the kernels' workspaces, other flags would need too."""
    shape, measured = BatchShape(1, order.workload.longest), failure.sweep.wanted or failure.sweep.parts
    unexplained = max(0, measured.total - Estimate(order).need(failure.execution, shape).total)
    return replace(order, machine=replace(order.machine, runtime=order.machine.runtime + unexplained))


def _same_run(order: CostOrder) -> Iterator[FlagChange]:
    yield from (lifted := restrictions(order))
    if len(lifted) > 1:
        together = {name: value for each in lifted for name, value in each.settings.items()}
        yield FlagChange(" ".join(each.flags for each in lifted), together)


def _other_runs(order: CostOrder) -> Iterator[FlagChange]:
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
        return Estimate(CostOrder.of(settings, blueprint, machine, order.workload)).fits_at_all()
    except InputError:
        return False


def _error(what: str, parts: MemoryUse, order: CostOrder, advice: list[str]) -> DoesNotFitError:
    settings, limit = order.settings, order.machine.limit
    enough = math.ceil(parts.total / (1 - settings.headroom) * 1.02 / 2**20)
    if parts.total <= order.allowed:
        what += " A trial ran out of memory below the limit, so something else is using it, or bounds it."
    elif parts.total < limit * 0.97:
        advice = [*advice, f"--headroom {math.floor(98 - 100 * parts.total / limit) / 100:g}"]
    if settings.memory_limit is not None and enough * 2**20 > settings.memory_limit:
        advice = [*advice, f"--memory-limit {enough}MiB"]
    with suppress(InputError):
        if parts.total > order.allowed and (n_bytes := more_host_memory(order)):
            advice = [*advice, f"a machine with {format_size(n_bytes)} of host memory"]
    return DoesNotFitError(
        f"{what}\n{parts.table(limit, settings.headroom)}",
        f"Use {', or '.join(advice)}." if advice else "Use a smaller model, or a machine with more memory.",
    )
