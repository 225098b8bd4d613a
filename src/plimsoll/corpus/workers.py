"""A job run on every core, whose results come back in order however long each takes."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, Self, TypeVar

from plimsoll.errors import DoesNotFitError, PlimsollError

TaskT = TypeVar("TaskT")
ResultT = TypeVar("ResultT")

_TASKS_AHEAD_PER_WORKER = 3

_job: Callable[[Any], Any]
"""Set in a worker only."""


class Workers(Generic[TaskT, ResultT]):
    """Forked, so that they share the job's tokenizer and tables, and import nothing again."""

    def __init__(self, job: Callable[[TaskT], ResultT], count: int | None) -> None:
        self._count = count or len(os.sched_getaffinity(0))
        self._pool = ProcessPoolExecutor(self._count, multiprocessing.get_context("fork"), _become_worker, (job,))

    def __enter__(self) -> Self:
        # A collection, here or in a worker, would walk all that they share, and so make a private copy of it.
        gc.freeze()
        # The first task forks them all, which should happen before a reader starts threads of its own.
        self._pool.submit(int).result()
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        gc.unfreeze()

    def map(self, tasks: Iterable[TaskT]) -> Generator[tuple[TaskT, ResultT]]:
        try:
            for task, future in self._submitted(tasks):
                yield task, future.result()
        except BrokenProcessPool:
            raise DoesNotFitError(
                "A worker process was killed, most likely for lack of memory.",
                "Run the same command again with fewer --workers.",
            ) from None

    def _submitted(self, tasks: Iterable[TaskT]) -> Generator[tuple[TaskT, Future[ResultT]]]:
        ahead: deque[tuple[TaskT, Future[ResultT]]] = deque()
        try:
            for task in tasks:
                ahead.append((task, self._pool.submit(_work, task)))
                if len(ahead) > _TASKS_AHEAD_PER_WORKER * self._count:
                    yield ahead.popleft()
        except PlimsollError:
            # It waits its turn. Whether the caller gets that far must not depend on how many workers read ahead.
            yield from ahead
            raise
        yield from ahead


def _become_worker(job: Callable[[Any], Any]) -> None:
    global _job
    _job = job
    # The tokenizer's own threads did not survive the fork, and the other cores have workers of their own.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(task: Any) -> Any:
    return _job(task)
