"""Whether a run learns: its rate, its gradients and its precision."""

import math
from collections.abc import Iterator

from plimsoll.plan.doctor.case import Case, Finding, Note, UnknownFactsError
from plimsoll.plan.doctor.curve import SPIKING_NORM, Divergence
from plimsoll.plan.doctor.dialects import DEEPSPEED, TRANSFORMERS
from plimsoll.plan.doctor.logs import Sign
from plimsoll.plan.gpus import find_gpu

_FINE_TUNING_RATE = 2e-5
_WARMUP_SHARE = 0.03
_SUNK_NORM = 1e-6


def learning_rate(case: Case) -> Iterator[Finding | Note]:
    facts, curve, rate = case.facts, case.log.curve, case.facts.learning_rate or 0
    may_be_full = not facts.uses_adapters and facts.method != "pretrain"
    is_high, divergence = may_be_full and rate > _FINE_TUNING_RATE, curve.divergence
    if is_high and divergence and divergence.climbed and divergence.spike is None:
        yield Finding(
            "LR_TOO_HIGH_NO_WARMUP",
            f"{_describe(divergence)}, with no gradient spike before it",
            f"{case.says('learning_rate')} is {rate / _FINE_TUNING_RATE:,.4g} times the {_FINE_TUNING_RATE:g} that is "
            "safe for a full fine-tune",
            {"learning_rate": _FINE_TUNING_RATE} | _warmup(case),
            advice="" if facts.method else "This takes the run for a full fine-tune. If it is none, give its `method`.",
        )
    elif divergence:
        spike = f", after a gradient norm of {divergence.spike.grad_norm:g}" if divergence.spike else ""
        advice = "Go on from an earlier checkpoint, with a lower rate or a longer warm-up."
        yield Note(f"The run diverged: {_describe(divergence)}{spike}. {advice}", is_warning=True)
    # Other optimizers take rates on other scales.
    elif is_high and curve.last is None and facts.method == "full" and (facts.optimizer or "adamw").startswith("adamw"):
        advice = f"If the loss climbs, go down to {_FINE_TUNING_RATE:g}, with {_WARMUP_SHARE:.0%} of warm-up."
        yield Note(f"{case.says('learning_rate')} is high for a full fine-tune. {advice}", is_warning=True)
    if may_be_full and (divergence or curve.last is None):
        case.need("learning_rate")
    if is_high and curve.last is None:
        raise UnknownFactsError("a log with losses")


def _describe(divergence: Divergence) -> str:
    last, nan = divergence.last_finite, divergence.first_nan
    if last is None or not divergence.climbed:
        return f"the loss is not finite from {nan.where if nan else 'the start'} on"
    climb = f"the loss climbs from {divergence.lowest:.3g} to {last.loss:.3g} at {last.where}"
    return climb + (f", and is not finite from {nan.where} on" if nan else "")


def _warmup(case: Case) -> dict[str, object]:
    facts, has_field = case.facts, case.config.has_field_for
    total = facts.total_steps or case.mended.planned_total_steps
    steps = facts.warmup_steps or 0
    share = facts.warmup_ratio or (steps if steps < 1 else steps / total if total else math.inf)
    if share >= _WARMUP_SHARE:
        return {}
    in_steps = has_field("warmup_steps") and (steps or not has_field("warmup_ratio"))
    if in_steps and total:
        return {"warmup_steps": math.ceil(round(_WARMUP_SHARE * total, 6))}
    if in_steps and case.config.dialect is TRANSFORMERS:
        return {"warmup_steps": _WARMUP_SHARE}
    # DeepSpeed takes only a number of steps, and that needs the run's length.
    return {} if case.config.dialect is DEEPSPEED else {"warmup_ratio": _WARMUP_SHARE}


def clipping(case: Case) -> Iterator[Finding | Note]:
    curve = case.log.curve
    has_norms = curve.last is not None and curve.last.grad_norm is not None
    if (has_norms and curve.jump is None) or case.need("max_grad_norm")[0] > 0:
        return
    if curve.jump is None:
        yield Note(f"{case.says('max_grad_norm')} turns clipping off, so one bad batch can wreck the run.", True)
        raise UnknownFactsError("a log with gradient norms")
    spike, jump = curve.jump
    yield Finding(
        "NO_GRADIENT_CLIPPING",
        f"the gradient norm is {spike.grad_norm:g} at {spike.where}, and the loss jumps from {spike.loss:.3g} to "
        f"{jump.loss:.3g} at {jump.where}",
        f"{spike.grad_norm:g} is above {SPIKING_NORM:g}, and {case.says('max_grad_norm')} lets all of it through",
        {"max_grad_norm": 1.0},
    )


def precision(case: Case) -> Iterator[Finding | Note]:
    if case.need("dtype")[0] != "bf16":
        return
    gpu = find_gpu(case.facts.gpu_name or "")
    if gpu is None and Sign.NO_BF16 not in case.log.signs:
        raise UnknownFactsError("a gpu_name that is known" if case.facts.gpu_name else "gpu_name")
    if gpu is None or not gpu.has_bf16:
        yield Finding(
            "PRECISION_UNSUPPORTED_ON_GPU",
            case.says("dtype", "gpu_name") + case.quoting(Sign.NO_BF16),
            f"bf16 needs compute capability 8.0, which {f'a {gpu.name}' if gpu else 'this GPU'} does not have",
            {"dtype": "fp16", "use_grad_scaler": True},
        )


def loss_scaling(case: Case) -> Iterator[Finding | Note]:
    last = case.log.curve.last
    has_sunk = last is not None and last.grad_norm is not None and 0 < last.grad_norm < _SUNK_NORM
    if case.facts.use_grad_scaler or case.need("dtype")[0] != "fp16":
        return
    if not has_sunk:
        case.need("use_grad_scaler")
    sunk = f"; the gradient norm has sunk to {last.grad_norm:g} at {last.where}" if last and has_sunk else ""
    yield Finding(
        "FP16_NO_GRAD_SCALER",
        case.says("dtype", "use_grad_scaler") + sunk,
        "fp16 has no number below 6e-8, so smaller gradients become 0 unless the loss is scaled up",
        {"use_grad_scaler": True},
    )
