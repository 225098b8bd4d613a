"""How well a model predicts held-out text."""

import math
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from plimsoll.data.shards.corpus import Sample

_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class TextScore:
    """What validation and `plimsoll eval` both report."""

    total: float
    targets: int
    text_bytes: int

    @property
    def loss(self) -> float:
        return self.total / self.targets if self.targets else math.nan

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < _LARGEST_EXPONENT else math.inf

    @property
    def bits_per_byte(self) -> float:
        """Comparable between tokenizers, unlike the other two."""
        return self.total / math.log(2) / self.text_bytes if self.text_bytes else math.nan

    def figures(self) -> dict[str, float]:
        return {"loss": self.loss, "perplexity": self.perplexity, "bits_per_byte": self.bits_per_byte}

    def __str__(self) -> str:
        return f"loss {self.loss:.4f}, perplexity {self.perplexity:,.2f}, {self.bits_per_byte:.3f} bits per byte"


def target_bytes(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> int:
    return len(tokenizer.decode(sample.targets.tolist(), skip_special_tokens=True).encode())
