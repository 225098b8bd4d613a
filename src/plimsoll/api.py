"""Plimsoll's Python interface."""

import os
import time
from pathlib import Path

from plimsoll.config.parsing import load_settings
from plimsoll.config.settings import Settings
from plimsoll.errors import InputError
from plimsoll.launch.launcher import launch, ranks_to_launch
from plimsoll.libraries import quieten_libraries
from plimsoll.memory.malloc import prefer_huge_pages
from plimsoll.training.notes import Notes
from plimsoll.training.result import TrainResult


def train(config: str | Path | None = None, **settings: object) -> TrainResult:
    """Train a model, or continue the run that is in `out`.

    The keywords are the flags of `plimsoll train`, with `_` for `-`. They override the file `config`.
    An expected failure raises a `PlimsollError`.
    """
    if not isinstance(config, str | os.PathLike | None):
        raise InputError(
            f"`config` is the path of a file, and not a {type(config).__name__}.",
            "Give the settings as keywords: plimsoll.train(**settings).",
        )
    return start(load_settings(config, settings))


def start(settings: Settings) -> TrainResult:
    started = time.monotonic()
    prefer_huge_pages()
    if nproc := ranks_to_launch(settings):
        return launch(settings, nproc, started)
    quieten_libraries()
    # Imported late, so that a mistake in the settings is reported before torch has loaded.
    from plimsoll.preflight.dry_run import dry_run
    from plimsoll.training.job import run_training

    notes = Notes()
    notes.put("started", started)
    return dry_run(settings) if settings.dry_run else run_training(settings, notes)
