"""From the options of `plimsoll generate` to transformers' decoding settings, and the penalties that it lacks."""

import torch
from torch import Tensor
from transformers import GenerationConfig, RepetitionPenaltyLogitsProcessor

from plimsoll.release.options import COLDEST, GenerationOptions


def generation_config(options: GenerationOptions, max_new_tokens: int, stops: list[int]) -> GenerationConfig:
    """The options alone decide, so the same flags mean the same for every model."""
    sampling = options.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
    is_greedy = options.greedy or options.temperature < COLDEST
    return GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        **({"do_sample": False} if is_greedy else {"do_sample": True, **sampling}),
    )


class Penalties:
    """transformers runs this before the temperature and the cut-offs."""

    def __init__(self, options: GenerationOptions) -> None:
        self._options = options
        self._repetition = RepetitionPenaltyLogitsProcessor(options.repetition_penalty)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        options = self._options
        seen = input_ids[:, -options.penalty_last_n :] if options.penalty_last_n else input_ids
        counts = torch.zeros_like(scores).scatter_add_(1, seen, scores.new_ones(seen.shape))
        scores = self._repetition(seen, scores)
        return scores - options.presence_penalty * counts.sign() - options.frequency_penalty * counts
