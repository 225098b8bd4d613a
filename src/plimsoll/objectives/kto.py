"""KTO, on replies that are each labelled as good or bad.

Its baseline is how much likelier than the reference the model finds replies to the wrong prompts. TRL takes that over
a micro-batch. Here it is the mean over a whole step, which is measured before the step's first gradient.
"""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from plimsoll.checkpoint.log_probs import LogProbs, key_of
from plimsoll.data.reading.rows import IGNORE
from plimsoll.data.shards.corpus import Corpus, Entry, Numbers, Sample, fingerprint_of, joined
from plimsoll.objectives.base import Measure
from plimsoll.objectives.replies import ROUNDING, OfReplies, Replies

# Rows with one prompt often stand together. After this many, any other reply will do.
_MOST_PASSED_OVER = 64


class Kto(OfReplies):
    sides, n_sums = 1, 7

    def __init__(self, beta: float, weights: tuple[float, float], reference: LogProbs, seq_len: int) -> None:
        super().__init__(reference)
        self._beta, self._weights, self._log_probs, self._seq_len = beta, weights, reference, seq_len
        self._mismatches: dict[str, Mismatches] = {}
        self._baseline = 0.0

    def referred_to(self, corpus: Corpus, entries: Sequence[Entry]) -> list[tuple[Corpus, Sequence[Entry]]]:
        return [(corpus, entries), self._mismatched(corpus, entries)]

    def prepare(self, corpus: Corpus, entries: Sequence[Entry], measure: Measure) -> None:
        mismatches, entries = self._mismatched(corpus, entries)
        measured, keys = measure(mismatches, entries), [key_of(mismatches.read(entry)) for entry in entries]
        self._baseline = max(0.0, statistics.fmean(measured[key] - self._log_probs[key] for key in keys))

    def judge(self, sides: Sequence[Replies]) -> Sequence[Tensor]:
        (replies,) = sides
        good, bad = replies.is_good, 1 - replies.is_good
        lead = (good - bad) * (replies.log_ratio - self._baseline)
        loss = (good * self._weights[0] + bad * self._weights[1]) * torch.sigmoid(-self._beta * lead)
        is_right, reward = lead > -2 * ROUNDING * replies.log_prob, self._beta * replies.log_ratio
        return loss, is_right, good, good * reward, bad * reward, good * replies.log_prob, bad * replies.log_prob

    def metrics(self, sums: Sequence[float], divisor: int) -> dict[str, float]:
        """A step may have rows of one label only, and then has no figures for the other."""
        loss, right, good, good_reward, bad_reward, good_log_prob, bad_log_prob = sums
        rows, good, bad = divisor or math.nan, good or math.nan, divisor - good or math.nan
        return {
            "loss": loss / rows,
            "reward_accuracy": right / rows,
            "reward_chosen": good_reward / good,
            "reward_rejected": bad_reward / bad,
            "logp_chosen": good_log_prob / good,
            "logp_rejected": bad_log_prob / bad,
            "reward_margin": good_reward / good - bad_reward / bad,
        }

    def _mismatched(self, corpus: Corpus, entries: Sequence[Entry]) -> tuple[Corpus, list[Entry]]:
        mismatches = self._mismatches.setdefault(corpus.fingerprint, Mismatches(corpus, self._seq_len))
        return mismatches, mismatches.standing_for(entries)


class Mismatches(Corpus):
    """Each row's prompt, with the reply of the nearest earlier row that has another. The last precedes the first."""

    packed = False

    def __init__(self, rows: Corpus, seq_len: int) -> None:
        # Its neighbours are those of the files, however often a row is seen.
        self._seen, self._rows, self.size, self.longest = rows, rows.basis, rows.size, seq_len
        self.fingerprint = fingerprint_of(rows.fingerprint, "mismatches", seq_len)

    def standing_for(self, entries: Sequence[Entry]) -> list[Entry]:
        return [self.read(entry).entry(entry.number) for entry in entries]

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return self.standing_for(self._seen.entries(positions))

    def read(self, entry: Entry) -> Sample:
        place = int(self._in_file_order[0].searchsorted(self._seen.number_in_basis(entry.number)))
        prompt, reply = self._halves(place)
        for back in range(1, min(self._rows.size, _MOST_PASSED_OVER)):
            other_prompt, reply = self._halves(place - back)
            if not np.array_equal(prompt.tokens, other_prompt.tokens):
                break
        return joined([prompt, reply]).part(0, self.longest)

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths().sum())

    @cached_property
    def _in_file_order(self) -> tuple[Numbers, Numbers]:
        """The rows' numbers, and their positions."""
        numbers = np.fromiter((entry.number for slab in self._rows.slabs() for entry in slab), np.int64)
        return np.sort(numbers), numbers.argsort()

    def _halves(self, place: int) -> tuple[Sample, Sample]:
        row = self._rows.read(*self._rows.entries([int(self._in_file_order[1][place])]))
        start = 1 + int(np.argmax(row.labels[1:] != IGNORE))
        return row.part(0, start), row.part(start, len(row))
