"""A plan's answers: every figure that follows from what was given, with the way to it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from plimsoll.config.settings import Settings, flag
from plimsoll.config.units import counted
from plimsoll.engine.specs import ENGINES, first_engine
from plimsoll.errors import InputError
from plimsoll.plan.arithmetic import (
    CHECKPOINT_BYTES_PER_PARAMETER,
    CHECKPOINTED_SHARE,
    FLOPS_PER_MULTIPLICATION,
    GB,
    HOURS_PER_DAY,
    TOKENS_PER_PARAMETER,
    cost_usd,
    gpu_days,
    how_many_fit,
    ideal_days,
    n_steps,
    split_batch,
    textbook_bytes_per_parameter,
    train_flops,
)
from plimsoll.plan.length import samples_per_step, shortest_length, tokens_per_example
from plimsoll.plan.objectives import Passes, sample_noun
from plimsoll.plan.question import Question
from plimsoll.plan.schedule import Schedule

_STAGES = {name: engine.zero_stage for name, engine in ENGINES.items()}


@dataclass(frozen=True)
class SheetRow:
    key: str
    """Its name in JSON, which ends in its unit."""
    value: object
    shown: str
    how: str = ""


@dataclass(frozen=True)
class Sizing:
    """What follows from the model: from its parameter count alone, or from the real thing."""

    n_params: int | None = None
    checkpoint_bytes: int | None = None
    largest_batch: int | None = None
    rows: Sequence[SheetRow] = ()
    multiplications: int | None = None
    """For a token, forward and backward. Only the real thing tells which parameters are idle or frozen."""

    def flops(self, tokens: float) -> float:
        if self.multiplications is None:
            return train_flops(self.n_params or 0, tokens)
        return FLOPS_PER_MULTIPLICATION * self.multiplications * tokens


def count_row(key: str, value: float, how: str = "") -> SheetRow:
    return SheetRow(key, value, f"{value:,.0f}", how)


def switch_row(key: str, value: bool, how: str = "") -> SheetRow:
    return SheetRow(key, value, "yes" if value else "no", how)


def size_row(key: str, n_bytes: float, how: str = "") -> SheetRow:
    return SheetRow(key, round(n_bytes), f"{n_bytes / GB:,.{2 if n_bytes >= GB else 3}f} GB", how)


def ranks_of(question: Question, settings: Settings) -> tuple[int, int]:
    """All the ranks, and those of them that take batches of their own."""
    ranks = question.gpus or settings.nproc or question.model_split
    if ranks % question.model_split:
        raise InputError(
            f"{counted(ranks, 'GPU')} cannot hold whole copies of a model that is split {question.model_split} ways.",
            "Make --gpus a multiple of --tensor-parallel x --pipeline-parallel.",
        )
    return ranks, ranks // question.model_split


class Sheet:
    def __init__(self, question: Question, settings: Settings, sizing: Sizing) -> None:
        self._question, self._settings, self._sizing = question, settings, sizing
        self._ranks, self._data_ranks = ranks_of(question, settings)
        self._samples = samples_per_step(settings, self._data_ranks)
        self._length = shortest_length(question, settings, self._samples, sizing.n_params)
        self._passes, tokens = Passes.of(settings), self._length.tokens or 0
        in_data = question.examples and question.examples * tokens_per_example(question, settings)
        self._first_epoch = min(tokens, in_data or tokens)

    def rows(self) -> list[SheetRow]:
        sections = (self._work(), self._batch(), self._sizing.rows, self._time(), self._rate(), self._storage())
        return [row for section in sections for row in section]

    def _work(self) -> Iterator[SheetRow]:
        n_params, length = self._sizing.n_params, self._length
        if n_params:
            yield count_row("parameters", n_params)
        if n_params and not self._settings.model:
            how = f"a Chinchilla-style guide: {TOKENS_PER_PARAMETER} for each parameter"
            yield count_row("token_target", TOKENS_PER_PARAMETER * n_params, how)
        if length.tokens:
            yield count_row("tokens", round(length.tokens), length.tokens_how)
        if length.tokens and n_params:
            flops = float(self._sizing.flops(self._passes.in_all(length.tokens, self._first_epoch)))
            is_plain = math.isclose(self._sizing.flops(1), train_flops(n_params, 1))
            how = "6 x parameters x tokens" if is_plain else "6 x active parameters x tokens, or 4 x for frozen ones"
            how += ", and the reference's pass" * bool(self._passes.of_reference)
            how += ", and the forwards for kto's baseline" * (self._passes.in_a_step > 1)
            yield SheetRow("flops", flops, f"{flops:.3g}", how)
        if length.steps:
            yield count_row("steps", length.steps, length.steps_how)

    def _batch(self) -> Iterator[SheetRow]:
        settings, samples, ranks = self._settings, self._samples, self._data_ranks
        if samples is None:
            return
        sides, sequences = self._passes.sides, self._sizing.largest_batch
        each = f"{sample_noun(settings.objective)}s of {f'{sides} x ' * (sides > 1)}{settings.seq_len:,} tokens"
        yield count_row("effective_batch", samples, f"{each} in a step, over all ranks")
        if sequences and sequences < sides:
            yield switch_row("whole_pairs", False, "a side at a time, for one more forward, which the time leaves out")
        if largest := min(filter(None, [settings.micro_batch, sequences and max(1, sequences // sides)]), default=None):
            batch, accum = split_batch(samples, ranks, largest) or (largest, n_steps(samples, largest * ranks))
            relation = "=" if batch * ranks * accum == samples else "covers"
            yield count_row(
                "accumulation", accum, f"{batch} x {counted(ranks, 'rank')} x {accum} {relation} {samples:,}"
            )

    def _time(self) -> Iterator[SheetRow]:
        question, n_params, tokens = self._question, self._sizing.n_params, self._length.tokens
        in_a_step = self._passes.in_a_step
        at_peak = question.gpu.peak_flops / self._sizing.flops(in_a_step) if question.gpu and n_params else None
        speed = question.tokens_per_sec or (at_peak and at_peak * question.mfu)
        segments: Sequence[tuple[float, int]] = question.segments
        if speed:
            how = "" if question.tokens_per_sec else "a guess from --mfu; --tokens-per-sec gives a measured speed"
            yield count_row("tokens_per_sec_per_gpu", speed, how)
        if speed and at_peak:
            yield SheetRow("mfu", speed / at_peak, f"{speed / at_peak:.1%}", "of the GPU's peak, by 6ND")
        if speed and tokens:
            days = ideal_days(self._passes.in_all(tokens, self._first_epoch) / in_a_step, speed, self._ranks)
            segments = segments or [(days, self._ranks)]
            yield _amount_row("ideal_days", days, f"on {counted(self._ranks, 'GPU')}, never stopping")
            yield from self._hours(days * HOURS_PER_DAY)
        if segments:
            yield from self._cost(segments)

    def _hours(self, hours: float) -> Iterator[SheetRow]:
        question, settings = self._question, self._settings
        yield _amount_row("hours", hours)
        if before := self._passes.in_all(0, self._first_epoch):
            share = before / self._passes.in_all(self._length.tokens or 0, self._first_epoch)
            yield _amount_row("reference_hours", hours * share, "of those, before step 1, for a reference of this size")
        if question.avg_len and question.examples and not (settings.tokens or settings.max_steps):
            for key, length in (("hours_padded", settings.seq_len), ("hours_packed", question.avg_len)):
                share = self._passes.sides * length / tokens_per_example(question, settings)
                yield _amount_row(key, hours * share, f"at {length:,g} tokens an example")

    def _cost(self, segments: Sequence[tuple[float, int]]) -> Iterator[SheetRow]:
        used, price = gpu_days(segments), self._question.price
        yield _amount_row("gpu_days", used, " + ".join(f"{days:.4g} days x {gpus:,}" for days, gpus in segments))
        if price is not None:
            cost = cost_usd(used, price)
            yield SheetRow("cost_usd", cost, f"${cost:,.2f}".removesuffix(".00"), f"at ${price:g} a GPU hour")

    def _rate(self) -> Iterator[SheetRow]:
        step, total = self._question.at_step, self._length.steps
        if step is not None and total:
            schedule = Schedule.of(self._settings, total)
            rate = schedule.rate_after(step)
            yield SheetRow("lr_at_step", rate, f"{rate:.6g}", f"after {counted(step, 'step')} of {schedule}")

    def _storage(self) -> Iterator[SheetRow]:
        question, size, ranks = self._question, self._sizing.checkpoint_bytes, self._data_ranks
        if size and question.disk:
            yield count_row("checkpoints_that_fit", how_many_fit(question.disk, size), f"in {question.disk / GB:,g} GB")
        if question.examples:
            yield count_row("examples_per_rank", n_steps(question.examples, ranks), f"over {counted(ranks, 'rank')}")
        if question.data_size:
            yield size_row("shard_bytes", question.data_size / ranks, f"over {counted(ranks, 'rank')}")


def _amount_row(key: str, value: float, how: str = "") -> SheetRow:
    return SheetRow(key, value, f"{value:,.0f}" if value >= 100 else f"{value:.3g}", how)


def size_by_the_textbook(question: Question, settings: Settings) -> Sizing:
    """The memory of a model of which only the parameter count is known."""
    if question.params is None:
        return Sizing()
    if beyond := [name for name in ("lora_rank", "offload", "teacher") if getattr(settings, name)]:
        raise InputError(
            f"{flag(beyond[0])} changes the memory in ways that --params alone does not tell.",
            "Give the --model in place of --params.",
        )
    ranks, share = ranks_of(question, settings)[1], question.params / question.model_split
    each = {name: textbook_bytes_per_parameter(settings.optim, stage, ranks) for name, stage in _STAGES.items()}
    own = each.pop(engine := first_engine(settings).name)
    split = f" / {question.model_split}" * (question.model_split > 1)
    how = f"parameters{split} x {own:.4g} bytes: the textbook's {settings.optim} under {engine}"
    how += ". A run shards what does not fit: --engine fsdp plans for that" * (settings.engine == "auto" and ranks > 1)
    rows = [size_row("state_per_rank_bytes", share * own, how)]
    if ranks > 1:
        rows += [
            size_row(f"state_under_{name}_bytes", share * size, f"{size:.4g} bytes each") for name, size in each.items()
        ]
    largest, fit_rows = _fit(question, settings, share * own)
    stored = CHECKPOINT_BYTES_PER_PARAMETER * question.params
    rows += [*fit_rows, size_row("checkpoint_bytes", stored, f"{CHECKPOINT_BYTES_PER_PARAMETER} bytes a parameter")]
    return Sizing(question.params, stored, largest, rows)


def _fit(question: Question, settings: Settings, state: float) -> tuple[int | None, list[SheetRow]]:
    """The largest batch, if that is known, and the rows that say whether the run fits."""
    limit = settings.memory_limit or (question.gpu.memory_bytes if question.gpu else None)
    if limit is None:
        return None, []
    if question.activations is None:
        how = "before activations, which --activations or a real model gives"
        return None, [size_row("limit_bytes", limit), switch_row("fits", state < limit, how)]
    per_sample = question.activations * (CHECKPOINTED_SHARE if settings.grad_ckpt else 1)
    largest = how_many_fit(limit - state, per_sample)
    wanted = Passes.of(settings).sides * (settings.micro_batch or 0) or 1
    return largest, [
        size_row("limit_bytes", limit),
        count_row("largest_batch", largest, f"(limit - state) / {per_sample / GB:.4g} GB a sample"),
        switch_row("fits", largest >= wanted, f"with {counted(wanted, 'sample')} at a time"),
    ]
