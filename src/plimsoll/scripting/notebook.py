"""A run in a notebook: a progress bar and the report's loss chart, which update in place. They need no widgets."""

import html
import logging
import time
from collections.abc import Callable
from typing import Any

from plimsoll.errors import first_line
from plimsoll.report.charts import CHARTS, COLOURS, PlottedRun, draw, summarise
from plimsoll.report.history import History
from plimsoll.training.callers import StepReport

log = logging.getLogger(__name__)

_SHARE_OF_THE_TIME = 0.02
"""The most that redrawing each of the two may take, since the run waits for it."""


class _Output:
    def __init__(self, render: Callable[[StepReport], dict[str, str]], seconds_between: float) -> None:
        self._render, self._seconds_between = render, seconds_between
        self._handle: Any = None
        self._due = 0.0
        self._shown: StepReport | None = None

    def show(self, report: StepReport, is_last: bool) -> None:
        if report is self._shown or not (is_last or time.monotonic() >= self._due):
            return
        started, content = time.monotonic(), self._render(report)
        if self._handle is None:
            from IPython.display import DisplayHandle  # Every notebook has it, and Plimsoll does not need it elsewhere.

            self._handle = DisplayHandle()
            self._handle.display(content, raw=True)
        else:
            self._handle.update(content, raw=True)
        self._shown = report
        self._due = started + max(self._seconds_between, (time.monotonic() - started) / _SHARE_OF_THE_TIME)


class NotebookView:
    def __init__(self) -> None:
        self._bar, self._chart = _Output(_bar, 0.2), _Output(_chart, 2.0)
        self._last: StepReport | None = None
        self._is_off = False

    def update(self, report: StepReport, is_last: bool = False) -> None:
        if self._is_off:
            return
        self._last, is_last = report, is_last or report.step == report.total_steps
        try:
            self._bar.show(report, is_last or report.metrics is None)
            if report.metrics is not None:
                self._chart.show(report, is_last)
        except Exception as error:  # The run stands, whatever becomes of its picture.
            self._is_off = True
            log.warning("The progress is no longer shown, and metrics.jsonl has every step: %s", first_line(error))

    def close(self) -> None:
        """Leave the cell with the step at which the run has ended."""
        if self._last is not None:
            self.update(self._last, is_last=True)


def _bar(report: StepReport) -> dict[str, str]:
    text = f"step {report.step:,}/{report.total_steps:,}  {report.status}".rstrip()
    bar = f'<progress value="{report.step}" max="{report.total_steps}" style="width: 18em"></progress>'
    return {"text/plain": text, "text/html": f'{bar} <span style="white-space: pre-wrap">{html.escape(text)}</span>'}


def _chart(report: StepReport) -> dict[str, str]:
    """From the run's own files, so that it has the earlier launches too, and follows a restart or a rollback."""
    history = History.read(report.out)
    run = PlottedRun(report.out, COLOURS[0], history, summarise(history.metrics()))
    title = "Loss by step" + ", with validation as circles" * bool(run.metrics.series["val_loss"].buckets)
    loss = next(chart for chart in CHARTS if chart.series == "loss")
    svg = draw(loss, [run]).replace("<svg", '<svg style="max-width: 100%; height: auto"', 1)
    return {"text/plain": title, "text/html": f"<div>{title}</div>{svg}"}
