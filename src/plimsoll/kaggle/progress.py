"""How far a job has got, and for a training run how that is read from its store."""

import json
import logging
import math
import statistics
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plimsoll.checkpoint import state
from plimsoll.checkpoint.summary import exported_from
from plimsoll.config.resolve import model_name, resumed_settings
from plimsoll.config.settings import LENGTHS, Settings
from plimsoll.config.units import format_duration
from plimsoll.kaggle.cargo import INPUTS
from plimsoll.plan.arithmetic import n_steps
from plimsoll.plan.sessions import Work
from plimsoll.storage.files import DamageError
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Stored

log = logging.getLogger(__name__)

# Few enough to forget an earlier machine, and enough to include the odd validation or save.
_STEPS_TIMED = 200


@dataclass(frozen=True)
class Progress:
    is_complete: bool = False
    step: int = 0
    total_steps: int | None = None
    step_seconds: float | None = None
    cadence: int | None = None
    """Steps between pushes. `None` where they go by the clock."""
    clock_seconds: float = math.inf
    """Between the pushes that go by the clock, as all saves are pushed unless there is --push-every-steps."""

    @property
    def work(self) -> Work | None:
        """What the planner needs, once it is known."""
        if self.total_steps is None or not self.step_seconds:
            return None
        return Work(self.step, self.total_steps, self.step_seconds, self.cadence or 1)

    def __str__(self) -> str:
        if self.is_complete:
            return f"complete, at step {self.step:,}" if self.step else "complete"
        if (work := self.work) is None:
            return f"step {self.step:,}" if self.step else "nothing is stored yet"
        left = format_duration(max(0, work.total_steps - work.step) * work.step_seconds)
        return f"step {work.step:,} of {work.total_steps:,}; {work.step_seconds:.3g} s a step, so {left} to train"


def before_first_step(settings: Settings) -> Progress:
    clock = math.inf if settings.push_every_steps else settings.save_every_sec
    return Progress(total_steps=_estimated_steps(settings), cadence=_cadence(settings), clock_seconds=clock)


def read_progress(store: Store[Any], given: Settings) -> Progress:
    """Raises if the store cannot be read, or holds another run than `given` describes."""
    for candidate in store.catalogue().candidates():
        try:
            return _at_checkpoint(store, store.stored(candidate.reference), given)
        except DamageError as error:
            log.warning("The plan passes over %s/%s: %s.", store.name, candidate.reference.path, error)
    # Whether a run with no intact checkpoint may start afresh is for the trainer to say.
    return before_first_step(given)


def _at_checkpoint(store: Store[Any], checkpoint: Stored, given: Settings) -> Progress:
    manifest = checkpoint.manifest
    with tempfile.TemporaryDirectory() as folder:

        def fetch(name: str) -> Path:
            store.copy(f"{checkpoint.path}/{name}", manifest.files[name], Path(folder, name))
            return Path(folder, name)

        stored = state.StoredSettings.read(fetch("settings.json")).settings
        progress = state.Progress.read(fetch("progress.json"))
        seconds = _recent_step_seconds(store, checkpoint, Path(folder, "segment"))
    # The number of ranks only matters to a first start.
    settings, changes = resumed_settings(_as_if_not_carried(given, stored), stored, world_size=1)
    found = replace(before_first_step(settings), step=manifest.step, step_seconds=seconds)
    total = found.total_steps if any(change.name in LENGTHS for change in changes) else progress.total_steps
    # A session that died after its last checkpoint still owes `final/`.
    is_complete = manifest.step == total and exported_from(store) == checkpoint.manifest_sha256
    return replace(found, total_steps=total, is_complete=is_complete)


def _as_if_not_carried(given: Settings, stored: Mapping[str, Any]) -> Settings:
    """Only a session has the folder that a model is carried to. Anywhere else, its name has to do."""
    model, earlier = given.model or "", stored.get("model") or ""
    is_carried = model.startswith(f"{INPUTS}/") and model_name(model) == model_name(earlier)
    return given.model_copy(update={"model": earlier}) if is_carried else given


def _recent_step_seconds(store: Store[Any], checkpoint: Stored, scratch: Path) -> float | None:
    seconds: list[float] = []
    # Lost metrics are no reason to pass over good weights.
    with suppress(DamageError):
        for path, entry in reversed(checkpoint.manifest.metrics.items()):
            if len(seconds) < _STEPS_TIMED:
                store.copy(path, entry, scratch)
                seconds[:0] = [json.loads(line)["seconds"] for line in scratch.read_bytes().splitlines()]
    return statistics.fmean(seconds[-_STEPS_TIMED:]) if seconds else None


def _estimated_steps(settings: Settings) -> int | None:
    """Exact for packed text. Only the trainer, which has the data, can count epochs."""
    step_tokens = settings.batch_tokens or (settings.batch_size or 0) * settings.seq_len
    by_tokens = n_steps(settings.tokens, step_tokens) if settings.tokens and step_tokens else None
    return min(filter(None, [settings.max_steps, by_tokens]), default=None)


def _cadence(settings: Settings) -> int | None:
    return settings.push_every_steps or settings.save_every_steps
