"""`trial.json`: what the model made of a fixed text when it was saved. Every export has to make the same of it.

The text is Plimsoll's own, so a trial shows nothing that the weights do not, and may go wherever they go.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.checkpoint.plain_loading import log_probabilities
from plimsoll.model.configs import position_limit
from plimsoll.model.towers import placeholder_ids
from plimsoll.storage.files import Frozen, Record
from plimsoll.store.layout import TRIAL

TEXT = (
    "A ship may carry 1,876 tons: that's café cargo.\nNo more! The line on her hull shows how deep she may lie, in "
    "summer and in winter, in fresh water and in salt. Who painted it there, and why? Ask the captain when she is back."
)
_TEXT_TOKENS, _MARKED_TOKENS = 47, 16
_LIKELIEST, _MOST_MARKERS = 5, 16

FP32_ROUNDING = 2.0**-17
"""More than one rounding of fp32, since another processor or kernel adds up long sums in another order."""
_TIMES_THE_NOISE = 8
"""The noise is of one rounding in each layer, and mixed precision has several. Over five times it has been seen."""
_UNMOVED_SHARE = 0.25
"""Of the positions, under a router. A wrong weight moves them all."""
_NEGLIGIBLE = 1e-3
"""In nats. transformers starts added rows with a little noise, which no precision explains."""


def rounding_of(dtype: torch.dtype) -> float:
    return max(FP32_ROUNDING, torch.finfo(dtype).eps)


@dataclass(frozen=True)
class TrialInput:
    """The start of the text, and then the markers between its words: their rows are those that go wrong alone."""

    text_tokens: list[int]
    markers: list[int]
    limit: int | None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, added: Collection[str] = ()) -> Self:
        """Of many markers, those come first that the run may have trained."""
        # A wrapper puts something else in a placeholder's place before its text tower sees it.
        template, limit, placeholders = str(tokenizer.chat_template), position_limit(config), placeholder_ids(config)
        vocabulary = {token: index for token, index in tokenizer.get_added_vocab().items() if index not in placeholders}
        ranked = sorted(
            vocabulary, key=lambda each: (each != tokenizer.eos_token, each not in template, each not in added)
        )
        markers = [vocabulary[token] for token in ranked[:_MOST_MARKERS]]
        return cls(tokenizer(TEXT, verbose=False).input_ids[:_TEXT_TOKENS], markers, limit and limit - 1)

    @property
    def tokens(self) -> list[int]:
        marked = chain.from_iterable(zip(cycle(self.markers), self.text_tokens[1:]))
        return [*self.text_tokens, *islice(marked, max(_MARKED_TOKENS, 2 * len(self.markers)))][: self.limit]


class Position(Frozen):
    token: int
    candidates: list[int] = Field(min_length=1)
    """For the next token: the likeliest, and then the markers."""
    logits: list[float]


class TextTrial(Record):
    text: str = TEXT
    text_tokens: int = Field(ge=1)
    """How many of the positions are the start of `text`."""
    markers: list[int] = Field(default_factory=list)
    positions: list[Position] = Field(min_length=1)
    is_normalised: bool = True
    """The logits are log-probabilities. A `release.json` of format 1 has bare ones."""
    rounding: float = Field(default=FP32_ROUNDING, gt=0, lt=1)
    """Relative, and of the coarsest precision so far: that of training, or of an export."""
    quantization: dict[str, Any] | None = None
    """How training rounded an adapter's base: a `BitsAndBytesConfig`, or the parameters that were `rounded`."""
    has_router: bool = False
    """A rounding may send a token to another expert, which moves that position by far more than the rounding."""

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if len({len(row) for each in self.positions for row in (each.candidates, each.logits)}) > 1:
            raise ValueError("its rows differ in length")
        return self

    @classmethod
    def of(cls, given: TrialInput, logits: Tensor, rounding: float, quantization: dict[str, Any] | None) -> Self | None:
        """From the logits after each of the tokens. `None` if they are not finite."""
        scores, tokens = log_probabilities(logits), given.tokens
        if scores.isnan().any():
            return None
        likeliest = scores.topk(min(_LIKELIEST, scores.shape[1])).indices
        candidates = torch.cat([likeliest, torch.tensor(given.markers, dtype=torch.long).expand(len(tokens), -1)], 1)
        rows = zip(
            tokens, candidates.tolist(), scores.gather(1, candidates).double().round(decimals=6).tolist(), strict=True
        )
        return cls(
            text_tokens=min(len(given.text_tokens), len(tokens)),
            markers=given.markers,
            positions=[Position(token=token, candidates=ids, logits=values) for token, ids, values in rows],
            rounding=rounding,
            quantization=quantization,
        )

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        return cls.read(folder / TRIAL) if (folder / TRIAL).exists() else None

    @property
    def tokens(self) -> list[int]:
        return [position.token for position in self.positions]

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    def rounded(self, rounding: float) -> Self:
        return self.model_copy(update={"rounding": max(self.rounding, rounding)})

    def deviation(self, actual: Any, noise: np.ndarray, rows: slice = slice(None)) -> "Deviation":
        """The worst of any part, for the log-probabilities of those `rows`. `noise` is what rounding does to each."""
        recorded = np.array([position.logits for position in self.positions])
        errors = np.full_like(recorded, np.nan)
        errors[rows] = np.nan_to_num(np.array(actual, dtype=float) - recorded[rows], nan=np.inf)
        if not self.is_normalised:
            errors -= errors[:, :1]
        deviations = []
        for name, part in self._parts():
            if (known := ~np.isnan(errors[part])).any():
                allowed = _NEGLIGIBLE + _TIMES_THE_NOISE * max(noise[part].mean(), noise.mean())
                sizes = np.abs(errors[part][known])
                size = np.quantile(sizes, _UNMOVED_SHARE) if self.has_router else sizes.mean()
                deviations.append(Deviation(name, float(size), float(allowed)))
        return max(deviations, key=lambda each: each.size / each.allowed)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """Each is judged alone, or one wrong row of the embeddings would be lost in the mean."""
        yield "on the text", np.s_[: self.text_tokens]
        yield "after special tokens", np.s_[self.text_tokens :]
        for column, marker in enumerate(self.markers, start=-len(self.markers)):
            yield f"of token {marker}", np.s_[:, column]


@dataclass(frozen=True)
class Deviation:
    """The mean distance of some log-probabilities from the recorded ones."""

    part: str
    size: float
    allowed: float

    @property
    def is_rounding(self) -> bool:
        return self.size <= self.allowed

    def __str__(self) -> str:
        if self.is_rounding:
            return f"log-probabilities agree to {self.size:.2g}, where rounding alone allows {self.allowed:.2g}"
        return f"log-probabilities {self.part} are off by {self.size:.2g}, and rounding explains {self.allowed:.2g}"


def noise_in(findings: dict[str, Sequence[Any]]) -> np.ndarray:
    """Measured on the model itself, since one model amplifies a rounding a hundred times as much as another."""
    noise: np.ndarray = np.nan_to_num(np.abs(np.array(findings["jittered"]) - np.array(findings["exact"])))
    return noise
