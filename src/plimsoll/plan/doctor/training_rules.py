"""Whether a run learns: its rate, gradients and precision, and how its loader, adapters and devices are set up."""

import math
from collections.abc import Iterator

from plimsoll.plan.doctor import preference_rules
from plimsoll.plan.doctor.case import Case, Finding, Note, UnknownFactsError
from plimsoll.plan.doctor.facts import DEEPSPEED, PLIMSOLL, TRANSFORMERS
from plimsoll.plan.doctor.symptoms import SPIKING_NORM, Divergence, Sign
from plimsoll.plan.gpus import find_gpu

_FINE_TUNING_RATE = 2e-5
_WARMUP_SHARE = 0.03
_SUNK_NORM = 1e-6

_DISTRIBUTED = "DistributedSampler"
_WHOLE_DATASET = ("random", "sequential", "shuffle", "default")


def learning_rate(case: Case) -> Iterator[Finding | Note]:
    facts, curve, rate = case.facts, case.log.curve, case.facts.learning_rate or 0
    if objective := preference_rules.preference_loss(case):
        yield from _rate_on_preferences(case, objective)
        return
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
        yield _unexplained(case, divergence)
    # Other optimizers take rates on other scales.
    elif is_high and curve.last is None and facts.method == "full" and (facts.optimizer or "adamw").startswith("adamw"):
        advice = f"If the loss climbs, go down to {_FINE_TUNING_RATE:g}, with {_WARMUP_SHARE:.0%} of warm-up."
        yield Note(f"{case.says('learning_rate')} is high for a full fine-tune. {advice}", is_warning=True)
    if may_be_full and (divergence or curve.last is None):
        case.need("learning_rate")
    if is_high and curve.last is None:
        raise UnknownFactsError("a log with losses")


def _rate_on_preferences(case: Case, objective: str) -> Iterator[Finding | Note]:
    """Their gradient norms are of sums over whole replies, so one above 50 is no spike."""
    usual, divergence = preference_rules.usual_rate(case), preference_rules.divergence_of(case)
    if not preference_rules.is_far_too_high(case):
        yield from [_unexplained(case, divergence)] if divergence else []
        return
    times = f"{case.says('learning_rate')} is {(case.facts.learning_rate or 0) / usual:,.0f} times the {usual:g}"
    excess = f"{times} that is usual for {objective}" + " with adapters" * (case.facts.method != "full")
    if divergence:
        yield Finding("LR_TOO_HIGH_NO_WARMUP", _describe(divergence), excess, {"learning_rate": usual} | _warmup(case))
    elif case.log.curve.last is None:
        yield Note(f"{excess}. The loss may fall while the model decays: watch logp_chosen.", is_warning=True)


def _unexplained(case: Case, divergence: Divergence) -> Note:
    spike = f", after a gradient norm of {divergence.spike.grad_norm:g}" if divergence.spike else ""
    advice = "Go on from an earlier checkpoint, with a lower rate or a longer warm-up."
    if case.facts.dtype == "fp16" and not (divergence.climbed or divergence.spike):
        advice = f"With no climb before it, that is likely an overflow of fp16. Use {_wider_than_fp16(case)}."
    return Note(f"The run diverged: {_describe(divergence)}{spike}. {advice}", is_warning=True)


def _wider_than_fp16(case: Case) -> str:
    gpu = find_gpu(case.facts.gpu_name or "")
    if gpu is None:
        return "fp32, or bf16 if the GPU has it"
    return "bf16" if gpu.has_bf16 else "fp32"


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
    # Plimsoll takes only one of the two.
    in_steps = has_field("warmup_steps") and (steps or case.config.dialect is PLIMSOLL or not has_field("warmup_ratio"))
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


