"""Validation: a sum over all targets of the held-out samples, so no cut and no number of ranks can change it."""

import math
import time
from functools import cached_property

from plimsoll.checkpoint.state import TrainState
from plimsoll.console import announce
from plimsoll.data.sampling.batches import StepLoader
from plimsoll.data.sampling.growth import CutWindows
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import Corpus
from plimsoll.engine.base import Engine
from plimsoll.objectives.causal_lm import TextScore, target_bytes
from plimsoll.training.order import CostOrder
from plimsoll.training.spec import RunSpec
from plimsoll.training.step import eval_step

_FORWARD_SHARE_OF_A_STEP = 0.5


class Validator:
    def __init__(self, spec: RunSpec, order: CostOrder, engine: Engine, loader: StepLoader, corpus: Corpus) -> None:
        self._spec, self._engine, self._loader, self._corpus = spec, engine, loader, corpus
        self._order = order
        self._measured_seconds: float | None = None

    def expected_seconds(self, step: Step, step_seconds: float) -> float:
        steps = self._corpus.tokens / max(1, step.tokens)
        return self._measured_seconds or _FORWARD_SHARE_OF_A_STEP * step_seconds * steps

    def run(self, state: TrainState) -> dict[str, float]:
        """Notes the result in `state`, and gives its metrics."""
        started, progress = time.monotonic(), state.progress
        score, retries = self._score(state)
        self._measured_seconds = time.monotonic() - started
        progress.oom_retries += retries
        if math.isfinite(score.loss):
            state.val_loss = progress.val_loss = score.loss
            if progress.best_val_loss is None or score.loss < progress.best_val_loss:
                progress.best_val_loss, progress.best_step = score.loss, state.cursor.step
        announce("Validation", f"step {state.cursor.step:,}: {score}")
        figures = {f"val_{name}": value for name, value in score.figures().items()}
        return figures | {"val_targets": score.targets, "oom_retries": retries}

    def _score(self, state: TrainState) -> tuple[TextScore, int]:
        """And the OOMs on the way. They shrink the micro-batches of this validation only: training may still fit."""
        execution, loss, targets, retries = state.progress.backoff.now, 0.0, 0, 0
        length = state.cursor.allowed_length(self._corpus.longest)
        corpus = self._corpus if length == self._corpus.longest else CutWindows(self._corpus, length)
        for entries in corpus.slabs():
            totals = eval_step(self._spec, self._order, self._engine, self._loader.share(corpus, entries), execution)
            execution, retries = totals.execution, retries + totals.oom_retries
            loss, targets = loss + totals.sums[0], targets + self._spec.objective.divisor(entries)
        return TextScore(loss, targets, self._text_bytes), retries

    @cached_property
    def _text_bytes(self) -> int:
        ranks, corpus = self._engine.ranks, self._corpus
        own = (entry for slab in corpus.slabs() for entry in slab[ranks.rank :: ranks.world_size])
        return sum(ranks.together(lambda: sum(target_bytes(corpus.read(each), self._spec.tokenizer) for each in own)))
