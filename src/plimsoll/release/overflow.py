"""A saved model that overflows fp16: it runs with those parts in fp32, and is not exported as if it fitted."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from plimsoll.checkpoint.piecewise import running_on
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.errors import InputError
from plimsoll.model.ops.widening import FP16_MAX, Fp32Parts, largest_value

# Wider than training's, since a token that is generated cannot be tried again: it has written to the cache.
_MARGIN = 8


def widen_where_needed(model: PreTrainedModel, texts: Iterable[Sequence[int]]) -> None:
    """For these texts now, and later for any call without a cache whose logits are not finite."""
    parts = Fp32Parts(model)
    for ids in filter(None, texts):
        parts.widen_for(partial(model, torch.tensor([ids], device=model.device), use_cache=False), margin=_MARGIN)

    def retry(_model: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if kwargs.get("past_key_values") is not None or output.logits.amax().isfinite():
            return output
        # Not through the model's hooks, of which this is one.
        parts.widen_for(lambda: model.forward(*args, **kwargs), margin=_MARGIN)
        return model.forward(*args, **kwargs)

    model.register_forward_hook(retry, with_kwargs=True)


def require_to_fit_fp16(saved: SavedModel, ids: Sequence[int]) -> None:
    """Other programs compute in the precision of the files, and keep nothing in fp32."""
    model = running_on(saved.pieces(), saved.empty())
    if (largest := largest_value(model, partial(model, torch.tensor([ids]), use_cache=False))) > FP16_MAX:
        raise InputError(
            f"This model's activations reach {largest:,.0f}, so in fp16, which ends at {FP16_MAX:,.0f}, it gives NaN.",
            "Use --dtype bf16 or fp32. Plimsoll's `generate` and `eval` run either on a GPU that has only fp16.",
        )
