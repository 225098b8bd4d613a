"""Running this rank's share of some samples, through whatever OOMs it meets, and agreeing on the total."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from plimsoll.checkpoint.state import Execution
from plimsoll.config.units import counted
from plimsoll.data.batch import Batch, collate, filler
from plimsoll.data.corpus import Corpus
from plimsoll.data.cut import cut, deal, positions
from plimsoll.data.sample import Entry
from plimsoll.errors import DoesNotFitError
from plimsoll.memory.oom import is_oom
from plimsoll.training.console import EVERY_RANK
from plimsoll.training.ladder import descend, lowest
from plimsoll.training.recovery import RestartNeededError, remedies
from plimsoll.training.rig import Rig

log = logging.getLogger(__name__)

Work = Callable[[Batch, int, bool], torch.Tensor]
"""Gives the summed loss of a micro-batch, from it, its number, and whether it is real or only keeps step."""


class SampleTooLongError(DoesNotFitError):
    """Raised on all ranks, with the weights and the optimizer as the last whole step left them."""

    length: int


@dataclass
class Tally:
    execution: Execution
    loss: float = 0.0
    padding: int = 0
    micro_batches: int = 0
    oom_retries: int = 0
    digests: dict[int, bytes] = field(default_factory=dict)
    """Of the samples that were really read, by their numbers."""
    unfit_length: int | None = None


class Executor:
    def __init__(self, rig: Rig, budget_cap: int) -> None:
        self._rig, self._ranks, self._engine = rig, rig.ranks, rig.engine
        self._budget_cap = budget_cap
        self._in_flight: Sequence[Entry] = ()

    def run(self, corpus: Corpus, entries: Sequence[Entry], execution: Execution, work: Work, phase: str) -> Tally:
        share = deal(entries, self._ranks.world_size, self._rig.cost)[self._ranks.rank]
        tallies = self._ranks.gather(self._run_share(corpus, share, execution, work, phase))
        if unfit := [tally.unfit_length for tally in tallies if tally.unfit_length is not None]:
            raise self._too_long(max(unfit), phase)
        digests = {number: digest for tally in tallies for number, digest in tally.digests.items()}
        assert sum(len(tally.digests) for tally in tallies) == len(digests) == len(entries), "a sample was lost"
        return Tally(
            execution=lowest([tally.execution for tally in tallies]),
            loss=sum(tally.loss for tally in tallies),
            padding=sum(tally.padding for tally in tallies),
            micro_batches=sum(tally.micro_batches for tally in tallies),
            oom_retries=sum(tally.oom_retries for tally in tallies),
            digests=digests,
        )

    def _run_share(self, corpus: Corpus, share: list[Entry], execution: Execution, work: Work, phase: str) -> Tally:
        retries = 0
        while (tally := self._attempt(corpus, share, execution, work)) is None:
            samples, size = len(self._in_flight), positions(self._in_flight, execution.batching)
            smaller = descend(execution, size, samples, self._rig.may_checkpoint)
            where = f"{phase}, on {counted(samples, 'sample')} in {size:,} positions"
            if not self._engine.recovers_in_place:
                raise (
                    self._too_long(size, phase, agreed=False) if smaller is None else RestartNeededError(where, smaller)
                )
            # A backward that failed halfway has added to some gradients and not to others, so all of them go.
            self._engine.drop_gradients()
            self._rig.meter.release(thoroughly=True)
            if smaller is None:
                return Tally(execution, unfit_length=size)
            change = "activation checkpointing" if samples == 1 else f"a budget of {smaller.micro_tokens:,} tokens"
            log.warning("Out of memory in %s. Redoing this rank's share with %s.", where, change, extra=EVERY_RANK)
            execution, retries = smaller, retries + 1
        tally.oom_retries = retries
        return tally

    def _attempt(self, corpus: Corpus, share: list[Entry], execution: Execution, work: Work) -> Tally | None:
        """`None` after an OOM. Returning is what frees the memory: the traceback holds every frame's tensors."""
        self._rig.apply(execution)
        pieces = cut(share, min(execution.micro_tokens, self._budget_cap), execution.batching)
        rounds = len(pieces) if self._engine.recovers_in_place else max(self._ranks.gather(len(pieces)))
        tally = Tally(execution, micro_batches=len(pieces))
        try:
            # Summed on the device, which is then asked for a value once in a step, not once in a micro-batch.
            losses = [self._run_piece(corpus, piece, number, work, tally) for number, piece in enumerate(pieces)]
            for number in range(len(pieces), rounds):
                self._in_flight = pieces[0] if pieces else [Entry(-1, 2, 1)]
                work(filler(self._ranks.device), number, False)
            tally.loss = sum(torch.stack(losses).tolist()) if losses else 0.0
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            return None
        return tally

    def _run_piece(self, corpus: Corpus, piece: list[Entry], number: int, work: Work, tally: Tally) -> torch.Tensor:
        self._in_flight = piece
        samples = [corpus.read(entry) for entry in piece]
        tally.digests |= {entry.number: sample.digest() for entry, sample in zip(piece, samples, strict=True)}
        tally.padding += positions(piece, tally.execution.batching) - sum(entry.length for entry in piece)
        return work(collate(samples, tally.execution.batching, self._ranks.device), number, True)

    def _too_long(self, length: int, phase: str, agreed: bool = True) -> DoesNotFitError:
        advice = remedies(self._rig.settings, self._ranks.world_size, self._ranks.device.type == "cuda")
        error = SampleTooLongError(
            f"Out of memory in {phase}, on a single sample of {length:,} tokens"
            + (", even with activation checkpointing." if self._rig.may_checkpoint else "."),
            f"Continue the run with {' or '.join([*advice, 'more free memory'])}. "
            f"A new run would need less with --seq-len {max(2, length // 2)}.",
        )
        error.length = length
        return error if agreed else DoesNotFitError(error.cause, error.fix)
