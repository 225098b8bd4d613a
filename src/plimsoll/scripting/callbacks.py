"""The caller of `plimsoll.train`, as its run sees it: the user's callbacks, and the notebook's view."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from plimsoll.console import in_notebook
from plimsoll.errors import InputError
from plimsoll.training.callers import Caller, StepReport

if TYPE_CHECKING:
    from plimsoll.scripting.notebook import NotebookView

Callback = Callable[[dict[str, Any]], object]


def checked_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    for each in callbacks:
        if isinstance(each, type) or not callable(each):
            raise InputError(
                f"`callbacks` has {each!r}, which is not a function.",
                "Give functions that take a step's metrics as a dict, and return True to stop.",
            )
    return callbacks


@contextmanager
def calling_back(callbacks: list[Callback]) -> Iterator[Caller | None]:
    """What a callback has raised is raised at the end, when the run has stopped on a checkpoint."""
    view = None
    if in_notebook():
        # Now, so that the probe counts matplotlib's memory.
        from plimsoll.scripting.notebook import NotebookView

        view = NotebookView()
    caller = _PythonCaller(callbacks, view)
    try:
        yield caller if callbacks or view else None
    except Exception as failure:
        # That there is no such checkpoint matters more.
        if caller.error is not None:
            raise failure from caller.error
        raise
    finally:
        if view is not None:
            view.close()
    if caller.error is not None:
        raise caller.error


class _PythonCaller:
    """It outlasts the workers, which after a restart take their last steps again."""

    def __init__(self, callbacks: list[Callback], view: "NotebookView | None") -> None:
        self._callbacks, self._view = callbacks, view
        self._last_step = 0
        self._is_stopping = False
        self.error: BaseException | None = None

    @property
    def is_notebook(self) -> bool:
        return self._view is not None

    def hear(self, report: StepReport) -> bool:
        if report.metrics is not None and report.step > self._last_step and not self._is_stopping:
            self._last_step = report.step
            try:
                answers = [callback(copy.deepcopy(report.metrics)) for callback in self._callbacks]
                self._is_stopping = any(map(_is_true, answers))
            except BaseException as error:  # Even `sys.exit` must not cost the steps since the last save.
                self.error, self._is_stopping = error, True
        if self._view is not None:
            self._view.update(report)
        return self._is_stopping and report.step >= self._last_step


def _is_true(answer: Any) -> bool:
    """numpy's and torch's too, but not the count that `lambda metrics: file.write(...)` returns."""
    return (answer.item() if getattr(answer, "shape", None) == () else answer) is True
