"""What a run's folder or Hub repo tells of the run, without its tensors."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import AliasPath, Field, ValidationError

from plimsoll.config.documents import FlatConfig
from plimsoll.config.settings import UTF8
from plimsoll.errors import CheckpointError, InputError
from plimsoll.plan.doctor.configs import config_of_run
from plimsoll.plan.doctor.diagnosis import Diagnosis, diagnose
from plimsoll.plan.doctor.symptoms import gather, read_log
from plimsoll.storage.files import DamageError, Record
from plimsoll.store.base import Store
from plimsoll.store.layout import EVENTS, PROBE, SETTINGS
from plimsoll.store.runs import open_store

log = logging.getLogger(__name__)


class Event(Record):
    event: str
    step: int
    settings: dict[str, Any] | None = None
    total_steps: int | None = None
    parameters: int | None = None
    world_size: int | None = None
    precision: str | None = None
    gpu: str | None = None
    engine: str | None = Field(None, validation_alias=AliasPath("execution", "placement", "engine"))
    """The one that ran, which `auto` does not tell."""
    figures: dict[str, Any] = Field(default_factory=dict)
    """A validation's."""
    prompt: str = ""
    reply: str = ""
    is_cut: bool = False


class MemoryEstimate(Record):
    estimate_bytes: int
    limit_bytes: int


class _StoredSettings(Record):
    """The checkpoint's own record would load numpy, which `plimsoll doctor` does without."""

    settings: dict[str, Any]


@dataclass(frozen=True)
class History:
    store: Store[Any]
    events: list[Event]
    start: Event
    """That of the latest launch, with the settings that the run has now."""
    probe: MemoryEstimate | None
    """That of the latest launch."""

    @classmethod
    def read(cls, where: str | Path) -> Self:
        store = open_store(where)
        with _explaining_damage(store):
            events = _events(store.read(EVENTS) or b"")
            start = next((each for each in reversed(events) if each.event == "start"), Event(event="start", step=0))
            if start.settings is None:
                start = start.model_copy(update={"settings": _checkpointed_settings(store)})
            return cls(store, events or _events_from_checkpoints(store), start, _probe(store))

    def metric_lines(self) -> Iterator[str]:
        with _explaining_damage(self.store):
            yield from (line.decode(errors="replace") for line in self.store.metric_lines())

    def steps_of(self, kind: str) -> list[int]:
        return [each.step for each in self.events if each.event == kind]

    def baseline(self) -> list[dict[str, Any]]:
        """The validation before step 1, if there was one, in the form of a step's metrics."""
        found = [each for each in self.events if each.event == "validation" and each.step == 0]
        return [{"step": each.step, **each.figures} for each in found[-1:]]

    def metrics(self) -> Iterator[dict[str, Any]]:
        """The baseline's, and each step's."""
        yield from self.baseline()
        yield from parse_rows(self.metric_lines())

    def diagnose(
        self, further: FlatConfig | None = None, log_file: Path | None = None, encoding: str = UTF8
    ) -> Diagnosis:
        start = self.start
        if start.settings is None:
            raise InputError(
                f"{self.store.name} holds no run that has begun, so its settings are not known.",
                "Give the run's --out. For any other run, give its config file, and what it printed as --log.",
            )
        billions = start.parameters and start.parameters / 1e9
        machine = {"gpu_name": start.gpu, "world_size": start.world_size, "params_billions": billions}
        settings = start.settings | ({"precision": start.precision} if start.precision else {})
        config = config_of_run(settings, machine | (further or {}))
        step = config.facts.audit_step
        return diagnose(config, read_log(log_file, step, encoding) if log_file else gather(self.metric_lines(), step))


def parse_rows(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """The lines that are whole. A run that is going on, or was killed, may end in half of one."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row


@contextmanager
def _explaining_damage(store: Store[Any]) -> Iterator[None]:
    try:
        yield
    except (DamageError, OSError) as error:
        raise CheckpointError(
            f"Cannot read the run in {store.name}: {error}.", "`plimsoll checkpoints` tells what is intact."
        ) from None


def _events(content: bytes) -> list[Event]:
    events: list[Event] = []
    for row in parse_rows(content.decode(errors="replace").splitlines()):
        try:
            figures = {name: value for name, value in row.items() if name.startswith("val_")}
            event = Event.model_validate(row | {"figures": figures})
        except ValidationError:
            continue
        # What came before a launch from step 0 belongs to another run. The baseline does not: a run may resume there.
        if event.event == "start" and event.step == 0:
            events = [each for each in events if each.step == 0 and each.event in ("validation", "sample")]
        events.append(event)
    return events


def _events_from_checkpoints(store: Store[Any]) -> list[Event]:
    catalogue = store.catalogue()
    return [Event(event="checkpoint", step=each.manifest.step) for each in catalogue.of_run(catalogue.run_id())]


def _checkpointed_settings(store: Store[Any]) -> dict[str, Any] | None:
    for candidate in store.catalogue().candidates():
        if content := store.read(f"{candidate.reference.path}/{SETTINGS}"):
            return _StoredSettings.parse(content, SETTINGS).settings
    return None


def _probe(store: Store[Any]) -> MemoryEstimate | None:
    try:
        return MemoryEstimate.parse(content, PROBE) if (content := store.read(PROBE)) else None
    except DamageError as error:
        log.warning("%s: %s, so the memory limit is not known.", store.name, error)
        return None
