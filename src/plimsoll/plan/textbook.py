"""The memory of a model of which only the parameter count is known, by the textbook's figures."""

from typing import get_args

from plimsoll.config.settings import EngineName, Settings, flag
from plimsoll.config.units import counted
from plimsoll.errors import InputError
from plimsoll.plan.arithmetic import (
    CHECKPOINT_BYTES_PER_PARAMETER,
    CHECKPOINTED_SHARE,
    GB,
    how_many_fit,
    textbook_bytes_per_parameter,
)
from plimsoll.plan.question import Question
from plimsoll.plan.sheet import Row, Sizing, count_row, ranks_of, size_row, switch_row

_STAGES = {engine: stage for stage, engine in enumerate(get_args(EngineName))}


def size_by_the_textbook(question: Question, settings: Settings) -> Sizing:
    if question.params is None:
        return Sizing()
    if beyond := [name for name in ("lora_rank", "offload") if getattr(settings, name)]:
        raise InputError(
            f"{flag(beyond[0])} changes the memory in ways that --params alone does not tell.",
            "Give the --model in place of --params.",
        )
    ranks, share = ranks_of(question, settings)[1], question.params / question.model_split
    each = {engine: textbook_bytes_per_parameter(settings.optim, stage, ranks) for engine, stage in _STAGES.items()}
    own = each.pop(settings.engine)
    split = f" / {question.model_split}" * (question.model_split > 1)
    how = f"parameters{split} x {own:.4g} bytes: the textbook's {settings.optim} under {settings.engine}"
    rows = [size_row("state_per_rank_bytes", share * own, how)]
    if ranks > 1:
        rows += [
            size_row(f"state_under_{name}_bytes", share * size, f"{size:.4g} bytes each") for name, size in each.items()
        ]
    largest, verdict = _fit(question, settings, share * own)
    stored = CHECKPOINT_BYTES_PER_PARAMETER * question.params
    rows += [*verdict, size_row("checkpoint_bytes", stored, f"{CHECKPOINT_BYTES_PER_PARAMETER} bytes a parameter")]
    return Sizing(question.params, stored, largest, rows)


def _fit(question: Question, settings: Settings, state: float) -> tuple[int | None, list[Row]]:
    """The largest batch, if that is known, and the rows that say whether the run fits."""
    limit = settings.memory_limit or (question.gpu.memory_bytes if question.gpu else None)
    if limit is None:
        return None, []
    if question.activations is None:
        how = "before activations, which --activations or a real model gives"
        return None, [size_row("limit_bytes", limit), switch_row("fits", state < limit, how)]
    per_sample = question.activations * (CHECKPOINTED_SHARE if settings.grad_ckpt else 1)
    largest, wanted = how_many_fit(limit - state, per_sample), settings.micro_batch or 1
    return largest, [
        size_row("limit_bytes", limit),
        count_row("largest_batch", largest, f"(limit - state) / {per_sample / GB:.4g} GB a sample"),
        switch_row("fits", largest >= wanted, f"with {counted(wanted, 'sample')} at a time"),
    ]
