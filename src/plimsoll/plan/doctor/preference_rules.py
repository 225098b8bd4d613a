"""How runs on preferences fail: they do not move, they forget the chosen replies, or they learn the pairs by heart."""

import math
from collections.abc import Iterator

from plimsoll.config.resolve import preference_rate
from plimsoll.config.settings import PREFERENCES, WITH_A_REFERENCE
from plimsoll.plan.doctor.case import Case, Finding, Note
from plimsoll.plan.doctor.facts import PLIMSOLL, TRANSFORMERS
from plimsoll.plan.doctor.symptoms import Divergence
from plimsoll.plan.doctor.trends import Moments, Trend
from plimsoll.plan.objectives import sound_loss

_LN_2 = math.log(2)
# Times the usual rate. The default of a supervised fine-tune is this far above it, and is the usual mistake.
_FAR_TOO_HIGH = 20
_RATE_STEP = 5
_FEWEST_READINGS, _FEWEST_STEPS = 8, 30
_NEAR_LN_2 = 0.005
_ABOVE_CHANCE, _LEAST_MARGIN = 0.6, 0.002
_NO_REWARD = 1e-6
# Healthy runs lose some of the chosen replies' log-probability too, so only a large fall counts.
_COLLAPSE_RATIO, _COLLAPSE_GAP = 2.0, 1.0
_STANDARD_ERRORS = 3
_RISE_RATIO, _RISE_GAP = 1.1, 0.03


def preference_loss(case: Case) -> str | None:
    """The run's, if it is a preference loss. TRL's configs need not say so, but their logs do."""
    if case.facts.objective in PREFERENCES:
        return case.facts.objective
    return "dpo" if len(case.log.trends.accuracy) or len(case.log.trends.chosen_reward) else None


def divergence_of(case: Case) -> Divergence | None:
    """Unless the loss has only swung back to about where it began."""
    divergence = case.log.curve.divergence
    if divergence is None or divergence.first_nan or divergence.last_finite is None:
        return divergence
    level = sound_loss(preference_loss(case), case.facts.beta)
    is_sound = preference_loss(case) == "kto" or divergence.last_finite.loss <= max(1.5 * level, level + 1)
    return None if level and is_sound else divergence


def usual_rate(case: Case) -> float:
    """Where the config does not say whether there are adapters, the higher of the two."""
    return preference_rate(preference_loss(case) or "dpo", has_adapters=case.facts.method != "full")


def is_far_too_high(case: Case) -> bool:
    return (_comparable_rate(case) or 0) >= _FAR_TOO_HIGH * usual_rate(case) * (1 - 1e-9)


def _comparable_rate(case: Case) -> float | None:
    """Other optimizers and new models take rates on other scales. TRL's default is not the Trainer's."""
    facts, implied = case.facts, case.config.dialect.implied.get("learning_rate")
    is_implied = "learning_rate" not in case.config.sources and facts.learning_rate == implied
    is_adam = (facts.optimizer or "adamw").startswith("adamw")
    return facts.learning_rate if is_adam and facts.method != "pretrain" and not is_implied else None


def stuck_loss(case: Case) -> Iterator[Finding | Note]:
    trends = case.log.trends
    if preference_loss(case) != "dpo" or not _is_long_enough(trends.loss) or not trends.lr.is_past_its_peak:
        return
    loss, accuracy = trends.loss.end, trends.accuracy.end.mean if len(trends.accuracy) else None
    # Under a small beta the loss hardly moves while the ranking is learnt. The accuracy alone does not show that: it
    # takes only the sign of a margin, which the least of updates gets right.
    has_margin = not len(trends.margin) or trends.margin.end.mean >= _LEAST_MARGIN
    if abs(loss.mean - _LN_2) + loss.error > _NEAR_LN_2 or (has_margin and (accuracy or 0) >= _ABOVE_CHANCE):
        return
    evidence = f"the loss is {loss.mean:.4f} over the last quarter of the log"
    evidence += f", the reward margin {trends.margin.end.mean:.2g}" if len(trends.margin) else ""
    evidence += "" if accuracy is None else f", and the reward accuracy {accuracy:.0%}"
    fix, advice = _way_to_move(case)
    arithmetic = f"-log sigmoid(0) = ln 2 = {_LN_2:.4f} is the loss of a model that ranks replies as its reference does"
    yield Finding("LOSS_STUCK_AT_LN_2", evidence, arithmetic, fix, {"loss": loss.mean}, advice)


