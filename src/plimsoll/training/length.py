"""How many steps a run has."""

import logging

from plimsoll.config.settings import Settings
from plimsoll.data.steps import Steps
from plimsoll.plan.arithmetic import TOKENS_PER_PARAMETER

log = logging.getLogger(__name__)


def total_steps(settings: Settings, steps: Steps, n_params: int) -> int:
    """The shortest of the lengths given. With none: an epoch to fine-tune, or 25 tokens for each new parameter."""
    counts = [
        settings.max_steps,
        settings.tokens and steps.count_for_tokens(settings.tokens),
        settings.epochs and steps.count_for_epochs(settings.epochs),
    ]
    if any(counts):
        return min(int(count) for count in counts if count)
    if settings.model is not None:
        return steps.count_for_epochs(1)
    tokens = TOKENS_PER_PARAMETER * n_params
    if tokens > steps.corpus.tokens:
        log.warning(
            f"The default length, {TOKENS_PER_PARAMETER} tokens per parameter, is {tokens:,} tokens, which repeats the "
            f"data {tokens / steps.corpus.tokens:,.1f} times. --epochs, --tokens or --max-steps sets another."
        )
    return steps.count_for_tokens(tokens)
