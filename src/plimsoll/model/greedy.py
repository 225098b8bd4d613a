"""A greedy reply from a model in training, by transformers' `generate` and so with each family's own cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from plimsoll.data.sampling.batches import Batch
from plimsoll.model.network import Network


class GreedyReply:
    """A `Computation`, for a network that is `on_own_attention`. The batch is the prompt, and all is one forward."""

    def __init__(self, most_tokens: int, stops: Sequence[int], ends: Callable[[bool], bool]) -> None:
        """After each token, `ends` is told whether the reply is over here, and decides."""
        self.tokens: list[int] = []
        """Without the one that it stopped at."""
        self.has_stopped, self.is_finite = False, True
        self._most_tokens, self._stops, self._ends = most_tokens, stops, ends

    def __call__(self, network: Network, batch: Batch, _factor: float | None) -> None:
        model: Any = network.model
        own = model.generation_config
        # Not an argument of `generate`, which would fill what that leaves unset, such as a penalty, from the model's.
        model.generation_config = GenerationConfig(max_new_tokens=self._most_tokens, do_sample=False, use_cache=True)
        try:
            model.generate(
                batch.input_ids,
                attention_mask=batch.attention_mask,
                logits_processor=LogitsProcessorList([self._check]),
                stopping_criteria=StoppingCriteriaList([self._take]),
                synced_gpus=False,
            )
        finally:
            model.generation_config = own

    def _check(self, _ids: Tensor, logits: Tensor) -> Tensor:
        """An overflow would otherwise pass for token 0 over and over."""
        self.is_finite &= bool(logits.amax().isfinite())
        return logits

    def _take(self, ids: Tensor, _logits: object, **_: object) -> Tensor:
        token = int(ids[0, -1])
        self.has_stopped = token in self._stops
        if not self.has_stopped:
            self.tokens.append(token)
        return torch.tensor([self._ends(self.has_stopped or not self.is_finite)], device=ids.device)
