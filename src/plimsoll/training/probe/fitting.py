"""Before step 1: build the cheapest engine that fits, and prove it by trials. Or refuse the run."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from plimsoll.checkpoint.state import Backoff, Records
from plimsoll.config.settings import Batching
from plimsoll.config.units import format_size
from plimsoll.engine.base import Engine, WeightSource
from plimsoll.engine.optimizers import Footprint
from plimsoll.engine.ranks import Ranks
from plimsoll.memory.execution import Execution
from plimsoll.memory.machine import Host, Machine
from plimsoll.memory.meter import Meter
from plimsoll.model.teacher import goes_flat
from plimsoll.storage.files import Record
from plimsoll.training.build import build
from plimsoll.training.memory_use import MemoryUse, size_of
from plimsoll.training.notes import Notes
from plimsoll.training.order import CostOrder, Workload
from plimsoll.training.probe.refusal import budget_refusal, refusal
from plimsoll.training.probe.search import Attempt, Search
from plimsoll.training.probe.trials import Trials
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

# A limit that is this much higher is another machine's. What is free on the same one varies less.
_ROOMIER = 1.25
_OF_THE_ORDER = ("engine", "offload", "grad_ckpt")


class ProbeResult(Execution, Record):
    """probe.json"""

    engine: str
    grad_ckpt: bool
    estimate_bytes: int
    limit_bytes: int
    headroom: float
    longest_sample: int
    parts: MemoryUse
    host_estimate_bytes: int | None
    cheapest_bytes: int | None
    """What the cheapest execution would need, where that does not fit."""
    trials: int
    seconds: float

    def __str__(self) -> str:
        return (
            f"fits: {format_size(self.estimate_bytes)} of {format_size(self.limit_bytes)} per rank, with "
            f"micro-batches of up to {self.micro_tokens:,} tokens, --batching {self.batching}"
        )


class Fitted(NamedTuple):
    engine: Engine
    backoff: Backoff
    result: ProbeResult


def order_here(spec: RunSpec, optimizer: Footprint, stored: Records | None, ranks: Ranks, meter: Meter) -> CostOrder:
    """For the least of the ranks' machines."""
    meter.release(thoroughly=True)
    limits, used, host_bytes, on_nodes = zip(
        *ranks.together(lambda: (meter.limit, meter.used(), meter.host_bytes, ranks.on_node)), strict=True
    )
    # The ranks are running, so what is available is already net of their libraries.
    host = Host("this machine", min(host_bytes), max(on_nodes), runtime=0) if meter.is_apart_from_host else None
    on_node, device = ranks.on_node if len(set(on_nodes)) == 1 else 1, ranks.device.type
    machine = Machine("this machine", device, spec.precision, min(limits), ranks.world_size, on_node, max(used), host)
    data, feed = spec.data, spec.data.steps
    workload = Workload(
        longest=stored.cursor.allowed_length(data.longest) if stored else data.longest,
        most_tokens=feed.most_tokens_per_rank(ranks.world_size),
        ragged=not (feed.packed and spec.settings.cross_document),
        sides=data.sides,
    )
    size = size_of(spec.settings, spec.blueprint, optimizer, spec.precision, spec.teacher)
    size = replace(size, is_loaded=False) if stored and spec.blueprint.lora is None else size
    return CostOrder(spec.settings, spec.blueprint, size, machine, workload, stored is not None, spec.teacher)


@contextmanager
def fitted(
    spec: RunSpec,
    order: CostOrder,
    stored: Records | None,
    weights: WeightSource | None,
    ranks: Ranks,
    meter: Meter,
    notes: Notes,
) -> Iterator[Fitted]:
    """What a worker noted before it restarted for an OOM overrides the flags."""
    noted = [Execution(**each) for each in ranks.together(lambda: notes.get(f"execution-{ranks.local_rank}")) if each]
    start = order.lowest(noted) if noted else _kept(order, stored)
    search, trials, seconds = Search(order, start), 0, 0.0
    for stage in search.stages():
        with build(spec, stage[0].placement, weights, ranks, meter, notes) as engine:
            started, gauge = time.monotonic(), Trials(spec, engine, order)
            found = search.within(stage, gauge, _batching(order, engine, start))
            trials, seconds = trials + gauge.count, seconds + time.monotonic() - started
            if found is not None:
                if found.sweep.wanted and order.explicit_budget and not noted:
                    raise budget_refusal(order, found)
                if start and stored and (tokens := start.micro_tokens) > found.execution.micro_tokens:
                    log.warning("The run's micro-batches of %d tokens do not fit here, so they shrink.", tokens)
                meter.settle(found.sweep.parts.total)
                top, machine = found.execution, order.machine
                backoff = Backoff(top=top, now=top, limit_bytes=machine.limit, world_size=machine.world_size)
                yield Fitted(engine, backoff, _result(search, found, trials=trials, seconds=round(seconds, 3)))
                return
        meter.release(thoroughly=True)
    raise ranks.on_lead(lambda: [refusal(search, spec.data)])[0]


def _kept(order: CostOrder, stored: Records | None) -> Execution | None:
    """A resume goes on from its execution, so that it gives the same bits, and does not repeat an OOM.

    With more memory it chooses anew. With other ranks or flags it keeps only the size of its micro-batches.
    """
    if stored is None or not order.rungs:
        return None
    backoff, machine, old = stored.progress.backoff, order.machine, stored.settings.settings
    if machine.limit > _ROOMIER * (backoff.limit_bytes or machine.limit):
        return None
    kept = backoff.top.model_copy(update={"micro_tokens": order.explicit_budget or backoff.top.micro_tokens})
    has_same_flags = all(old.get(name) == getattr(order.settings, name) for name in _OF_THE_ORDER)
    if has_same_flags and backoff.world_size == machine.world_size and kept.loss_chunk in order.loss_chunks:
        return kept
    return kept.model_copy(update=order.rungs[0]._asdict() | {"loss_chunk": order.loss_chunks[0]})


def _batching(order: CostOrder, engine: Engine, earlier: Execution | None) -> Batching:
    asked = order.settings.batching
    if not goes_flat(engine.network):
        if asked == "flat":
            log.warning("--batching flat needs Plimsoll's own attention, so this model's batches are padded.")
        return "pad"
    if asked != "auto":
        return asked
    # Plain windows need no padding, and as a rectangle they need no splitting either.
    return earlier.batching if earlier else "flat" if order.workload.ragged else "pad"


def _result(search: Search, found: Attempt, **effort: Any) -> ProbeResult:
    order, execution, parts = search.order, found.execution, found.sweep.parts
    on_host = order.on_host(execution)
    return ProbeResult(
        **dict(execution),
        engine=execution.placement.engine,
        grad_ckpt=execution.recomputation.blocks > 0,
        estimate_bytes=parts.total,
        limit_bytes=order.machine.limit,
        headroom=order.settings.headroom,
        longest_sample=order.workload.longest,
        parts=parts,
        host_estimate_bytes=on_host.total if on_host else None,
        cheapest_bytes=search.first_need.total if search.first_need else None,
        **effort,
    )
