"""The doctor's rules and the report, around a start: advice before step 1, and a diagnosis and a page at the end."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plimsoll.config.settings import Settings
from plimsoll.console import announce
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import DivergedError, PlimsollError, first_line
from plimsoll.plan.doctor.configs import config_of_run
from plimsoll.plan.doctor.diagnosis import diagnose, remedy
from plimsoll.plan.doctor.logs import Symptoms
from plimsoll.report.history import History
from plimsoll.store.layout import METRICS
from plimsoll.training.recovery import RestartNeededError
from plimsoll.training.trackers import load_trackers

log = logging.getLogger(__name__)


def advise(settings: Settings) -> None:
    """Warnings only: whoever asks for a high rate may know why."""
    diagnosis = diagnose(config_of_run(settings.model_dump(mode="json"), {}), Symptoms())
    for note in diagnosis.notes:
        if note.is_warning:
            log.warning("%s", note.text)


@contextmanager
def reviewing(settings: Settings, out: Path, ranks: Ranks) -> Iterator[None]:
    if ranks.is_lead:
        advise(settings)
        load_trackers(settings.report_to)
    try:
        yield
    except DivergedError:
        # All ranks raise this one together. The others wait, because torchrun ends the lead when one of them leaves.
        ranks.on_lead(lambda: _look_back(out, has_failed=True))
        raise
    except PlimsollError as error:
        if ranks.is_lead and not isinstance(error, RestartNeededError):
            _look_back(out, has_failed=True)
        raise
    if ranks.is_lead and not settings.probe_only:
        _look_back(out, has_failed=False)


def _look_back(out: Path, has_failed: bool) -> None:
    try:
        if not ((out / METRICS).exists() and (out / METRICS).stat().st_size):
            return
        for finding in History.read(out).diagnose().findings if has_failed else []:
            log.warning("%s: %s; %s. Try %s", finding.code, finding.evidence, finding.arithmetic, remedy(finding))
        _write_page(out)
    except Exception as error:  # The run's outcome stands, whatever becomes of its report.
        log.warning("The report was not written: %s", first_line(error))


def _write_page(out: Path) -> None:
    # Imported late, so that matplotlib takes no memory from training.
    from plimsoll.report.page import write_report

    announce("Report", write_report([out]))
