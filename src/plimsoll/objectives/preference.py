"""The losses on a pair of a chosen and a rejected reply. Each is defined as in TRL."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid

from plimsoll.checkpoint.log_probs import LogProbs
from plimsoll.objectives.replies import ROUNDING, OfReplies, Replies

_SUMS = ("loss", "reward_accuracy", "reward_chosen", "reward_rejected", "logp_chosen", "logp_rejected")


class PairLoss(NamedTuple):
    loss: Tensor
    chosen_reward: Tensor
    rejected_reward: Tensor


def dpo(chosen: Replies, rejected: Replies, beta: float) -> PairLoss:
    better, worse = beta * chosen.log_ratio, beta * rejected.log_ratio
    return PairLoss(-logsigmoid(better - worse), better, worse)


def ipo(chosen: Replies, rejected: Replies, beta: float) -> PairLoss:
    lead = chosen.log_ratio / chosen.targets - rejected.log_ratio / rejected.targets
    return PairLoss((lead - 1 / (2 * beta)).square(), beta * chosen.log_ratio, beta * rejected.log_ratio)


def simpo(chosen: Replies, rejected: Replies, beta: float, gamma: float) -> PairLoss:
    better, worse = beta * chosen.mean, beta * rejected.mean
    return PairLoss(-logsigmoid(better - worse - gamma), better, worse)


def orpo(chosen: Replies, rejected: Replies, beta: float) -> PairLoss:
    """The cross-entropy is each pair's own mean. Over a micro-batch's tokens, it would depend on the cut."""
    cross_entropy = -(chosen.prompt_log_prob + chosen.log_prob) / (chosen.prompt_targets + chosen.targets)
    odds = logsigmoid(_log_odds(chosen.mean) - _log_odds(rejected.mean))
    return PairLoss(cross_entropy - beta * odds, beta * chosen.mean, beta * rejected.mean)


def _log_odds(log_prob: Tensor) -> Tensor:
    # In fp32, a reply that is known by heart has a log-probability of exactly 0.
    log_prob = log_prob.clamp(max=-1e-9)
    return log_prob - (-log_prob.expm1()).log()


class Pairwise(OfReplies):
    """The mean of a loss over a step's pairs."""

    sides, n_sums = 2, len(_SUMS)

    def __init__(
        self, loss: Callable[[Replies, Replies], PairLoss], reference: LogProbs | None, scores_prompts: bool = False
    ) -> None:
        super().__init__(reference)
        self._loss, self.scores_prompts = loss, scores_prompts

    def judge(self, sides: Sequence[Replies]) -> Sequence[Tensor]:
        chosen, rejected = sides
        loss, better, worse = self._loss(chosen, rejected)
        at_worst = chosen._replace(log_prob=chosen.log_prob + ROUNDING * (chosen.log_prob + rejected.log_prob))
        is_right = self._loss(at_worst, rejected).chosen_reward > worse
        return loss, is_right, better, worse, chosen.log_prob, rejected.log_prob

    def metrics(self, sums: Sequence[float], divisor: int) -> dict[str, float]:
        means = {name: total / divisor if divisor else math.nan for name, total in zip(_SUMS, sums, strict=True)}
        return means | {"reward_margin": means["reward_chosen"] - means["reward_rejected"]}
