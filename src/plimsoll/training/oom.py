"""After an OOM: what to give up, when to take it back, and the errors where nothing is left to give up in place."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from plimsoll.checkpoint.state import Backoff
from plimsoll.data.sampling.steps import Cursor, Resize
from plimsoll.errors import DoesNotFitError, PlimsollError
from plimsoll.memory.execution import Execution
from plimsoll.memory.meter import is_oom
from plimsoll.training.measures import measures_in_words, restrictions
from plimsoll.training.order import CostOrder

log = logging.getLogger(__name__)

FIRST_PATIENCE = 16
_SHORTEST_WINDOW = 128


class RestartNeededError(DoesNotFitError):
    """This rank cannot go on, but new workers could, from the last checkpoint. It must leave without a collective."""

    def __init__(self, where: str, smaller: Execution | None = None, flags: str = "a larger --headroom") -> None:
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


class OtherPlacementError(Exception):
    """Raised on all ranks, after an OOM that only another engine can cure. The launch starts over with it."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution


@contextmanager
def restarting_after_an_oom(where: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        raise RestartNeededError(where) from None


def restart_after(order: CostOrder, where: str, smaller: Execution | None, length: int) -> RestartNeededError:
    """For an engine whose ranks cannot agree after an OOM. With nothing to give up, it is still worth one more try."""
    if smaller is None:
        error, final = RestartNeededError(where), too_long(order, length, where.partition(",")[0])
        error.cause, error.fix = final.cause, final.fix
        return error
    flags = [f"--micro-tokens {smaller.micro_tokens}"] + ["--grad-ckpt"] * (smaller.recomputation.blocks > 0)
    return RestartNeededError(where, smaller, " ".join(flags + ["--offload"] * smaller.placement.offload))


def too_long(order: CostOrder, length: int, phase: str) -> SampleTooLongError:
    lowest = measures_in_words(order, order.rungs[-1])
    cause = f"Out of memory in {phase}, on a single sample of {length:,} tokens" + f", even with {lowest}" * bool(
        lowest
    )
    advice = " or ".join([*(each.flags for each in restrictions(order)), "more free memory"])
    fix = f"Continue the run with {advice}. A new run would need less with --seq-len {max(2, length // 2)}."
    error = SampleTooLongError(f"{cause}.", fix)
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


def next_backoff(order: CostOrder, backoff: Backoff, ended_on: Execution) -> Backoff:
    """Go up a level after some steps without an OOM. If that ends in one, the next wait is four times as long."""
    if ended_on != backoff.now:
        patience = 4 * backoff.patience if backoff.climbing else max(backoff.patience, FIRST_PATIENCE)
        return backoff.model_copy(update={"now": ended_on, "quiet_steps": 0, "patience": patience, "climbing": False})
    if backoff.now == backoff.top:
        return backoff
    if backoff.quiet_steps + 1 < backoff.patience:
        return backoff.model_copy(update={"quiet_steps": backoff.quiet_steps + 1})
    higher = order.higher(backoff.now, backoff.top)
    return backoff.model_copy(update={"now": higher, "quiet_steps": 0, "climbing": True})
