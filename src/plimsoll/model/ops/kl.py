"""The fused head for distillation: a chunk of the teacher's logits at a time, against the same chunk of the student's.

The gradient of both terms is known as soon as a chunk's logits are, so no matmul is computed twice.

Heads for one tokenizer may be padded to different numbers of rows. The teacher's softmax is over those that both have,
and the student's over all of its own, so the student learns that a row which only it has is never meant.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from plimsoll.model.ops.layers import FusedHead, HeadGradients, HeadPass, summed, transformed


@dataclass(frozen=True)
class SoftLoss:
    """weight * KL(teacher, student) at the temperature, and the rest of the weight times the cross-entropy at 1."""

    weight: float
    temperature: float

    def mixed(self, kl: Tensor, cross_entropy: Tensor) -> Tensor:
        return self.weight * kl + (1 - self.weight) * cross_entropy

    def kl(self, logits: Tensor, teachers: Tensor) -> Tensor:
        """The sum over some targets, for autograd. A model may rule a token out with an infinite logit."""
        expected = self._softened(teachers[:, : logits.shape[1]])
        probabilities, gaps = expected.exp(), expected - self._softened(logits)[:, : expected.shape[1]]
        return (probabilities * gaps.masked_fill(probabilities == 0, 0)).sum()

    def fused(
        self,
        teachers: Iterable[Tensor],
        head: FusedHead,
        hidden: Tensor,
        targets: Tensor,
        chunk: int,
        dtype: torch.dtype,
        factor: float | None,
    ) -> tuple[Tensor, Tensor]:
        """With the teacher's logits for each chunk, a `HeadOperation`. Gives the summed loss, and its two terms."""
        terms = hidden.new_zeros(2, dtype=torch.float32)

        def walk(computation: HeadPass, gradients: HeadGradients | None) -> Tensor:
            lift, of_teacher = None if gradients is None else computation.lift, iter(teachers)
            for rows, logits in computation.chunks(len(targets), chunk):
                expected = self._softened(next(of_teacher)[:, : logits.shape[1]])
                terms.add_(self._to_errors(head, logits, expected, targets[rows, None], lift))
                del expected
                if gradients is not None:
                    computation.propagate(gradients, rows, logits)
            return self.mixed(*terms)

        largest_error = self.weight / self.temperature + 1 - self.weight
        return summed(walk, head, hidden, dtype, factor, largest_error), terms

    def _softened(self, logits: Tensor) -> Tensor:
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(dim=1)

    def _to_errors(
        self, head: FusedHead, logits: Tensor, expected: Tensor, targets: Tensor, lift: float | None
    ) -> Tensor:
        """Gives the two terms. With a `lift`, it leaves the loss's gradient in the logits. It uses `expected` up."""
        wide, squashed = transformed(logits.float(), head.bias, head.transform)
        softened = None if self.temperature == 1 else self._softened(wide)
        plain, shared = torch.log_softmax(wide, dim=1, out=wide), slice(expected.shape[1])
        of_targets, probabilities = plain.gather(1, targets), expected.exp()
        gaps = expected.clamp_(min=torch.finfo(torch.float32).min / 2).sub_(
            (plain if softened is None else softened)[:, shared]
        )
        terms = torch.stack([gaps.mul_(probabilities).sum(), -of_targets.sum()])
        if lift is None:
            return terms
        soft, hard = lift * self.weight / self.temperature, lift * (1 - self.weight)
        errors = plain.exp_().mul_(lift if softened is None else hard)
        if softened is not None:
            errors.add_(softened.exp_(), alpha=soft)
        errors[:, shared].sub_(probabilities, alpha=soft)
        errors.scatter_add_(1, targets, torch.full_like(of_targets, -hard))
        logits.copy_(errors if squashed is None else errors.mul_(squashed.square_().neg_().add_(1)))
        return terms
