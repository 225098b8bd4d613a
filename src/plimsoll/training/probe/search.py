"""Choosing how to execute the run, and refusing it before step 1 if no way fits."""

import logging
import time
from dataclasses import dataclass
from typing import Self

from plimsoll.checkpoint.state import Execution, Records
from plimsoll.config.settings import Batching
from plimsoll.config.units import format_size
from plimsoll.engine.base import Engine
from plimsoll.engine.optimizers import Footprint
from plimsoll.engine.specs import ModelState
from plimsoll.errors import DoesNotFitError
from plimsoll.model.network import Kernel
from plimsoll.model.ops.layers import default_chunk
from plimsoll.storage.files import Record
from plimsoll.training.memory_use import MemoryUse, refusal, remedies
from plimsoll.training.notes import Notes
from plimsoll.training.oom import lowest
from plimsoll.training.probe.trials import BatchShape, Sweep, Trials, budgets_up_to, lengths_up_to
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

# The budget beyond which a larger one is no faster. It is a constant, not a timing, so that the same command always
# cuts its steps the same way, and so gives the same bits.
AMPLE_BUDGET = {"cpu": 2048, "cuda": 32768}


class ProbeResult(Record):
    """probe.json"""

    micro_tokens: int
    estimate_bytes: int
    limit_bytes: int
    headroom: float
    batching: Batching
    grad_ckpt: bool
    loss_chunk: int
    longest_sample: int
    parts: MemoryUse
    trials: int
    seconds: float

    def __str__(self) -> str:
        checkpointing = ", activation checkpointing" if self.grad_ckpt else ""
        return (
            f"fits: {format_size(self.estimate_bytes)} of {format_size(self.limit_bytes)} per rank, with "
            f"micro-batches of up to {self.micro_tokens:,} tokens, --batching {self.batching}{checkpointing}"
        )


@dataclass(frozen=True)
class Workload:
    """What the data will ask of a rank."""

    longest: int
    longest_origin: str
    ragged: bool
    most_tokens: int

    @classmethod
    def of(cls, spec: RunSpec, stored: Records | None, world_size: int) -> Self:
        data, feed = spec.data, spec.data.steps
        return cls(
            longest=stored.cursor.allowed_length(data.longest) if stored else data.longest,
            longest_origin=data.longest_origin,
            ragged=not (feed.packed and spec.settings.cross_document),
            most_tokens=feed.most_tokens_per_rank(world_size),
        )


def probe(
    spec: RunSpec, engine: Engine, state: ModelState, optimizer: Footprint, stored: Records | None, notes: Notes
) -> tuple[Execution, ProbeResult]:
    """A resume keeps its execution while that fits and no flag says otherwise.

    What a worker noted before it restarted for an OOM overrides the flags.
    """
    ranks, workload = engine.ranks, Workload.of(spec, stored, engine.ranks.world_size)
    noted = [Execution(**each) for each in ranks.together(lambda: notes.get(f"execution-{ranks.local_rank}")) if each]
    started = time.monotonic()
    limit = min(engine.ranks.together(lambda: engine.meter.limit))
    search = _Search(spec, engine, workload, Trials(spec, engine, state, optimizer, limit, workload.ragged), limit)
    execution, parts = search.run(stored.progress.backoff.top if stored else None, lowest(noted) if noted else None)
    engine.meter.settle(parts.total)
    return execution, ProbeResult(
        **execution.model_dump(),
        estimate_bytes=parts.total,
        limit_bytes=limit,
        headroom=spec.settings.headroom,
        longest_sample=workload.longest,
        parts=parts,
        trials=search.trials.count,
        seconds=round(time.monotonic() - started, 3),
    )


