"""Validation: a sum over all held-out samples, so no cut and no number of ranks can change it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from plimsoll.checkpoint.state import TrainState
from plimsoll.console import announce
from plimsoll.data.sampling.batches import StepLoader
from plimsoll.data.sampling.growth import CutWindows
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import Corpus, Entry
from plimsoll.engine.base import Engine
from plimsoll.objectives.text_score import TextScore, target_bytes
from plimsoll.training.order import CostOrder
from plimsoll.training.spec import RunSpec
from plimsoll.training.step import Forwards

_FORWARD_SHARE_OF_A_STEP = 0.5
_MICRO_BATCHES_BETWEEN_CHECKS = 4
_SHOWN = {
    "loss": "loss {:.4f}",
    "kl": "KL {:.4f}",
    "perplexity": "perplexity {:,.2f}",
    "bits_per_byte": "{:.3f} bits per byte",
    "accuracy": "accuracy {:.1%}",
    "reward_accuracy": "reward accuracy {:.1%}",
    "reward_margin": "margin {:.3f}",
}


class _GivenUpError(Exception):
    pass


class Validator:
    def __init__(self, spec: RunSpec, order: CostOrder, engine: Engine, loader: StepLoader, corpus: Corpus) -> None:
        self._spec, self._engine, self._loader, self._corpus = spec, engine, loader, corpus
        self._order = order
        self._measured_seconds: float | None = None

    def expected_seconds(self, step: Step, step_seconds: float) -> float:
        steps = self._corpus.tokens / max(1, step.tokens)
        return self._measured_seconds or _FORWARD_SHARE_OF_A_STEP * step_seconds * steps

    def run(self, state: TrainState) -> dict[str, float]:
        """Notes the result in `state`, and gives its metrics. If it raises, `state` says that it is still owed."""
        started, progress = time.monotonic(), state.progress
        forwards, progress.owes_validation = self._forwards(state), True
        figures = self._figures(forwards, state)
        progress.owes_validation = False
        self._measured_seconds = time.monotonic() - started
        progress.oom_retries += forwards.oom_retries
        progress.validations_since_best += 1
        if math.isfinite(loss := figures["loss"]):
            state.val_loss = progress.val_loss = loss
            progress.val_reward_accuracy = figures.get("reward_accuracy")
            if progress.best_val_loss is None or loss < progress.best_val_loss:
                progress.best_val_loss, progress.best_step = loss, state.cursor.step
                progress.validations_since_best = 0
        return _announced(state.cursor.step, figures, forwards)

    def baseline(self, state: TrainState, must_end: Callable[[float], bool]) -> dict[str, float] | None:
        """Before step 1, and with no trace in the run. `must_end` is told now and then how many seconds are to come."""
        started, forwards, parts = time.monotonic(), self._forwards(state), self._engine.network.fp32_parts
        in_fp32 = parts.names
        try:
            figures = self._figures(forwards, state, must_end)
        except _GivenUpError:
            return None
        finally:
            if parts.names != in_fp32:
                # What these samples needed in fp32 would change how the first steps round.
                parts.keep(in_fp32)
        self._measured_seconds = time.monotonic() - started
        return _announced(0, figures, forwards)

    def _forwards(self, state: TrainState) -> Forwards:
        """Their OOMs shrink the micro-batches of this validation only: training may still fit."""
        return Forwards(self._spec, self._order, self._engine, self._loader, state.progress.backoff.now, "validation")

    def _figures(
        self, forwards: Forwards, state: TrainState, must_end: Callable[[float], bool] | None = None
    ) -> dict[str, float]:
        objective, length = self._spec.objective, state.cursor.allowed_length(self._corpus.longest)
        sources = self._spec.data.validation_by_source
        corpora = {
            name: corpus if length == corpus.longest else CutWindows(corpus, length)
            for name, corpus in (sources or {"": self._corpus}).items()
        }
        sums, divisors, targets = {name: np.zeros(objective.n_sums) for name in corpora}, Counter[str](), 0
        for name, entries in self._pieces(forwards, corpora, must_end):
            sums[name] += forwards.sums(corpora[name], entries)
            divisors[name] += objective.divisor(entries)
            targets += sum(each.targets for each in entries)
        text = objective.text_loss(total := np.sum(list(sums.values()), axis=0).tolist())
        of_text = {} if text is None else TextScore(text, targets, self._text_bytes).figures()
        of_sources = {
            f"loss/{name}": objective.metrics(sums[name].tolist(), divisors[name])["loss"] for name in sources
        }
        return of_text | objective.metrics(total, divisors.total()) | {"targets": targets} | of_sources

    def _pieces(
        self, forwards: Forwards, corpora: dict[str, Corpus], must_end: Callable[[float], bool] | None
    ) -> Iterator[tuple[str, list[Entry]]]:
        """Slabs, or if it may have to end early, a few micro-batches for each rank."""
        started, done, size = time.monotonic(), 0, sum(corpus.size for corpus in corpora.values())
        for name, slab in ((name, slab) for name, corpus in corpora.items() for slab in corpus.slabs()):
            # KTO's loss depends on what is prepared together, so that is always a slab.
            self._spec.objective.prepare(corpora[name], slab, forwards.log_probs)
            tokens = _MICRO_BATCHES_BETWEEN_CHECKS * forwards.execution.micro_tokens
            per_rank = math.ceil(len(slab) * tokens / sum(entry.length for entry in slab)) if must_end else len(slab)
            while slab:
                if must_end and must_end((time.monotonic() - started) * (size / done - 1) if done else 0.0):
                    raise _GivenUpError
                piece = slab[: per_rank * self._engine.ranks.world_size]
                yield name, piece
                done, slab = done + len(piece), slab[len(piece) :]

    @cached_property
    def _text_bytes(self) -> int:
        ranks, corpus = self._engine.ranks, self._corpus
        own = (entry for slab in corpus.slabs() for entry in slab[ranks.rank :: ranks.world_size])
        return sum(ranks.together(lambda: sum(target_bytes(corpus.read(each), self._spec.tokenizer) for each in own)))


def _announced(step: int, figures: dict[str, float], forwards: Forwards) -> dict[str, float]:
    words = ", ".join(form.format(figures[name]) for name, form in _SHOWN.items() if name in figures)
    announce("Validation", f"step {step:,}: {words}")
    if of_sources := [f"{name.removeprefix('loss/')} {loss:.4f}" for name, loss in figures.items() if "/" in name]:
        announce("", f"loss by source: {', '.join(of_sources)}")
    return {f"val_{name}": value for name, value in figures.items()} | {"oom_retries": forwards.oom_retries}
