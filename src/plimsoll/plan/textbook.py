"""The memory of a model of which only the parameter count is known, by the textbook's figures."""

from collections.abc import Iterator
from typing import get_args

from plimsoll.config.settings import EngineName, Settings
from plimsoll.config.units import counted
from plimsoll.plan.arithmetic import (
    CHECKPOINT_BYTES_PER_PARAMETER,
    CHECKPOINTED_SHARE,
    GB,
    how_many_fit,
    textbook_bytes_per_parameter,
)
from plimsoll.plan.question import Question
from plimsoll.plan.sheet import Row, Sizing, count_row, ranks_of, size_row

_STAGES = {engine: stage for stage, engine in enumerate(get_args(EngineName))}


def size_by_the_textbook(question: Question, settings: Settings) -> Sizing:
    if question.params is None:
        return Sizing()
    ranks, share = ranks_of(question, settings)[1], question.params / question.model_split
    each = {engine: textbook_bytes_per_parameter(settings.optim, stage, ranks) for engine, stage in _STAGES.items()}
    state = share * each[settings.engine]
    split = f" / {question.model_split}" * (question.model_split > 1)
    how = (
        f"parameters{split} x {each[settings.engine]:.4g} bytes ({settings.optim}, {settings.engine}, by the textbook)"
    )
    rows = [size_row("state_per_rank_bytes", state, how)]
    if ranks > 1:
        rows += [
            size_row(
                f"state_under_{engine}_bytes", share * size, f"{size:.4g} bytes a parameter on {counted(ranks, 'rank')}"
            )
            for engine, size in each.items()
            if engine != settings.engine
        ]
    rows += _fit(question, settings, state)
    largest = next((int(str(row.value)) for row in rows if row.key == "largest_batch"), None)
    return Sizing(question.params, CHECKPOINT_BYTES_PER_PARAMETER * question.params, largest, rows)


def _fit(question: Question, settings: Settings, state: float) -> Iterator[Row]:
    limit = settings.memory_limit or (question.gpu.memory_bytes if question.gpu else None)
    if limit is None:
        return
    yield size_row("limit_bytes", limit)
    if question.activations is None:
        fits, how = state < limit, "before activations, which --activations or a real model gives"
    else:
        per_sample = question.activations * (CHECKPOINTED_SHARE if settings.grad_ckpt else 1)
        largest, wanted = how_many_fit(limit - state, per_sample), settings.micro_batch or 1
        yield count_row("largest_batch", largest, f"(limit - state) / {per_sample / GB:.4g} GB a sample")
        fits, how = largest >= wanted, f"with {counted(wanted, 'sample')} at a time"
    yield Row("fits", fits, "yes" if fits else "no", how)