@dataclass(frozen=True)
class _Search:
    spec: RunSpec
    engine: Engine
    workload: Workload
    trials: Trials
    limit: int

    def run(self, stored: Execution | None, imposed: Execution | None) -> tuple[Execution, MemoryUse]:
        explicit = self._explicit_budget() if imposed is None else None
        execution = self._first_choice(explicit, stored, imposed)
        sweep = self._sweep(execution)
        if not self._fits_longest(sweep) and self.spec.may_checkpoint and not execution.grad_ckpt:
            log.info("One sample of %d tokens does not fit, so activation checkpointing is on.", self.workload.longest)
            execution = execution.model_copy(update={"grad_ckpt": True})
            sweep = self._sweep(execution)
        if sweep.wanted is None:
            return execution, sweep.parts
        if sweep.fitting is None or not self._fits_longest(sweep):
            raise self._refuse_length(execution)
        if explicit is not None:
            raise self._refuse_budget(execution, sweep.fitting, sweep.wanted)
        if stored is not None:
            log.warning("The run's micro-batches of %d tokens do not fit here, so they shrink.", execution.micro_tokens)
        return execution.model_copy(update={"micro_tokens": sweep.fitting.tokens}), sweep.parts

    def _explicit_budget(self) -> int | None:
        settings = self.spec.settings
        return settings.micro_tokens or (settings.micro_batch and settings.micro_batch * settings.seq_len)

    def _first_choice(self, explicit: int | None, stored: Execution | None, imposed: Execution | None) -> Execution:
        earlier, asked = imposed or stored, self.spec.settings.grad_ckpt
        return Execution(
            micro_tokens=explicit or (earlier.micro_tokens if earlier else self._ample_budget()),
            batching=self._batching(earlier),
            grad_ckpt=bool(earlier and earlier.grad_ckpt) if asked is None else asked,
            loss_chunk=earlier.loss_chunk
            if earlier
            else default_chunk(self.spec.blueprint.embedding_rows, self.engine.ranks.device),
        )

    def _ample_budget(self) -> int:
        tokens = min(AMPLE_BUDGET[self.engine.ranks.device.type], self.workload.most_tokens)
        return max(1, tokens // self.workload.longest) * self.workload.longest

    def _batching(self, earlier: Execution | None) -> Batching:
        asked = self.spec.settings.batching
        if Kernel.FLAT_ATTENTION not in self.engine.network.kernels:
            if asked == "flat":
                log.warning("--batching flat needs Plimsoll's own attention, so this model's batches are padded.")
            return "pad"
        if asked != "auto":
            return asked
        # Plain windows need no padding, and as a rectangle they need no splitting either.
        return earlier.batching if earlier else "flat" if self.workload.ragged else "pad"

    def _sweep(self, execution: Execution) -> Sweep:
        budget, longest = min(execution.micro_tokens, self.workload.most_tokens), self.workload.longest
        shapes = [*lengths_up_to(longest), *budgets_up_to(budget, longest, self.workload.ragged)]
        # The last shape may trade length for tokens, and then proves nothing about full-length samples.
        required = [shape for shape in shapes if shape.length == longest][-1]
        return self.trials.sweep(shapes, required, execution)

    def _fits_longest(self, sweep: Sweep) -> bool:
        return sweep.fitting is not None and sweep.fitting.tokens >= self.workload.longest

    def _refuse_length(self, execution: Execution) -> DoesNotFitError:
        sweep = self._sweep(execution.model_copy(update={"micro_tokens": 1}))
        advice = [f"--seq-len {sweep.fitting.length}"] if sweep.fitting and sweep.wanted else []
        how = "even with" if execution.grad_ckpt else "without"
        what = (
            f"The longest sample, of {self.workload.longest:,} tokens ({self.workload.longest_origin}), "
            f"does not fit in memory {how} activation checkpointing."
        )
        if sweep.fitting and (rows := self.spec.data.rows_over(sweep.fitting.length)):
            what += f" {rows}, which do fit. Remove them, or cut them with --seq-len."
        return self._refusal(what, sweep.wanted or sweep.parts, advice)

    def _refuse_budget(self, execution: Execution, fitting: BatchShape, wanted: MemoryUse) -> DoesNotFitError:
        advice = [f"--micro-tokens {fitting.tokens}", "--micro-tokens auto"]
        if self.spec.settings.micro_batch:
            advice = [f"--micro-batch {max(1, fitting.tokens // self.spec.settings.seq_len)} with a larger --accum"]
        if self.spec.may_checkpoint and not execution.grad_ckpt:
            advice.append("--grad-ckpt")
        return self._refusal(
            f"Micro-batches of {execution.micro_tokens:,} tokens do not fit in memory.", wanted, advice
        )

    def _refusal(self, what: str, parts: MemoryUse, advice: list[str]) -> DoesNotFitError:
        return refusal(
            what,
            parts,
            self.limit,
            self.spec.settings,
            [*advice, *remedies(self.spec, self.engine.ranks, self.engine.meter)],
        )
