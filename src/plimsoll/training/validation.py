"""Validation: a sum over all targets of the held-out samples, so no cut and no number of ranks can change it."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.state import Execution
from plimsoll.data.sampling.growth import Pieces
from plimsoll.data.sampling.steps import Cursor, Step
from plimsoll.data.shards.corpus import Corpus
from plimsoll.training.executor import Executor
from plimsoll.training.rig import Rig

_FORWARD_SHARE_OF_A_STEP = 0.5


@dataclass(frozen=True)
class Validation:
    loss: float
    targets: int
    text_bytes: int
    oom_retries: int

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf

    @property
    def bits_per_byte(self) -> float:
        """Comparable between tokenizers, unlike the other two."""
        return self.loss * self.targets / math.log(2) / self.text_bytes if self.text_bytes else math.nan

    def metrics(self) -> dict[str, float]:
        return {
            "val_loss": self.loss,
            "val_perplexity": self.perplexity,
            "val_bits_per_byte": self.bits_per_byte,
            "val_targets": self.targets,
        }

    def __str__(self) -> str:
        return f"loss {self.loss:.4f}, perplexity {self.perplexity:,.2f}, {self.bits_per_byte:.3f} bits per byte"


class Validator:
    def __init__(
        self, rig: Rig, executor: Executor, corpus: Corpus, tokenizer: PreTrainedTokenizerBase, total_steps: int
    ) -> None:
        self._rig, self._executor, self._corpus, self._tokenizer = rig, executor, corpus, tokenizer
        self._total_steps = total_steps
        self._every = rig.settings.val_every or math.ceil(total_steps / 10)
        self._measured_seconds: float | None = None

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._total_steps

    def expected_seconds(self, step: Step, step_seconds: float) -> float:
        return self._measured_seconds or _FORWARD_SHARE_OF_A_STEP * step_seconds * self._corpus.tokens / step.tokens

    def run(self, execution: Execution, cursor: Cursor) -> Validation:
        """An OOM here shrinks the budget for this validation only: training may well still fit."""
        started = time.monotonic()
        loss, targets, retries = 0.0, 0, 0
        length = cursor.allowed_length(self._corpus.longest)
        corpus = self._corpus if length == self._corpus.longest else Pieces(self._corpus, length)
        for entries in corpus.slabs():
            tally = self._executor.evaluate(self._executor.share(corpus, entries), execution)
            execution, retries = tally.execution, retries + tally.oom_retries
            loss, targets = loss + tally.loss, targets + sum(entry.targets for entry in entries)
        validation = Validation(loss / targets if targets else math.nan, targets, self._text_bytes, retries)
        self._measured_seconds = time.monotonic() - started
        return validation

    @cached_property
    def _text_bytes(self) -> int:
        ranks = self._rig.ranks
        own = (entry for slab in self._corpus.slabs() for entry in slab[ranks.rank :: ranks.world_size])
        texts = (self._tokenizer.decode(self._corpus.read(e).targets.tolist(), skip_special_tokens=True) for e in own)
        return sum(ranks.together(lambda: sum(len(text.encode()) for text in texts)))
