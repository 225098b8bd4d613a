"""A plan's answers: every figure that follows from what was given, with the way to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from plimsoll.config.settings import Settings
from plimsoll.config.units import counted
from plimsoll.errors import InputError
from plimsoll.plan.arithmetic import (
    GB,
    HOURS_PER_DAY,
    TOKENS_PER_PARAMETER,
    cost_usd,
    gpu_days,
    how_many_fit,
    ideal_days,
    n_steps,
    split_batch,
    train_flops,
)
from plimsoll.plan.length import samples_per_step, shortest_length, tokens_per_example
from plimsoll.plan.question import Question
from plimsoll.plan.schedule import Schedule


@dataclass(frozen=True)
class Row:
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
    rows: Sequence[Row] = ()


def count_row(key: str, value: float, how: str = "") -> Row:
    return Row(key, value, f"{value:,.0f}", how)


def switch_row(key: str, value: bool, how: str = "") -> Row:
    return Row(key, value, "yes" if value else "no", how)


def size_row(key: str, n_bytes: float, how: str = "") -> Row:
    return Row(key, round(n_bytes), f"{n_bytes / GB:,.{2 if n_bytes >= GB else 3}f} GB", how)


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

    def rows(self) -> list[Row]:
        sections = (self._work(), self._batch(), self._sizing.rows, self._time(), self._rate(), self._storage())
        return [row for section in sections for row in section]

    def _work(self) -> Iterator[Row]:
        n_params, length = self._sizing.n_params, self._length
        if n_params:
            yield count_row("parameters", n_params)
        if n_params and not self._settings.model:
            how = f"a Chinchilla-style guide: {TOKENS_PER_PARAMETER} for each parameter"
            yield count_row("token_target", TOKENS_PER_PARAMETER * n_params, how)
        if length.tokens:
            yield count_row("tokens", round(length.tokens), length.tokens_how)
        if length.tokens and n_params:
            flops = float(train_flops(n_params, length.tokens))
            yield Row("flops", flops, f"{flops:.3g}", "6 x parameters x tokens")
        if length.steps:
            yield count_row("steps", length.steps, length.steps_how)

    def _batch(self) -> Iterator[Row]:
        settings, samples, ranks = self._settings, self._samples, self._data_ranks
        if samples is None:
            return
        yield count_row("effective_batch", samples, f"samples of {settings.seq_len:,} tokens in a step, over all ranks")
        if largest := min(filter(None, [settings.micro_batch, self._sizing.largest_batch]), default=None):
            batch, accum = split_batch(samples, ranks, largest) or (largest, n_steps(samples, largest * ranks))
            relation = "=" if batch * ranks * accum == samples else "covers"
            yield count_row(
                "accumulation", accum, f"{batch} x {counted(ranks, 'rank')} x {accum} {relation} {samples:,}"
            )

    def _time(self) -> Iterator[Row]:
        question, n_params, tokens = self._question, self._sizing.n_params, self._length.tokens
        at_peak = question.gpu.peak_flops / train_flops(n_params, 1) if question.gpu and n_params else None
        speed = question.tokens_per_sec or (at_peak and at_peak * question.mfu)
        segments: Sequence[tuple[float, int]] = question.segments
        if speed:
            how = "" if question.tokens_per_sec else "a guess from --mfu; --tokens-per-sec gives a measured speed"
            yield count_row("tokens_per_sec_per_gpu", speed, how)
        if speed and at_peak:
            yield Row("mfu", speed / at_peak, f"{speed / at_peak:.1%}", "of the GPU's peak, by 6ND")
        if speed and tokens:
            days = ideal_days(tokens, speed, self._ranks)
            segments = segments or [(days, self._ranks)]
            yield _amount_row("ideal_days", days, f"on {counted(self._ranks, 'GPU')}, never stopping")
            yield from self._hours(days * HOURS_PER_DAY)
        if segments:
            yield from self._cost(segments)

    def _hours(self, hours: float) -> Iterator[Row]:
        question, settings = self._question, self._settings
        yield _amount_row("hours", hours)
        if question.avg_len and question.examples and not (settings.tokens or settings.max_steps):
            for key, length in (("hours_padded", settings.seq_len), ("hours_packed", question.avg_len)):
                share = length / tokens_per_example(question, settings)
                yield _amount_row(key, hours * share, f"at {length:,g} tokens an example")

    def _cost(self, segments: Sequence[tuple[float, int]]) -> Iterator[Row]:
        used, price = gpu_days(segments), self._question.price
        yield _amount_row("gpu_days", used, " + ".join(f"{days:.4g} days x {gpus:,}" for days, gpus in segments))
        if price is not None:
            cost = cost_usd(used, price)
            yield Row("cost_usd", cost, f"${cost:,.2f}".removesuffix(".00"), f"at ${price:g} a GPU hour")

    def _rate(self) -> Iterator[Row]:
        step, total = self._question.at_step, self._length.steps
        if step is not None and total:
            schedule = Schedule.of(self._settings, total)
            rate = schedule.rate_after(step)
            yield Row("lr_at_step", rate, f"{rate:.6g}", f"after {counted(step, 'step')} of {schedule}")

    def _storage(self) -> Iterator[Row]:
        question, size, ranks = self._question, self._sizing.checkpoint_bytes, self._data_ranks
        if size and question.disk:
            yield count_row("checkpoints_that_fit", how_many_fit(question.disk, size), f"in {question.disk / GB:,g} GB")
        if question.examples:
            yield count_row("examples_per_rank", n_steps(question.examples, ranks), f"over {counted(ranks, 'rank')}")
        if question.data_size:
            yield size_row("shard_bytes", question.data_size / ranks, f"over {counted(ranks, 'rank')}")


def _amount_row(key: str, value: float, how: str = "") -> Row:
    return Row(key, value, f"{value:,.0f}" if value >= 100 else f"{value:.3g}", how)
