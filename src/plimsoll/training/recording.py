"""The trial that a checkpoint holds. It is the engine's own forward, so a fault in loading cannot hide in it."""

import logging
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from plimsoll.checkpoint.trial import TextTrial, TrialInput, rounding_of
from plimsoll.data.sampling.batches import Batch, collate
from plimsoll.data.shards.corpus import Sample
from plimsoll.engine.base import Engine
from plimsoll.engine.precision import DTYPES
from plimsoll.memory.meter import is_oom
from plimsoll.model.mixtures import has_experts
from plimsoll.model.network import Network
from plimsoll.model.quantization.four_bit import recipe
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

_FP8_ROUNDING = 2.0**-4
_ABSURD_LEAD = 1e4
"""Of the best logit over the median. In a working model it is some tens."""


class TrialRecorder:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec

    def record(self, engine: Engine) -> TextTrial | None:
        """On the lead. All ranks call it together, and like a validation it leaves no trace in the run."""
        if engine.spec.recovers_in_place and not engine.ranks.is_lead:
            return None
        logits = self._try(engine)
        if logits is None:
            engine.meter.release(thoroughly=True)
            logits = self._try(engine)
        if not engine.ranks.is_lead:
            return None
        rounding = _FP8_ROUNDING if self._spec.fp8 else rounding_of(DTYPES[self._spec.precision])
        trial = None if logits is None else TextTrial.of(self._input, logits, rounding, self._quantization)
        if trial is None:
            cause = "it ran out of memory" if logits is None else "its logits are not finite"
            log.warning("This checkpoint has no trial to check an export against: %s.", cause)
            return None
        return trial.model_copy(update={"has_router": has_experts(self._spec.blueprint.skeleton)})

    def finds_ruin(self, engine: Engine) -> bool:
        """Whether the weights are beyond use, where no next step will tell. All ranks call it together."""

        def looks_ruined() -> bool:
            logits = self._try(engine)
            return any(engine.ranks.gather(logits is not None and _is_nonsense(logits)))

        if (is_ruined := looks_ruined()) and engine.precision == "fp16":
            # It may be an overflow that only this text brings out.
            engine.network.fp32_parts.widen_for(partial(self._try, engine), engine.ranks.gather)
            return looks_ruined()
        return is_ruined

    @cached_property
    def _input(self) -> TrialInput:
        spec = self._spec
        return TrialInput.of(spec.tokenizer, spec.blueprint.config, spec.settings.add_tokens or ())

    def _try(self, engine: Engine) -> Tensor | None:
        """`None` after an OOM, which must not cost the checkpoint."""
        # Logits are computed only before a target, so one more token follows.
        tokens = np.array([*self._input.tokens, 0], dtype=np.int32)
        batch = collate([Sample(tokens, tokens)], "pad")
        try:
            with engine.network.computing(_logits):
                logits: Tensor = engine.evaluate(batch.to(engine.ranks.device))
            return logits.cpu()
        except (RuntimeError, MemoryError) as error:
            # Where weights are sharded, the other ranks are waiting in a collective.
            if not is_oom(error) or engine.spec.shards_weights:
                raise
            return None

    @cached_property
    def _quantization(self) -> dict[str, Any] | None:
        blueprint = self._spec.blueprint
        return recipe(blueprint.skeleton, blueprint.config, blueprint.lora.four_bit) if blueprint.lora else None


def _is_nonsense(logits: Tensor) -> bool:
    """Not finite, absurdly far apart, or all alike, as they are after a norm whose squares have overflowed."""
    scores = logits.float()
    return not 0 < (scores.amax(-1) - scores.median(-1).values).max() < _ABSURD_LEAD


def _logits(network: Network, batch: Batch, _factor: float | None) -> Tensor:
    return network.target_logits(batch)
