"""Attention sinks for any kernel that gives its log-sum-exp, which is [heads, tokens].

A sink is one more score in a head's softmax, for a value of zero. A kernel's backward knows of the other scores only
through the output and the log-sum-exp, so once those two count the sink, it gives the right gradients as it is.
"""

import torch
from torch import Tensor


def with_sinks(output: Tensor, log_sum_exp: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites the output."""
    scores = sinks.float()[:, None]
    share_of_the_keys = torch.sigmoid(log_sum_exp - scores)
    return output.mul_(share_of_the_keys.T[..., None]), torch.logaddexp(log_sum_exp, scores)


def gradient_of_sinks(upstream: Tensor, output: Tensor, log_sum_exp: Tensor, sinks: Tensor) -> Tensor:
    """From the results of `with_sinks`."""
    weights = (sinks.float()[:, None] - log_sum_exp).exp()
    mean = upstream.to(torch.float32, copy=True).mul_(output).sum(dim=-1)
    return -(weights.T * mean).sum(dim=0).to(sinks.dtype)
