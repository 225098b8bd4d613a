"""Choosing how to execute the run, and refusing it before step 1 if no way fits."""

import logging
import math
import time
from dataclasses import dataclass

from plimsoll.checkpoint.state import Execution
from plimsoll.config.settings import Batching, Settings
from plimsoll.engine.footprint import Footprint
from plimsoll.errors import DoesNotFitError
from plimsoll.model.network import Part
from plimsoll.model.ops.layers import default_chunk
from plimsoll.plan.arithmetic import ModelState
from plimsoll.training.probe.forecast import Shape, budgets_up_to, lengths_up_to
from plimsoll.training.probe.trials import Ascent, Trials
from plimsoll.training.probe.verdict import Parts, Verdict
from plimsoll.training.rig import Rig

log = logging.getLogger(__name__)

# The budget beyond which a larger one is no faster. It is a constant, not a timing, so that the same command always
# cuts its steps the same way, and so gives the same bits.
AMPLE_BUDGET = {"cpu": 2048, "cuda": 32768}


@dataclass(frozen=True)
class Demand:
    """What the data will ask of a rank."""

    longest: int
    longest_origin: str
    ragged: bool
    most_tokens: int
    most_samples: int
    vocabulary: int


def probe(
    rig: Rig,
    demand: Demand,
    state: ModelState,
    optimizer: Footprint,
    stored: Execution | None,
    imposed: Execution | None,
) -> tuple[Execution, Verdict]:
    """`stored` is kept while it fits and no flag says otherwise. `imposed`, after a restart, overrides the flags."""
    started = time.monotonic()
    limit = min(rig.ranks.together(lambda: rig.meter.limit))
    # A GPU's memory-efficient attention keeps room for every sample of a batch as if it were the longest.
    samples = demand.most_samples if demand.ragged and Part.VARLEN_KERNEL in rig.engine.objective.route else 0
    search = _Search(rig, demand, Trials(rig, state, optimizer, demand.vocabulary, limit, samples), limit)
    execution, parts = search.run(stored, imposed)
    rig.meter.settle(parts.total)
    return execution, Verdict(
        **execution.model_dump(),
        estimate_bytes=parts.total,
        limit_bytes=limit,
        headroom=rig.settings.headroom,
        longest_sample=demand.longest,
        parts=parts,
        trials=search.trials.count,
        seconds=round(time.monotonic() - started, 3),
    )


def refusal(what: str, parts: Parts, limit: int, settings: Settings, advice: list[str]) -> DoesNotFitError:
    enough = math.ceil(parts.total / (1 - settings.headroom) * 1.02 / 2**20)
    if parts.total <= limit * (1 - settings.headroom):
        what += " A trial ran out of memory below the limit, so something else is using it, or bounds it."
    elif parts.total < limit * 0.97:
        advice = [*advice, f"--headroom {math.floor(98 - 100 * parts.total / limit) / 100:g}"]
    if settings.memory_limit is not None and enough * 2**20 > settings.memory_limit:
        advice = [*advice, f"--memory-limit {enough}MiB"]
    return DoesNotFitError(
        f"{what}\n{parts.table(limit, settings.headroom)}",
        f"Use {', or '.join(advice)}." if advice else "Use a smaller model, or a machine with more memory.",
    )


