"""The load of a mixture's experts, and the loss that evens it out.

transformers' loss is experts x sum(share x probability). An expert's share is how often a token is sent to it, and its
probability is what the router gives it, each as a mean over all tokens and layers. As a product of two means, it would
depend on the cut. Only the probabilities have a gradient, and with the shares of the step before it is a sum over
tokens.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from plimsoll.checkpoint.log_probs import LogProbs
from plimsoll.checkpoint.state import Progress
from plimsoll.config.settings import Settings
from plimsoll.data.sampling.batches import Batch, RankShare, to_device
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import Corpus, Entry
from plimsoll.errors import InputError
from plimsoll.model.mixtures import balance_coefficient, has_experts, mixtures_of
from plimsoll.model.network import Network
from plimsoll.model.routing import Routes
from plimsoll.objectives.base import Measure, Objective, Scored

log = logging.getLogger(__name__)


def with_balance_weight(settings: Settings, given: Settings, model: PreTrainedModel, is_resumed: bool) -> Settings:
    """A mixture's run stores its weight. One that was stored with none balanced only if its config said so."""
    coefficient, mixtures = balance_coefficient(model), mixtures_of(model)
    if not has_experts(model):
        lack = "The model has no experts"
    elif coefficient is None:
        lack = f"{model.config.model_type} defines no balancing loss"
    elif not mixtures:
        lack = f"The routers of {model.config.model_type} are of a kind that Plimsoll cannot balance"
        if settings.balance_weight is None:
            log.warning("%s, so this run has no balancing loss.", lack)
    else:
        trains = any(parameter.requires_grad for each in mixtures for parameter in each.router.parameters())
        lack = "" if trains else "The routers are frozen"
    if lack and given.balance_weight:
        raise InputError(f"{lack}, so --balance-weight can have no effect.", "Drop --balance-weight.")
    if not mixtures or settings.balance_weight is not None:
        return settings
    is_on = getattr(model.config.get_text_config(), "output_router_logits", False) if is_resumed else not lack
    return settings.model_copy(update={"balance_weight": coefficient if is_on and coefficient else 0.0})


def balanced(objective: Objective, model: PreTrainedModel, weight: float | None) -> Objective:
    """Unchanged for a dense model."""
    sizes = [mixture.size for mixture in mixtures_of(model)]
    return Balanced(objective, len(sizes), max(sizes), weight or 0.0) if sizes else objective


class Balanced(Objective):
    """Another objective, with the balancing loss beside it.

    After that one's sums come a row of counts for each layer, and a row of probabilities. fp32 adds the counts exactly
    up to 16 million tokens for one expert in a step.
    """

    def __init__(self, inner: Objective, layers: int, experts: int, weight: float) -> None:
        self._inner, self._layers, self._experts, self._weight = inner, layers, experts, weight
        self.n_sums = inner.n_sums + (layers + 1) * experts
        self._tokens = 0
        self._slopes = torch.zeros(experts)
        """Of the summed loss, by each expert's probability."""

    def divisor(self, entries: Sequence[Entry]) -> int:
        return self._inner.divisor(entries)

    def metrics(self, sums: Sequence[float], divisor: int) -> dict[str, float]:
        return self._inner.metrics(sums[: self._inner.n_sums], divisor)

    def text_loss(self, sums: Sequence[float]) -> float | None:
        return self._inner.text_loss(sums)

    def prepare(self, corpus: Corpus, entries: Sequence[Entry], measure: Measure) -> None:
        self._inner.prepare(corpus, entries, measure)

    def measured_first(self, pieces: Sequence[list[Entry]]) -> list[list[Entry]]:
        return self._inner.measured_first(pieces)

    def annotated(self, batch: Batch, piece: Sequence[Entry], share: RankShare, measured: LogProbs) -> Batch:
        return self._inner.annotated(batch, piece, share, measured)

    def referred_to(self, corpus: Corpus, entries: Sequence[Entry]) -> list[tuple[Corpus, Sequence[Entry]]]:
        return self._inner.referred_to(corpus, entries)

    def begin_step(self, step: Step, progress: Progress) -> None:
        self._inner.begin_step(step, progress)
        # With no step before, the shares count as even, and nothing pulls.
        shares = torch.tensor(progress.expert_shares or [0.0] * self._experts, dtype=torch.float64)
        # A token's probabilities add up to 1, so taking off the mean leaves the gradient, and spares it a cancellation.
        slopes = self._weight * self._experts * (shares - shares.mean())
        self._tokens, self._slopes = step.tokens, (slopes * self.divisor(step.entries) / step.tokens).float()

    def score(self, network: Network, batch: Batch, factor: float | None) -> Scored:
        with network.routers.listening(batch) as routes:
            loss, sums = self._inner.score(network, batch, factor)
        is_real = batch.attention_mask.reshape(-1, 1).float()
        table = is_real.new_zeros(self._layers + 1, self._experts)
        for number, (chosen, _) in routes.items():
            table[number].index_add_(0, chosen.flatten(), is_real.expand_as(chosen).flatten())
        if self._weight:
            probabilities = _probabilities(list(routes.values()), is_real)
            if self._slopes.device != loss.device:
                self._slopes = to_device(self._slopes, loss.device)
            loss, table[-1] = loss + (self._slopes * probabilities).sum(), probabilities.detach()
        return Scored(loss, torch.cat([sums, table.flatten()]))

    def end_step(self, sums: Sequence[float], divisor: int, progress: Progress) -> dict[str, float]:
        metrics = self._inner.end_step(sums[: self._inner.n_sums], divisor, progress)
        if not math.isfinite(metrics["loss"]):
            # A router that is not finite chooses at random, so the earlier shares stay.
            return metrics
        *rows, probabilities = np.reshape(sums[self._inner.n_sums :], (-1, self._experts))
        counts = np.array([row for row in rows if row.any()])
        shares = counts.mean(axis=0) / self._tokens
        progress.expert_shares = shares.tolist()
        if self._weight:
            metrics["balance_loss"] = self._experts * float(shares @ probabilities) / self._tokens
        return metrics | {
            "busiest_expert": float((counts.max(axis=1) / counts.mean(axis=1)).max()),
            "idle_experts": float((counts == 0).mean()),
        }


def _probabilities(routes: Sequence[Routes], is_real: Tensor) -> Tensor:
    """Each expert's, as a sum over the tokens and a mean over the layers."""
    logits = [each.logits for each in routes if each.logits is not None]
    return torch.stack([(each.softmax(-1, dtype=torch.float32) * is_real).sum(0) for each in logits]).mean(0)
