"""How many steps a run has."""

import logging

from plimsoll.config.settings import Settings
from plimsoll.data.sampling.steps import Feed
from plimsoll.plan.arithmetic import TOKENS_PER_PARAMETER

log = logging.getLogger(__name__)


def total_steps(settings: Settings, steps: Feed, n_params: int) -> int:
    """The shortest of the lengths given. With none: an epoch to fine-tune, or 25 tokens for each new parameter."""
    counts = [settings.max_steps, settings.tokens and steps.count_for_tokens(settings.tokens)]
    # The settings see to it that a stream is never measured in epochs.
    if settings.epochs or (settings.model and not any(counts)):
        counts.append(steps.count_for_epochs(settings.epochs or 1))
    if any(counts):
        return min(count for count in counts if count)
    tokens = TOKENS_PER_PARAMETER * n_params
    if steps.epoch_tokens and tokens > steps.epoch_tokens:
        log.warning(
            f"The default length, {TOKENS_PER_PARAMETER} tokens per parameter, is {tokens:,} tokens, which repeats the "
            f"data {tokens / steps.epoch_tokens:,.1f} times. --epochs, --tokens or --max-steps sets another."
        )
    return steps.count_for_tokens(tokens)