@dataclass(frozen=True)
class _Search:
    rig: Rig
    demand: Demand
    trials: Trials
    limit: int

    def run(self, stored: Execution | None, imposed: Execution | None) -> tuple[Execution, Parts]:
        explicit = self._explicit_budget() if imposed is None else None
        execution = self._first_choice(explicit, stored, imposed)
        ascent = self._ascend(execution)
        if not self._fits_longest(ascent) and self.rig.may_checkpoint and not execution.grad_ckpt:
            log.info("One sample of %d tokens does not fit, so activation checkpointing is on.", self.demand.longest)
            execution = execution.model_copy(update={"grad_ckpt": True})
            ascent = self._ascend(execution)
        if ascent.wanted is None:
            return execution, ascent.parts
        if ascent.fitting is None or not self._fits_longest(ascent):
            raise self._refuse_length(execution)
        if explicit is not None:
            raise self._refuse_budget(execution, ascent.fitting, ascent.wanted)
        if stored is not None:
            log.warning("The run's budget of %d tokens does not fit here, so it shrinks.", execution.micro_tokens)
        return execution.model_copy(update={"micro_tokens": ascent.fitting.tokens}), ascent.parts

    def _explicit_budget(self) -> int | None:
        settings = self.rig.settings
        return settings.micro_tokens or (settings.micro_batch and settings.micro_batch * settings.seq_len)

    def _first_choice(self, explicit: int | None, stored: Execution | None, imposed: Execution | None) -> Execution:
        earlier, asked = imposed or stored, self.rig.settings.grad_ckpt
        return Execution(
            micro_tokens=explicit or (earlier.micro_tokens if earlier else self._ample_budget()),
            batching=self._batching(earlier),
            grad_ckpt=bool(earlier and earlier.grad_ckpt) if asked is None else asked,
            loss_chunk=earlier.loss_chunk if earlier else default_chunk(self.demand.vocabulary, self.rig.ranks.device),
        )

    def _ample_budget(self) -> int:
        tokens = min(AMPLE_BUDGET[self.rig.ranks.device.type], self.demand.most_tokens)
        return max(1, tokens // self.demand.longest) * self.demand.longest

    def _batching(self, earlier: Execution | None) -> Batching:
        asked = self.rig.settings.batching
        if Part.FLAT_ATTENTION not in self.rig.engine.objective.route:
            if asked == "flat":
                log.warning("--batching flat needs Plimsoll's own attention, so this model's batches are padded.")
            return "pad"
        if asked != "auto":
            return asked
        # Windows of one length need no padding, and as a rectangle they need no splitting either.
        return earlier.batching if earlier else "flat" if self.demand.ragged else "pad"

    def _ascend(self, execution: Execution) -> Ascent:
        budget, longest = min(execution.micro_tokens, self.demand.most_tokens), self.demand.longest
        shapes = [*lengths_up_to(longest), *budgets_up_to(budget, longest, self.demand.ragged)]
        # The last shape may trade length for tokens, and then proves nothing about full-length samples.
        required = [shape for shape in shapes if shape.length == longest][-1]
        return self.trials.ascend(shapes, required, execution)

    def _fits_longest(self, ascent: Ascent) -> bool:
        return ascent.fitting is not None and ascent.fitting.tokens >= self.demand.longest

    def _refuse_length(self, execution: Execution) -> DoesNotFitError:
        ascent = self._ascend(execution.model_copy(update={"micro_tokens": 1}))
        advice = [f"--seq-len {ascent.fitting.length}"] if ascent.fitting and ascent.wanted else []
        how = "even with" if execution.grad_ckpt else "without"
        what = (
            f"The longest sample, of {self.demand.longest:,} tokens ({self.demand.longest_origin}), "
            f"does not fit in memory {how} activation checkpointing."
        )
        return self._refusal(what, ascent.wanted or ascent.parts, advice)

    def _refuse_budget(self, execution: Execution, fitting: Shape, wanted: Parts) -> DoesNotFitError:
        advice = [f"--micro-tokens {fitting.tokens}", "--micro-tokens auto"]
        if self.rig.settings.micro_batch:
            advice = [f"--micro-batch {max(1, fitting.tokens // self.rig.settings.seq_len)} with a larger --accum"]
        if self.rig.may_checkpoint and not execution.grad_ckpt:
            advice.append("--grad-ckpt")
        return self._refusal(
            f"Micro-batches of {execution.micro_tokens:,} tokens do not fit in memory.", wanted, advice
        )

    def _refusal(self, what: str, parts: Parts, advice: list[str]) -> DoesNotFitError:
        return refusal(what, parts, self.limit, self.rig.settings, [*advice, *self.rig.remedies])
