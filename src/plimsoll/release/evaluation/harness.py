"""lm-eval's tasks, run one at a time on a model that is loaded once."""

import math
import random
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.errors import InputError
from plimsoll.release.evaluation.results import Score
from plimsoll.release.evaluation.task_files import declaration, files_of, is_task_file
from plimsoll.release.loading import muting
from plimsoll.release.options import EvaluationOptions
from plimsoll.storage.files import sha256_of

# Those of lm-eval's own command, so that the figures can be compared with published ones.
_PYTHON_SEED, _OTHER_SEED = 0, 1234


class TaskIndex:
    """The tasks that there are. Reading the thousands that come with lm-eval is slow, so it waits until one is run."""

    def __init__(self, include_path: str | None) -> None:
        self._folder = include_path and Path(include_path).expanduser()
        if self._folder and not self._folder.is_dir():
            raise InputError(f"--include-path {include_path} is not a folder.", "Give one file to --tasks itself.")
        self.local = TaskManager(include_path=self._folder, include_defaults=False)

    @cached_property
    def whole(self) -> TaskManager:
        return TaskManager(include_path=self._folder)


class HarnessTask:
    def __init__(self, given: str, index: TaskIndex, tokenizer: PreTrainedTokenizerBase, options: EvaluationOptions):
        self._index, self._tokenizer, self._options = index, tokenizer, options
        local = index.local.task_index
        if is_task_file(given):
            path = Path(given).expanduser()
            self._spec, definitions = str(path), [path]
            self.name, self._has_members = declaration(path)
        else:
            self._spec = self.name = given
            self._has_members = given not in index.local.all_subtasks
            definitions = [] if self._has_members else [local[given].yaml_path]
        if self._has_members and (is_task_file(given) or given in local):
            definitions += [entry.yaml_path for entry in local.values() if entry.yaml_path]
        hashes = sorted(sha256_of(file) for definition in definitions for file in files_of(definition))
        self.conditions = {
            "content_sha": fingerprint_of(hashes) if hashes else None,
            **options.model_dump(include={"seq_len", "num_fewshot", "chat"}),
        }

    def measure(self, model: PreTrainedModel, batch_size: int, limit: int | None) -> list[Score]:
        """Not through `simple_evaluate`, which also runs git and pip on every call, to describe the machine."""
        random.seed(_PYTHON_SEED)
        np.random.seed(_OTHER_SEED)
        torch.manual_seed(_OTHER_SEED)
        report = lm_eval.evaluate(
            self._wrapped(model, batch_size),
            self._loaded(),
            limit=limit,
            log_samples=False,
            apply_chat_template=self._options.chat,
            fewshot_as_multiturn=True,
        )
        return [score for task in report["results"] for score in _scores(report, task)]

    def _loaded(self) -> Any:
        # A name that is not a local task's may be one of lm-eval's, and so may a group's members.
        manager = self._index.whole if self._has_members else self._index.local
        if not is_task_file(self._spec) and self._spec not in manager.task_index:
            close = get_close_matches(self._spec, manager.all_tasks, n=3)
            fix = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them."
            raise InputError(f"lm-eval has no task called {self._spec!r}.", fix)
        loaded = manager.load([self._spec])
        for task in loaded["tasks"].values():
            if getattr(task, "UNSAFE_CODE", False):
                fix = "To allow that, run `lm-eval` itself on what `plimsoll export` writes."
                raise InputError("The task would run code that the model writes.", fix)
            own, asked = task.get_config("num_fewshot"), self._options.num_fewshot
            # A task that says 0 itself cannot take examples.
            task.set_config(key="num_fewshot", value=(own or 0) if asked is None or own == 0 else asked)
            task.set_fewshot_seed(seed=_OTHER_SEED)
        return loaded

    def _wrapped(self, model: PreTrainedModel, batch_size: int) -> HFLM:
        # It warns twice of being given a model and not a name.
        with muting(HFLM.__module__):
            length = self._options.seq_len
            return HFLM(model, backend="causal", tokenizer=self._tokenizer, batch_size=batch_size, max_length=length)


def _scores(report: dict[str, Any], task: str) -> Iterator[Score]:
    figures = report["results"][task]
    for key, value in figures.items():
        metric, comma, answer_filter = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            yield Score(
                task=task,
                metric=metric if answer_filter == "none" else f"{metric} ({answer_filter})",
                value=_finite(value),
                stderr=_finite(figures.get(f"{metric}_stderr,{answer_filter}")),
                shots=report["n-shot"].get(task),
                examples=figures.get("sample_len"),
            )


def _finite(value: object) -> float | None:
    return float(value) if isinstance(value, int | float | np.number) and math.isfinite(value) else None
