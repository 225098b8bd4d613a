"""Making the next step's micro-batches on another thread, while the device works on this one.

It only ever saves time. A step is a function of the cursor, so what was made for another cursor, as after a rollback,
is dropped, and whatever failed on the thread is done again where its error can be raised on all ranks.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from plimsoll.checkpoint.state import Execution
from plimsoll.data.sampling.steps import Cursor, Feed, Step
from plimsoll.training.executor import Executor
from plimsoll.training.share import Share


class Prefetcher:
    def __init__(self, feed: Feed, executor: Executor, device: torch.device) -> None:
        self._feed, self._executor, self._on_gpu = feed, executor, device.type == "cuda"
        # A new thread would pin memory through the first GPU, and so open a context there.
        set_device = (lambda: torch.cuda.set_device(device)) if self._on_gpu else None
        self._thread = ThreadPoolExecutor(1, "plimsoll-prefetch", set_device)
        self._requested: tuple[Cursor, Future[tuple[Step, Share]]] | None = None
        self._ready: tuple[Step, Share] | None = None

    def prepare_after(self, cursor: Cursor, execution: Execution) -> None:
        self._requested = cursor, self._thread.submit(self._prepare, self._feed.alone(), cursor, execution)

    def after(self, cursor: Cursor) -> Step:
        """All ranks call this together."""
        requested, self._requested, self._ready = self._requested, None, None
        if requested is None or requested[0] != cursor or requested[1].exception() is not None:
            return self._feed.after(cursor)
        self._ready = requested[1].result()
        return self._ready[0]

    def share_of(self, step: Step) -> Share:
        is_ready = self._ready is not None and self._ready[0] is step
        return self._ready[1] if self._ready and is_ready else self._executor.share(step.corpus, step.entries)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, feed: Feed, cursor: Cursor, execution: Execution) -> tuple[Step, Share]:
        step = feed.after(cursor)
        share = self._executor.share(step.corpus, step.entries)
        share.prepare(execution, pinned=self._on_gpu)
        return step, share
