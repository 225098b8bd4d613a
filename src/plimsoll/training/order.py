"""The ways to execute a run, in a fixed order of cost. The probe takes the first that fits, and an OOM moves on.

Nothing is timed, so the same command on the same machine makes the same choice. From the cheapest measure on:

1. a smaller micro-batch, and then a smaller chunk of the loss;
2. with several ranks, a sharded optimizer;
3. recomputing the cheap parts of each block, and then whole blocks;
4. the feed-forward layers in tiles;
5. the blocks' inputs in host memory;
6. with several ranks, sharded gradients and weights;
7. the optimizer's state in host memory.

Each placement (2, 6 and 7) frees memory, so 3 to 5 start over with it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Self

import torch

from plimsoll.config.settings import Settings
from plimsoll.engine.specs import ModelSize, ModelState, placements, spec_of, width
from plimsoll.errors import InputError
from plimsoll.memory.execution import Execution, Placement, Recomputation
from plimsoll.memory.machine import Machine
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.network import most_recomputation
from plimsoll.model.ops.layers import default_chunk
from plimsoll.model.quantization.four_bit import is_stored_quantized
from plimsoll.model.teacher import TeacherBlueprint
from plimsoll.plan.host import HostState
from plimsoll.plan.length import full_sample
from plimsoll.training.memory_use import MemoryUse, size_of, whole_optimizer

# The budget beyond which a larger one is no faster. It is a constant, not a timing, so that the same command always
# cuts its steps the same way, and so gives the same bits.
AMPLE_BUDGET = {"cpu": 2048, "cuda": 32768}
# Of the limit. A placement that frees less is not worth its cost, as sharding a few adapters would not be.
_LEAST_GAIN = 0.02
# The last is too small to keep a GPU busy, so it comes after all else.
_TILES = (4096, 1024, 256)
_CHUNK_DIVISOR = 4
# An OOM tells nothing of how much was lacking, and may cost a restart, so it takes a quarter of the blocks at a time.
_STRIDES = 4


@dataclass(frozen=True)
class Workload:
    """What the data will ask of a rank."""

    longest: int
    most_tokens: int
    ragged: bool = False
    sides: int = 1
    """The sequences of a sample that are cheaper in one micro-batch. Only one at a time has to fit."""


class Rung(NamedTuple):
    placement: Placement
    recomputation: Recomputation


@dataclass(frozen=True)
class CostOrder:
    """It is the same on every rank."""

    settings: Settings
    blueprint: Blueprint
    size: ModelSize
    machine: Machine
    workload: Workload
    resumes: bool = False
    teacher: TeacherBlueprint | None = None

    @classmethod
    def of(
        cls,
        settings: Settings,
        blueprint: Blueprint,
        machine: Machine,
        workload: Workload,
        teacher: TeacherBlueprint | None = None,
    ) -> Self:
        """For a new run on a machine that need not be this one."""
        optimizer = whole_optimizer(settings, blueprint, torch.device("cpu"))
        size = size_of(settings, blueprint, optimizer, machine.precision, teacher)
        return cls(settings, blueprint, size, machine, workload, teacher=teacher)

    @cached_property
    def rungs(self) -> list[Rung]:
        """Those that the flags allow and the host can hold. The device may hold none of them."""
        held = [each for each in self.placements if self.host_holds(Rung(each, Recomputation()))]
        rungs, (least, *others) = [], self._recomputations
        for placement, following in zip(held, [*held[1:], None], strict=False):
            waits = following is not None and _shards_only_the_optimizer(placement, following)
            rungs += [Rung(placement, each) for each in ([least] if waits else [least, *others])]
        if held and self._may_skip_accumulation(held[0]) and self.workload.most_tokens <= self.budget:
            rungs.insert(0, Rung(held[0].model_copy(update={"accumulates": False}), least))
        return [rung for rung in dict.fromkeys(rungs) if self.host_holds(rung)]

    @property
    def stages(self) -> list[list[Rung]]:
        """The rungs in runs, each of which one engine can serve."""
        return [list(stage) for _, stage in groupby(self.rungs, attrgetter("placement"))]

    @cached_property
    def placements(self) -> list[Placement]:
        first, *others = placements(self.settings, self.machine, is_stored_quantized(self.blueprint.config))
        kept = [first]

        def offer(placement: Placement) -> None:
            gain = self.state(kept[-1]).peak - self.state(placement).peak
            is_way_out = not self.host_holds(Rung(kept[-1], Recomputation()))
            kept.extend([placement] if gain >= _LEAST_GAIN * self.machine.limit or is_way_out else [])

        for placement in others:
            offer(placement)
        most_sharded = kept[-1]
        if self._may_skip_accumulation(first):
            offer(first.model_copy(update={"accumulates": False}))
        if self.settings.offload is None and self.machine.host is not None:
            offer(most_sharded.model_copy(update={"offload": True}))
        return kept

    @property
    def allowed(self) -> float:
        return self.machine.limit * (1 - self.settings.headroom)

    @property
    def explicit_budget(self) -> int | None:
        settings = self.settings
        return settings.micro_tokens or (settings.micro_batch and settings.micro_batch * full_sample(settings))

    @property
    def budget(self) -> int:
        """Of a micro-batch, where memory is no object."""
        tokens, longest = min(AMPLE_BUDGET[self.machine.device], self.workload.most_tokens), self.workload.longest
        return self.explicit_budget or max(self.workload.sides, tokens // longest) * longest

    @property
    def loss_chunks(self) -> tuple[int, int]:
        """The usual one, and the smaller."""
        usual = default_chunk(self.blueprint.embedding_rows, torch.device(self.machine.device))
        return usual, usual // _CHUNK_DIVISOR

    def for_samples_of(self, length: int) -> Self:
        samples = self.workload.most_tokens // self.workload.longest
        return replace(self, workload=Workload(length, samples * length))

    def state(self, placement: Placement) -> ModelState:
        if self.machine.host is None:
            placement = placement.model_copy(update={"offload": False})
        return spec_of(placement).memory(self.size, placement, self.machine)

    def has_room_for_model(self, placement: Placement) -> bool:
        """Loading one that is far too large would get the process killed, with no word of why."""
        return self.before_activations(placement).total <= self.allowed

    def before_activations(self, placement: Placement) -> MemoryUse:
        return MemoryUse.of(self.state(placement), self.machine.runtime)

    def on_host(self, rung: Rung | Execution) -> HostState | None:
        if (host := self.machine.host) is None:
            return None
        warm_starts = self.settings.warmstart_from is not None and not self.resumes
        spec = spec_of(rung.placement)
        shards = spec.shards(rung.placement, self.machine) if spec.shards_weights else 1
        state = HostState.of(host, self.size, self.state(rung.placement), self.machine.precision, warm_starts, shards)
        originals = host.ranks * spec.frozen_originals(self.size, self.machine)
        return replace(state, block_inputs=host.ranks * self.offloaded_input_bytes(rung), frozen_originals=originals)

    def host_holds(self, rung: Rung) -> bool:
        state, host = self.on_host(rung), self.machine.host
        return state is None or host is None or state.total <= host.limit * (1 - self.settings.headroom)

    def least_tokens(self, placement: Placement) -> int:
        """The micro-batch that has to fit."""
        return self.workload.longest if placement.accumulates else self.workload.most_tokens

    def offloaded_input_bytes(self, rung: Rung | Execution) -> int:
        """Of one rank. Where inputs are offloaded, no micro-batch is larger than it has to be."""
        tokens = max(self.least_tokens(rung.placement), self.explicit_budget or 0)
        # Under autocast, what passes from block to block is as wide as the embeddings' masters.
        has_masters = self.size.optimizer.has_masters and self.blueprint.lora is None
        is_wide = has_masters and not spec_of(rung.placement).shards_optimizer
        each = width("fp32" if is_wide else self.machine.precision)
        return rung.recomputation.offloaded_inputs * tokens * self._hidden_size * each

    def position(self, execution: Execution) -> int | None:
        rung = Rung(execution.placement, execution.recomputation)
        return self.rungs.index(rung) if rung in self.rungs else None

    def at(self, rung: Rung, execution: Execution) -> Execution:
        tokens, least = execution.micro_tokens, self.least_tokens(rung.placement)
        if rung.recomputation.offloaded_inputs:
            tokens = min(tokens, max(least, self.explicit_budget or 0))
        tokens = tokens if rung.placement.accumulates else least
        return execution.model_copy(update=rung._asdict() | {"micro_tokens": tokens})

    def lower(self, execution: Execution, positions: int, samples: int, trains: bool = True) -> Execution | None:
        """What comes after this micro-batch has run out of memory."""
        if samples > 1 and (execution.placement.accumulates or not trains):
            return execution.model_copy(update={"micro_tokens": max(1, positions // 2)})
        if min(positions, execution.loss_chunk) > (chunk := self.loss_chunks[1]):
            return execution.model_copy(update={"loss_chunk": chunk})
        later = self.rungs[self._position(execution) + 1 :]
        if not trains:
            # A forward alone keeps nothing to recompute.
            now = execution.placement, execution.recomputation.tile_tokens
            later = [each for each in later if (each.placement, each.recomputation.tile_tokens) != now]
        rung = next(filter(self._is_a_stride, later), None)
        return rung and self.at(rung, execution)

    def next_placement(self, execution: Execution) -> Execution | None:
        """What comes after the optimizer's update has run out of memory, which no activation has a part in."""
        later = self.rungs[self._position(execution) + 1 :]
        rung = next(
            (each for each in later if self.state(each.placement).total < self.state(execution.placement).total), None
        )
        return rung and self.at(rung, execution)

    def higher(self, execution: Execution, top: Execution) -> Execution:
        """Undoes what `lower` did last, on the way back to `top`."""
        if passed := self.rungs[self._position(top) : self._position(execution)]:
            rung = next(filter(self._is_a_stride, reversed(passed)), passed[0])
            return execution.model_copy(update=rung._asdict())
        if execution.loss_chunk < top.loss_chunk:
            return execution.model_copy(update={"loss_chunk": top.loss_chunk})
        return execution.model_copy(update={"micro_tokens": min(top.micro_tokens, 2 * execution.micro_tokens)})

    def lowest(self, executions: Sequence[Execution]) -> Execution:
        least = {name: min(getattr(each, name) for each in executions) for name in ("micro_tokens", "loss_chunk")}
        return max(executions, key=self._position).model_copy(update=least)

    def _position(self, execution: Execution) -> int:
        # A restart may find less host memory, and so fewer rungs, than the workers that noted one.
        position = self.position(execution)
        return len(self.rungs) - 1 if position is None else position

    def _is_a_stride(self, rung: Rung) -> bool:
        count = rung.recomputation.offloaded_inputs or rung.recomputation.blocks
        stride = math.ceil(self.most.blocks / _STRIDES) or 1
        return count % stride == 0 or count == self.most.blocks or rung == self.rungs[-1]

    def _may_skip_accumulation(self, placement: Placement) -> bool:
        is_whole = (self.explicit_budget or math.inf) >= self.workload.most_tokens
        return is_whole and not self.size.optimizer.has_masters and not spec_of(placement).shards_optimizer

    @cached_property
    def _hidden_size(self) -> int:
        return int(self.blueprint.skeleton.get_input_embeddings().weight.shape[1])

    @cached_property
    def most(self) -> Recomputation:
        """That the model can do."""
        return most_recomputation(self.blueprint.skeleton, _TILES[-1])

    @cached_property
    def _recomputations(self) -> list[Recomputation]:
        asked, steps = self.settings.grad_ckpt, [Recomputation()]
        if asked and not self.most.blocks:
            kind = self.blueprint.config.model_type
            raise InputError(f"{kind} has no activation checkpointing.", "Drop --grad-ckpt.")
        for change in () if asked is False else self._changes():
            steps.append(steps[-1].model_copy(update=change))
        return [each for each in steps if not asked or each.blocks == self.most.blocks]

    def _changes(self) -> Iterator[Mapping[str, int]]:
        most, may_offload = self.most, self.machine.host is not None and self.settings.offload is not False
        tiles = [{"tile_tokens": size} for size in _TILES if most.tile_tokens and size < self.workload.longest]
        yield from [{"cheap_parts": True}] * most.cheap_parts
        yield from ({"blocks": count + 1} for count in range(most.blocks))
        yield from tiles[:-1] or tiles
        yield from ({"offloaded_inputs": count + 1} for count in range(most.offloaded_inputs * may_offload))
        yield from tiles[-1:]


def _shards_only_the_optimizer(placement: Placement, following: Placement) -> bool:
    before, after = spec_of(placement), spec_of(following)
    return after.shards_optimizer and not (before.shards_optimizer or after.shards_gradients)
