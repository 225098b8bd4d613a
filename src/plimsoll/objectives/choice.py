"""From a run's settings to its objective."""

from functools import partial

from plimsoll.checkpoint.log_probs import LogProbs
from plimsoll.config.settings import Settings
from plimsoll.model.ops.kl import SoftLoss
from plimsoll.objectives.base import CausalLm, Objective
from plimsoll.objectives.distill import Distill
from plimsoll.objectives.kto import Kto
from plimsoll.objectives.preference import Pairwise, dpo, ipo, orpo, simpo


def objective_of(settings: Settings, reference: LogProbs) -> Objective:
    """The settings have their defaults. `reference` may be filled later."""
    beta = settings.beta or 0.0
    match settings.objective:
        case "dpo":
            return Pairwise(partial(dpo, beta=beta), reference)
        case "ipo":
            return Pairwise(partial(ipo, beta=beta), reference)
        case "simpo":
            return Pairwise(partial(simpo, beta=beta, gamma=settings.simpo_gamma or 0.0), None)
        case "orpo":
            return Pairwise(partial(orpo, beta=beta), None, scores_prompts=True)
        case "kto":
            assert settings.kto_weights is not None
            return Kto(beta, settings.kto_weights, reference, settings.seq_len)
        case "distill":
            assert settings.distill_weight is not None
            return Distill(SoftLoss(settings.distill_weight, settings.temperature or 1.0))
    assert settings.objective == "lm"
    return CausalLm()
