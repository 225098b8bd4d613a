"""After an OOM: what to give up, when to take it back, and the errors where nothing is left to give up in place."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from plimsoll.checkpoint.state import Backoff, Execution
from plimsoll.data.sampling.steps import Cursor, Resize
from plimsoll.engine.base import Engine
from plimsoll.errors import DoesNotFitError, PlimsollError
from plimsoll.memory.meter import is_oom
from plimsoll.training.memory_use import remedies
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

FIRST_PATIENCE = 16
_SHORTEST_WINDOW = 128


class RestartNeededError(DoesNotFitError):
    """This rank cannot go on, but new workers could, from the last checkpoint. It must leave without a collective."""

    def __init__(self, where: str, smaller: Execution | None = None) -> None:
        flags = "a larger --headroom"
        if smaller is not None:
            flags = f"--micro-tokens {smaller.micro_tokens}" + (" --grad-ckpt" if smaller.grad_ckpt else "")
        super().__init__(
            f"Out of memory in {where}, which cannot be retried without a restart. The last checkpoint is intact.",
            f"Resume with {flags}. Started by `plimsoll train --nproc N`, the workers restart by themselves.",
        )
        self.where = where
        self.smaller = smaller


class DeviceLostError(RestartNeededError):
    """After some errors, such as an illegal address, CUDA refuses all further work in the process."""

    exit_status = PlimsollError.exit_status

    def __init__(self, where: str, reason: str) -> None:
        PlimsollError.__init__(
            self,
            f"The GPU was lost in {where}: {reason}.",
            "Start it with `plimsoll train`, whose restarts go on without the kernel that failed.",
        )
        self.where, self.smaller = where, None


class SampleTooLongError(DoesNotFitError):
    """Raised on all ranks, with the weights and the optimizer as the last whole step left them."""

    length: int


@contextmanager
def restarting_after_an_oom(where: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        raise RestartNeededError(where) from None


def too_long(spec: RunSpec, engine: Engine, length: int, phase: str) -> DoesNotFitError:
    cause = f"Out of memory in {phase}, on a single sample of {length:,} tokens"
    cause += ", even with activation checkpointing." if spec.may_checkpoint else "."
    advice = " or ".join([*remedies(spec, engine.ranks, engine.meter), "more free memory"])
    fix = f"Continue the run with {advice}. A new run would need less with --seq-len {max(2, length // 2)}."
    if not engine.spec.recovers_in_place:
        # The other ranks know nothing of it, so it must not be the error that the trainer answers with a save.
        return DoesNotFitError(cause, fix)
    error = SampleTooLongError(cause, fix)
    error.length = length
    return error


def with_halved_windows(cursor: Cursor, length: int) -> Cursor | None:
    """For --halve-on-oom, when a window of `length` does not fit. `None` if halving cannot help."""
    # What an earlier halving has left longer is a row that stays whole.
    if length <= _SHORTEST_WINDOW or length > cursor.allowed_length(length):
        return None
    event = Resize(kind="halve", step=cursor.step + 1, seq_len=max(_SHORTEST_WINDOW, length // 2))
    log.warning("A window of %d tokens does not fit, so from now on they have at most %d.", length, event.seq_len)
    return cursor.model_copy(update={"events": (*cursor.events, event)})


def lower(execution: Execution, positions: int, samples: int, may_checkpoint: bool) -> Execution | None:
    """What comes after this micro-batch has run out of memory: smaller ones, and then activation checkpointing."""
    if samples > 1:
        return execution.model_copy(update={"micro_tokens": max(1, positions // 2)})
    if may_checkpoint and not execution.grad_ckpt:
        return execution.model_copy(update={"grad_ckpt": True})
    return None


def lowest(executions: Sequence[Execution]) -> Execution:
    return executions[0].model_copy(
        update={
            "micro_tokens": min(execution.micro_tokens for execution in executions),
            "grad_ckpt": any(execution.grad_ckpt for execution in executions),
        }
    )


def next_backoff(backoff: Backoff, ended_on: Execution) -> Backoff:
    """Go up a level after some steps without an OOM. If that ends in one, the next wait is four times as long."""
    if ended_on != backoff.now:
        patience = 4 * backoff.patience if backoff.climbing else max(backoff.patience, FIRST_PATIENCE)
        return Backoff(top=backoff.top, now=ended_on, patience=patience)
    if backoff.now == backoff.top:
        return backoff
    if backoff.quiet_steps + 1 < backoff.patience:
        return backoff.model_copy(update={"quiet_steps": backoff.quiet_steps + 1})
    return Backoff(top=backoff.top, now=_climb(backoff.now, backoff.top), patience=backoff.patience, climbing=True)


def _climb(now: Execution, top: Execution) -> Execution:
    if now.grad_ckpt and not top.grad_ckpt:
        return now.model_copy(update={"grad_ckpt": False})
    return now.model_copy(update={"micro_tokens": min(top.micro_tokens, 2 * now.micro_tokens)})
