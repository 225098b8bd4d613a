"""Next-token prediction, and its score on held-out text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.state import Progress
from plimsoll.config.settings import Batching
from plimsoll.data.sampling.batches import Batch, collate
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import Entry, Sample
from plimsoll.model.network import Kernel, Network
from plimsoll.objectives.base import Objective, Scored

_LARGEST_EXPONENT = 700


class CausalLm(Objective):
    """The mean cross-entropy of a step's targets."""

    n_sums = 1

    def divisor(self, entries: Sequence[Entry]) -> int:
        return sum(entry.targets for entry in entries)

    def collate(self, samples: Sequence[Sample], batching: Batching) -> Batch:
        return collate(samples, batching)

    def begin_step(self, step: Step, progress: Progress) -> None:
        """It needs nothing."""

    def score(self, network: Network, batch: Batch, factor: float | None) -> Scored:
        loss = self.loss(network, batch, factor)
        return Scored(loss, loss.detach()[None])

    def end_step(self, sums: Sequence[float], divisor: int, progress: Progress) -> dict[str, float]:
        return {"loss": sums[0] / divisor if divisor else math.nan}

    def loss(self, network: Network, batch: Batch, factor: float | None) -> Tensor:
        """The sum over the micro-batch."""
        if network.fused_head is not None and Kernel.FUSED_LOSS in network.kernels:
            fused: Tensor = network.fused_head(
                network.target_states(batch), batch.target_ids, network.loss_chunk, factor
            )
            return fused
        # From the logits, not from `labels`: not every model shifts those, and each averages them its own way.
        return functional.cross_entropy(network.target_logits(batch).float(), batch.target_ids, reduction="sum")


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
