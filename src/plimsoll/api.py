"""Plimsoll's Python interface. Each function imports its job late, so that a mistake is reported before torch loads."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plimsoll.config.given_rows import TAKING_ROWS, name_of_rows, names_rows
from plimsoll.config.parsing import canonical_name, load_settings
from plimsoll.config.settings import Settings
from plimsoll.console import printing_notes
from plimsoll.errors import InputError
from plimsoll.launch.launcher import launch, ranks_to_launch
from plimsoll.libraries import quieten_libraries
from plimsoll.memory.malloc import prefer_huge_pages
from plimsoll.release.options import EvaluationOptions, ExportOptions, GenerationOptions
from plimsoll.scripting.callbacks import calling_back, checked_callbacks
from plimsoll.scripting.keywords import keywords_of, keywords_of_training, options_from, taking
from plimsoll.scripting.rows import stored, with_names, with_rows_apart
from plimsoll.training.callers import Caller
from plimsoll.training.notes import Notes
from plimsoll.training.result import TrainResult

if TYPE_CHECKING:
    from plimsoll.preflight.preview import Preview


@taking(keywords_of_training())
def train(
    config: str | PathLike[str] | None = None,
    *,
    callbacks: Iterable[Callable[[dict[str, Any]], object]] = (),
    **settings: object,
) -> TrainResult:
    """Train a model, or continue the run that is in `out`. An expected failure raises a `PlimsollError`.

    The keywords are the flags of `plimsoll train`. One that is left out gets a default that suits the job, or on a
    resume the run's own. `data` and `val_data` also take rows: a list of dicts or texts, a Dataset or a DataFrame.

    Args:
        config: A file of settings, in TOML, YAML or JSON. The keywords override it.
        callbacks: Functions that get each step's metrics, in this process. Returning True stops on a checkpoint.
    """
    functions, given = checked_callbacks(callbacks), _settings(config, settings)
    with calling_back(functions) as caller:
        return start(given, caller)


@taking(keywords_of_training())
def preview(
    config: str | PathLike[str] | None = None, *, samples: int = 3, rows: int = 10_000, **settings: object
) -> Preview:
    """Print samples as the model will see them, and return them. It takes the settings of `train`.

    Args:
        config: A file of settings, in TOML, YAML or JSON. The keywords override it.
        samples: How many rows to show.
        rows: The most rows to measure.
    """
    if not (isinstance(samples, int) and isinstance(rows, int) and samples >= 0 and rows >= 1):
        raise InputError(
            "`samples` and `rows` count rows.", "Give whole numbers, from 0 and from 1. Rows go in `data`."
        )
    given = _settings(config, settings)
    quieten_libraries()
    from plimsoll.preflight.showing import show_preview

    return show_preview(given, samples, rows)


@taking(keywords_of(GenerationOptions))
def generate(
    run: str | PathLike[str],
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    trust_remote_code: bool = False,
    **keywords: object,
) -> str:
    """The model's continuation of a prompt, which is formatted as in training. Each call loads the model.

    Args:
        run: What `train` returned, a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo.
        prompt: A text, or the messages of a conversation, each a dict with a `role` and a `content`.
        trust_remote_code: Run Python code that comes with the model.
    """
    where, options = _path("run", run), options_from(keywords, GenerationOptions, "generate")
    if not (isinstance(prompt, str) or (isinstance(prompt, Sequence) and all(isinstance(m, Mapping) for m in prompt))):
        raise InputError("`prompt` is neither a text nor a list of messages.", "For several texts, call once for each.")
    quieten_libraries()
    from plimsoll.release import generation

    pieces: list[str] = []
    asked = prompt if isinstance(prompt, str) else [dict(message) for message in prompt]
    generation.generate(where, asked, options, pieces.append, trust_remote_code)
    return "".join(pieces)


@taking(keywords_of(EvaluationOptions))
def evaluate(
    run: str | PathLike[str], *, trust_remote_code: bool = False, **keywords: object
) -> dict[str, dict[str, float | None]]:
    """Run lm-eval's tasks, and measure perplexity on `data`, which may be rows. Gives each task's metrics by name.

    Args:
        run: What `train` returned, a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo.
        trust_remote_code: Run Python code that comes with the model.
    """
    where, given = _path("run", run), keywords | {"data": with_rows_apart("data", keywords.get("data"))}
    options = options_from(with_names(given, stored), EvaluationOptions, "evaluate")
    quieten_libraries()
    from plimsoll.release.evaluation import runner
    from plimsoll.release.generation import release_gpu_memory

    with printing_notes():
        results = runner.evaluate(where, options, trust_remote_code)
    release_gpu_memory()
    scores: dict[str, dict[str, float | None]] = {}
    seen = Counter[str]()
    for result in results:
        for task, own in itertools.groupby(result.scores, lambda score: score.task):
            name = "data" if names_rows(task) else task
            seen[name] += 1
            scores[name if seen[name] == 1 else f"{name} ({seen[name]})"] = {score.metric: score.value for score in own}
    return scores


@taking(keywords_of(ExportOptions))
def export(run: str | PathLike[str], out: str | PathLike[str], **keywords: object) -> Path:
    """Write a model as a transformers folder, or as GGUF, and check it. Gives its path.

    Args:
        run: What `train` returned, a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo.
        out: A new folder, or a file called NAME.gguf.
    """
    where, path = _path("run", run), Path(_path("out", out)).expanduser()
    options = options_from(keywords, ExportOptions, "export")
    gguf_type = options.gguf_type_for(path)
    quieten_libraries()
    from plimsoll.release.export import export_folder, export_gguf

    with printing_notes():
        if gguf_type:
            export_gguf(where, path, gguf_type, options)
        else:
            export_folder(where, path, options)
    return path


def start(settings: Settings, caller: Caller | None = None) -> TrainResult:
    started = time.monotonic()
    prefer_huge_pages()
    if nproc := ranks_to_launch(settings):
        return launch(settings, nproc, started, caller)
    quieten_libraries()
    from plimsoll.preflight.dry_run import dry_run
    from plimsoll.training.job import run_training

    notes = Notes()
    notes.put("started", started)
    notes.caller = caller
    return dry_run(settings) if settings.dry_run else run_training(settings, notes)


def _settings(config: object, keywords: Mapping[str, object]) -> Settings:
    if not isinstance(config, str | PathLike | None):
        raise InputError(
            f"`config` is the path of a file, and not a {type(config).__name__}.",
            "Give the settings as keywords: plimsoll.train(**settings). Rows go in `data`.",
        )
    path = None if config is None else os.fspath(config)
    of_data = {key: name for key in keywords if (name := canonical_name(key)) in TAKING_ROWS}
    given = {**keywords, **{key: with_rows_apart(name, keywords[key]) for key, name in of_data.items()}}
    # The settings are checked before any row is written, and say where.
    unwritten = load_settings(path, with_names(given, lambda rows: name_of_rows(rows.setting, "0" * 64)))
    return load_settings(path, with_names(given, partial(stored, cache=unwritten.cache_dir)))


def _path(name: str, value: object) -> str:
    if not isinstance(value, str | PathLike):
        raise InputError(f"`{name}` is a path, and not a {type(value).__name__}.", "Give a text or a pathlib.Path.")
    return str(os.fspath(value))