def _is_long_enough(trend: Trend) -> bool:
    """A log that names no steps has a line for every ten or so."""
    return len(trend) >= _FEWEST_READINGS and (trend.end.step or _FEWEST_STEPS) >= _FEWEST_STEPS


def _way_to_move(case: Case) -> tuple[dict[str, object], str]:
    trends, rate, usual = case.log.trends, _comparable_rate(case), usual_rate(case)
    if rate is not None and rate * _RATE_STEP < usual:
        return {"learning_rate": usual}, "The rate is too low for the weights to move."
    if _is_zero(trends.chosen_reward):
        return {}, "The rewards are exactly 0: nothing trains, or the reference shares its weights with the model."
    if _is_zero(trends.margin):
        return {}, "Both sides get the same reward, so they are the same tokens. Check the columns, and the length."
    pairs = "the pairs may be mislabelled, or too much alike: read some"
    if rate is None or rate > usual * _RATE_STEP:
        return {}, f"Unless the rate is too low, {pairs}."
    return {"learning_rate": _rounded(rate * _RATE_STEP)}, f"If the loss stays there, {pairs}."


def _is_zero(trend: Trend) -> bool:
    return bool(len(trend)) and abs(trend.end.mean) + trend.end.spread < _NO_REWARD


def collapse(case: Case) -> Iterator[Finding | Note]:
    trend = case.log.trends.chosen_log_prob
    if len(trend) < _FEWEST_READINGS:
        return
    end, (before, error, source) = trend.end, _chosen_before(case, trend)
    if before >= 0 or end.mean > min(_COLLAPSE_RATIO * before, before - _COLLAPSE_GAP - _STANDARD_ERRORS * error):
        return
    advice = (
        "A higher beta also holds the model nearer to its start, and a fine-tune on the chosen replies first helps."
    )
    yield Finding(
        "CHOSEN_LOG_PROBS_COLLAPSE",
        f"the chosen replies' log-probability is {end.mean:.4g} over the last quarter of the log, and {before:.4g} "
        f"{source}",
        f"that is {end.mean / before:.2g} times as low. The loss asks only that the rejected replies fall faster, so "
        "it can improve while the model's writing decays",
        _lower_rate(case),
        {"logp_chosen_before": before, "logp_chosen": end.mean},
        advice if _lower_rate(case) else f"Start again with a lower rate. {advice}",
    )


def _chosen_before(case: Case, trend: Trend) -> tuple[float, float, str]:
    """The figure, the error of its difference from the end's, and what it is."""
    beta, rewards = case.facts.beta, case.log.trends.chosen_reward
    if beta and case.facts.objective in WITH_A_REFERENCE and len(rewards) == len(trend):
        # These are the very same replies, so their lengths do not enter.
        return trend.end.mean - rewards.end.mean / beta, rewards.end.error / beta, "under the reference"
    has_fallen = not len(rewards) or rewards.end.mean < rewards.start.mean
    return trend.start.mean, _error_between(trend.start, trend.end) if has_fallen else math.inf, "at its start"


def _error_between(start: Moments, end: Moments) -> float:
    """The start has too few readings to tell its own spread: its replies may all be short by chance."""
    return math.hypot(max(start.spread, end.spread) / math.sqrt(start.count), end.error)


def _lower_rate(case: Case) -> dict[str, object]:
    rate = _comparable_rate(case)
    return {} if rate is None else {"learning_rate": min(usual_rate(case), _rounded(rate / 2))}


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def rising_validation(case: Case) -> Iterator[Finding | Note]:
    """The last two have to be up, so that one bad reading is no finding."""
    validations = list(case.log.trends.validations)
    if preference_loss(case) is None or len(validations) < 3 or divergence_of(case):
        return
    best, last = min(validations, key=lambda each: each.loss), validations[-1]
    bar = max(_RISE_RATIO * best.loss, best.loss + _RISE_GAP)
    if min(each.loss for each in validations[-2:]) <= bar:
        return
    keeping = {PLIMSOLL: "--keep-best", TRANSFORMERS: "load_best_model_at_end"}.get(case.config.dialect, "a save there")
    yield Finding(
        "VALIDATION_LOSS_RISES",
        f"the validation loss rises from {best.loss:.4g} at {best.where} to {last.loss:.4g} at {last.where}",
        f"the last two are above {bar:.4g}: what the model has learnt since then does not hold for other pairs",
        {},
        {"best_val_loss": best.loss, "val_loss": last.loss},
        f"Use the weights of {best.where}, which {keeping} keeps. Or train for fewer epochs, or at a lower rate.",
    )