def sampler(case: Case) -> Iterator[Finding | Note]:
    same, name = case.log.same_examples, (case.facts.sampler or "").lower()
    is_distributed = "distributed" in name
    if same is None:
        if is_distributed or case.facts.world_size == 1:
            return
        case.need("sampler", "world_size")
        if case.data_ranks() == 1 or not any(kind in name for kind in _WHOLE_DATASET):
            return
    # The ranks that share one copy of the model are meant to share its batch.
    elif case.facts.model_split > 1 and is_distributed:
        return
    drawn = f"ranks {same[0]} and {same[1]} both drew [{same[2]}]" if same else ""
    yield Finding(
        "DUPLICATE_DATA_NO_DISTRIBUTED_SAMPLER",
        "; ".join(filter(None, [case.says("sampler", "world_size"), drawn])),
        "every rank draws from the whole dataset, so an epoch trains on each example once for each rank",
        {} if is_distributed else {"sampler": _DISTRIBUTED},
        advice="Check that the loader uses the sampler, and with its own rank." if is_distributed else "",
    )


def forked_workers(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    # Fork is Python's default on Linux.
    forks = (facts.dataloader_multiprocessing_context or "fork").lower() == "fork"
    if not forks or facts.dataloader_num_workers == 0:
        return
    if Sign.CUDA_IN_A_FORK in case.log.signs or case.need("dataset_initialises_cuda")[0]:
        fields = case.says("dataloader_num_workers", "dataloader_multiprocessing_context", "dataset_initialises_cuda")
        yield Finding(
            "DATALOADER_FORK_WITH_CUDA",
            (fields + case.quoting(Sign.CUDA_IN_A_FORK)).removeprefix("; "),
            "a forked worker inherits CUDA's locks and not the threads that hold them, so it fails or waits for ever",
            {"dataloader_multiprocessing_context": "spawn"},
        )


def adapters(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    if Sign.NOTHING_TRAINABLE not in case.log.signs and (
        not facts.uses_adapters or facts.base_model_frozen is False or case.need("adapter_requires_grad")[0]
    ):
        return
    fields = case.says("adapter_requires_grad", "base_model_frozen")
    yield Finding(
        "ADAPTERS_FROZEN_ZERO_TRAINABLE",
        (fields + case.quoting(Sign.NOTHING_TRAINABLE)).removeprefix("; "),
        "with the base model and the adapters both frozen, 0 parameters are trained, and the loss cannot move",
        {"adapter_requires_grad": True},
    )


def devices(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    if Sign.MIXED_DEVICES in case.log.signs and not (facts.model_device and facts.loss_device):
        evidence = case.quoting(Sign.MIXED_DEVICES).removeprefix("; ")
        fix = {"loss_device": facts.model_device} if facts.model_device else {}
        advice = "Move the labels, and any weights of the loss, to the device of the logits."
        yield Finding("DEVICE_MISMATCH_LOSS", evidence, "an operation takes tensors of one device", fix, advice=advice)
        return
    model, loss = case.need("model_device", "loss_device")
    if not _may_be_same_device(model, loss) or (model != loss and Sign.MIXED_DEVICES in case.log.signs):
        evidence = case.says("model_device", "loss_device") + case.quoting(Sign.MIXED_DEVICES)
        yield Finding(
            "DEVICE_MISMATCH_LOSS", evidence, "an operation takes tensors of one device", {"loss_device": model}
        )


def _may_be_same_device(*names: str) -> bool:
    """A bare `cuda` is the current GPU, whichever that is."""
    kinds, _, indices = zip(*(name.lower().partition(":") for name in names), strict=True)
    return len(set(kinds)) == 1 and len(set(indices) - {""}) <= 1


def vocabulary(case: Case) -> Iterator[Finding | Note]:
    rows, tokens = case.need("embedding_vocab_size", "tokenizer_vocab_size")
    if rows > tokens:
        yield Note(f"The embedding has {rows - tokens:,} rows to spare, which does no harm.")
    elif rows < tokens:
        yield Finding(
            "EMBEDDING_VOCAB_MISMATCH",
            case.says("embedding_vocab_size", "tokenizer_vocab_size"),
            f"the {tokens - rows:,} token ids from {rows:,} up have no row",
            {"embedding_vocab_size": tokens},
        )
