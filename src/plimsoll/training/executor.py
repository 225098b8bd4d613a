"""Running this rank's share of some samples, through whatever OOMs it meets, and agreeing on the total."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from plimsoll.checkpoint.state import Execution
from plimsoll.config.units import counted
from plimsoll.console import EVERY_RANK
from plimsoll.data.sampling.batches import Batch, deal, filler, positions
from plimsoll.data.shards.corpus import Corpus, Entry
from plimsoll.errors import DoesNotFitError
from plimsoll.memory.meter import is_oom
from plimsoll.training.ladder import descend, lowest
from plimsoll.training.recovery import RestartNeededError
from plimsoll.training.rig import Rig
from plimsoll.training.share import Share

log = logging.getLogger(__name__)

Work = Callable[[Batch, int, int], torch.Tensor | None]
"""Runs a micro-batch, given its number and how many are real. Any beyond those only keep step with other ranks."""


class SampleTooLongError(DoesNotFitError):
    """Raised on all ranks, with the weights and the optimizer as the last whole step left them."""

    length: int


@dataclass
class Tally:
    execution: Execution
    loss: float = 0.0
    """In validation. In training the engine sums it, on the device."""
    padding: int = 0
    micro_batches: int = 0
    oom_retries: int = 0
    digests: dict[int, bytes] = field(default_factory=dict)
    """Of the samples that were really read, by their numbers."""
    unfit_length: int | None = None
    spoiled: bool = False
    """This rank ran out of memory after it had sent some gradients, which are now mixed into every rank's."""


class Executor:
    def __init__(self, rig: Rig, budget_cap: int) -> None:
        self._rig, self._ranks, self._engine = rig, rig.ranks, rig.engine
        self._budget_cap = budget_cap
        self._in_flight: Sequence[Entry] = ()

    def share(self, corpus: Corpus, entries: Sequence[Entry]) -> Share:
        own = deal(entries, self._ranks.world_size, self._rig.cost)[self._ranks.rank]
        return Share(corpus, own, len(entries), self._budget_cap)

    def train(self, share: Share, execution: Execution, backward: Work, phase: str) -> Tally:
        retries = 0
        while True:
            own = self._run_share(share, execution, backward, phase)
            # Before any rank waits for another, each has sent all that it owes, whatever became of its share.
            self._engine.send_gradients()
            total = self._agree(own, share, phase)
            execution, retries = own.execution, retries + total.oom_retries
            if not total.spoiled:
                return replace(total, oom_retries=retries)
            self._engine.drop_gradients()

    def evaluate(self, share: Share, execution: Execution) -> Tally:
        own = self._run_share(share, execution, lambda batch, *_: self._engine.evaluate(batch), "validation")
        return self._agree(own, share, "validation")

    def _agree(self, own: Tally, share: Share, phase: str) -> Tally:
        tallies = self._ranks.gather(own)
        if unfit := [tally.unfit_length for tally in tallies if tally.unfit_length is not None]:
            if self._engine.has_sent_gradients:
                self._engine.drop_gradients()
            raise self._too_long(max(unfit), phase)
        total = Tally(
            execution=lowest([tally.execution for tally in tallies]),
            loss=sum(tally.loss for tally in tallies),
            padding=sum(tally.padding for tally in tallies),
            micro_batches=sum(tally.micro_batches for tally in tallies),
            oom_retries=sum(tally.oom_retries for tally in tallies),
            digests={number: digest for tally in tallies for number, digest in tally.digests.items()},
            spoiled=any(tally.spoiled for tally in tallies),
        )
        read = sum(len(tally.digests) for tally in tallies)
        assert total.spoiled or read == len(total.digests) == share.samples_on_all_ranks, "a sample was lost"
        return total

    def _run_share(self, share: Share, execution: Execution, work: Work, phase: str) -> Tally:
        retries = 0
        while (tally := self._attempt(share, execution, work)) is None:
            samples, size = len(self._in_flight), positions(self._in_flight, execution.batching)
            smaller = descend(execution, size, samples, self._rig.may_checkpoint)
            where = f"{phase}, on {counted(samples, 'sample')} in {size:,} positions"
            if not self._engine.recovers_in_place:
                raise (
                    self._too_long(size, phase, agreed=False) if smaller is None else RestartNeededError(where, smaller)
                )
            spoiled = self._engine.has_sent_gradients
            if not spoiled:
                # A backward that failed halfway has added to some gradients and not to others, so all of them go.
                self._engine.drop_gradients()
            self._rig.meter.release(thoroughly=True)
            if smaller is None:
                return Tally(execution, unfit_length=size)
            change = "activation checkpointing" if samples == 1 else f"a budget of {smaller.micro_tokens:,} tokens"
            log.warning("Out of memory in %s. Redoing this rank's share with %s.", where, change, extra=EVERY_RANK)
            execution, retries = smaller, retries + 1
            if spoiled:
                return Tally(execution, oom_retries=retries, spoiled=True)
        tally.oom_retries = retries
        return tally

    def _attempt(self, share: Share, execution: Execution, work: Work) -> Tally | None:
        """`None` after an OOM. Returning is what frees the memory: the traceback holds every frame's tensors."""
        self._rig.apply(execution)
        pieces, device = share.cut(execution), self._ranks.device
        rounds = len(pieces) if self._engine.recovers_in_place else max(self._ranks.gather(len(pieces)))
        tally, losses = Tally(execution, micro_batches=len(pieces)), []
        try:
            for number, piece in enumerate(pieces):
                self._in_flight = piece.entries
                batch, digests = piece.load()
                tally.digests |= digests
                tally.padding += piece.padding
                losses.append(work(batch.to(device), number, len(pieces)))
            for number in range(len(pieces), rounds):
                self._in_flight = pieces[0].entries if pieces else [Entry(-1, 2, 1)]
                work(filler().to(device), number, len(pieces))
            if given := [loss for loss in losses if loss is not None]:
                tally.loss = sum(torch.stack(given).tolist())
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            return None
        return tally

    def _too_long(self, length: int, phase: str, agreed: bool = True) -> DoesNotFitError:
        advice = self._rig.remedies
        error = SampleTooLongError(
            f"Out of memory in {phase}, on a single sample of {length:,} tokens"
            + (", even with activation checkpointing." if self._rig.may_checkpoint else "."),
            f"Continue the run with {' or '.join([*advice, 'more free memory'])}. "
            f"A new run would need less with --seq-len {max(2, length // 2)}.",
        )
        error.length = length
        return error if agreed else DoesNotFitError(error.cause, error.fix)
