"""What an execution does to save memory, in words: for the banner, the plan, a warning and a refusal."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from plimsoll.config.units import counted, format_size
from plimsoll.engine.specs import spec_of, width
from plimsoll.memory.execution import Execution, Placement
from plimsoll.training.order import CostOrder, Rung

_SHARDED = {1: "the optimizer", 2: "the optimizer and the gradients", 3: "the optimizer, the gradients and the weights"}


class Measure(NamedTuple):
    what: str
    cost: str
    """An estimate."""


class FlagChange(NamedTuple):
    flags: str
    settings: dict[str, Any]


def measures(order: CostOrder, execution: Execution | Rung) -> list[Measure]:
    return [*_of_the_placement(order, execution.placement), *_of_the_recomputation(order, execution)]


def measures_in_words(order: CostOrder, execution: Execution | Rung) -> str:
    """Empty for the cheapest."""
    return "; ".join(measure.what for measure in measures(order, execution))


def change_in_words(order: CostOrder, before: Execution, after: Execution) -> str:
    if after.loss_chunk != before.loss_chunk:
        return f"the loss in chunks of {after.loss_chunk:,} targets"
    if order.position(after) != order.position(before):
        earlier = measures(order, before)
        return "; ".join(each.what for each in measures(order, after) if each not in earlier) or "gradient accumulation"
    return f"micro-batches of up to {after.micro_tokens:,} tokens" if after != before else "all spare memory freed"


def restrictions(order: CostOrder) -> list[FlagChange]:
    """What would undo each of the user's flags that costs memory. With any of them it is the same run."""
    settings, machine = order.settings, order.machine
    lifted: list[tuple[bool, str, dict[str, Any]]] = [
        (settings.grad_ckpt is False, "--grad-ckpt", {"grad_ckpt": True}),
        (settings.engine != "auto" and machine.world_size > 1, "--engine auto", {"engine": "auto"}),
        (settings.offload is False and machine.host is not None, "--offload", {"offload": True}),
        (settings.attn == "eager", "--attn auto", {"attn": "auto"}),
        (settings.precision == "fp32" and machine.device == "cuda", "--precision auto", {"precision": "auto"}),
    ]
    return [FlagChange(flags, changes) for applies, flags, changes in lifted if applies]


def _of_the_placement(order: CostOrder, placement: Placement) -> Iterator[Measure]:
    engine, size, machine = spec_of(placement), order.size, order.machine
    if engine.shards_optimizer and (shards := engine.shards(placement, machine)) > 1:
        where = " within each machine" * (shards < machine.world_size)
        weights = format_size(size.frozen_bytes + width(machine.precision) * size.n_trained)
        when = "twice for each micro-batch" if engine.shards_weights else "once a step"
        yield Measure(f"{_SHARDED[engine.zero_stage]} sharded{where}", f"{weights} of weights gathered {when}")
    if placement.offload:
        n_bytes = format_size(engine.memory(size, placement, machine).offloaded)
        cost = f"{n_bytes} there for each rank, and copies every step" if machine.host else "it frees nothing on a CPU"
        yield Measure("the optimizer's state in host memory", cost)
    if not placement.accumulates:
        yield Measure("gradients in 16 bits", "no cost, since a step is one micro-batch")


def _of_the_recomputation(order: CostOrder, execution: Execution | Rung) -> Iterator[Measure]:
    plan, blocks = execution.recomputation, order.most.blocks
    if plan.cheap_parts and plan.blocks < blocks:
        yield Measure("the blocks' cheap parts recomputed", "a few percent more time")
    if plan.blocks:
        # A backward is two forwards, or one where the weights are frozen.
        share = plan.blocks / blocks / (2 if order.size.is_adapted else 3)
        yield Measure(f"activation checkpointing of {plan.blocks} of {blocks} blocks", f"up to {share:.0%} more time")
    if plan.tile_tokens:
        yield Measure(
            f"feed-forward layers in tiles of {plan.tile_tokens:,} tokens", "up to 20% more time, and no compiling"
        )
    if plan.offloaded_inputs:
        n_bytes = format_size(order.offloaded_input_bytes(execution))
        what = f"the inputs of {counted(plan.offloaded_inputs, 'block')} in host memory"
        yield Measure(what, f"{n_bytes} there for each rank, copied while the blocks compute")
