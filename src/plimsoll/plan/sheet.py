"""A plan's answers: every figure that follows from what was given, with the way to it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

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
        self._length = question.avg_len if settings.pack and question.avg_len else settings.seq_len

    def rows(self) -> list[Row]:
        sections = (self._work(), self._batch(), self._sizing.rows, self._time(), self._rate(), self._storage())
        return [row for section in sections for row in section]

    @cached_property
    def _samples(self) -> int | None:
        settings = self._settings
        if settings.batch_tokens:
            return max(1, settings.batch_tokens // settings.seq_len)
        return settings.batch_size or (
            settings.micro_batch and settings.micro_batch * (settings.accum or 1) * self._data_ranks
        )

    @cached_property
    def _step_tokens(self) -> float | None:
        return self._settings.batch_tokens or (self._samples and self._samples * self._length)

    @cached_property
    def _tokens(self) -> tuple[float, str] | None:
        """The shortest of the lengths that are given, as in the trainer."""
        settings, examples, n_params = self._settings, self._question.examples, self._sizing.n_params
        lengths: list[tuple[float, str]] = [(settings.tokens, "")] if settings.tokens else []
        if settings.max_steps and self._step_tokens:
            lengths.append((settings.max_steps * self._step_tokens, "steps x tokens per step"))
        if examples and (settings.epochs or not (settings.tokens or settings.max_steps)):
            epochs = settings.epochs or 1
            lengths.append((examples * self._length * epochs, f"{examples:,} x {self._length:,g} x {epochs:g} epochs"))
        if n_params and not (lengths or settings.model or settings.epochs or settings.max_steps):
            return TOKENS_PER_PARAMETER * n_params, "the target"
        return min(lengths, default=None)

    @cached_property
    def _steps(self) -> tuple[int, str] | None:
        settings, examples = self._settings, self._question.examples
        counts = [(settings.max_steps, "")] if settings.max_steps else []
        if (
            examples
            and self._samples
            and not settings.batch_tokens
            and (settings.epochs or not (settings.tokens or counts))
        ):
            per_epoch, epochs = n_steps(examples, self._samples), settings.epochs or 1
            counts.append((math.ceil(round(per_epoch * epochs, 6)), f"{per_epoch:,} an epoch x {epochs:g}"))
        tokens = settings.tokens if counts and not settings.batch_tokens else self._tokens and self._tokens[0]
        if tokens and self._step_tokens:
            counts.append((n_steps(tokens, self._step_tokens), f"tokens / {self._step_tokens:,.0f}, rounded up"))
        return min(counts, default=None)

    def _work(self) -> Iterator[Row]:
        n_params = self._sizing.n_params
        if n_params:
            yield count_row("parameters", n_params)
        if n_params and not self._settings.model:
            how = f"Chinchilla-style: {TOKENS_PER_PARAMETER} for each parameter"
            yield count_row("token_target", TOKENS_PER_PARAMETER * n_params, how)
        if self._tokens:
            yield count_row("tokens", round(self._tokens[0]), self._tokens[1])
        if self._tokens and n_params:
            flops = float(train_flops(n_params, self._tokens[0]))
            yield Row("flops", flops, f"{flops:.3g}", "6 x parameters x tokens")
        if self._steps:
            yield count_row("steps", *self._steps)

    def _batch(self) -> Iterator[Row]:
        settings, samples, ranks = self._settings, self._samples, self._data_ranks
        if samples is None or (
            settings.batch_tokens and "seq_len" not in settings.model_fields_set and not self._sizing.largest_batch
        ):
            return
        yield count_row("effective_batch", samples, f"samples of {settings.seq_len:,} tokens in a step, over all ranks")
        if largest := settings.micro_batch or self._sizing.largest_batch:
            batch, accum = split_batch(samples, ranks, largest) or (largest, n_steps(samples, largest * ranks))
            exact = batch * ranks * accum == samples
            how = f"{batch} x {counted(ranks, 'rank')} x {accum} {'=' if exact else 'covers'} {samples:,}"
            yield count_row("accumulation", accum, how)

    def _speed(self) -> Iterator[Row]:
        question, n_params = self._question, self._sizing.n_params
        peak = question.gpu.peak_flops / train_flops(n_params, 1) if question.gpu and n_params else None
        if question.tokens_per_sec:
            yield count_row("tokens_per_sec_per_gpu", question.tokens_per_sec)
            if peak:
                share = question.tokens_per_sec / peak
                yield Row("mfu", share, f"{share:.1%}", "of the GPU's peak, by 6ND")
        elif peak:
            how = f"assumed: {question.mfu:.0%} of the GPU's peak; --tokens-per-sec gives a measured one"
            yield count_row("tokens_per_sec_per_gpu", question.mfu * peak, how)

    def _time(self) -> Iterator[Row]:
        question, segments = self._question, self._question.segments
        rows = list(self._speed())
        yield from rows
        if rows and self._tokens:
            speed = float(str(rows[0].value))
            days = ideal_days(self._tokens[0], speed, self._ranks)
            yield Row(
                "ideal_days",
                days,
                f"{days:,.{1 if days >= 10 else 3}f}",
                f"on {counted(self._ranks, 'GPU')}, never stopping",
            )
            yield _hours("hours", days)
            if question.avg_len and question.examples and not self._settings.tokens:
                for key, length in (("padded", self._settings.seq_len), ("packed", question.avg_len)):
                    yield _hours(f"hours_{key}", days * length / self._length, f"{length:,g} tokens an example")
            segments = segments or ((days, self._ranks),)
        if segments:
            used = gpu_days(segments)
            how = " + ".join(f"{days:.4g} days x {gpus:,}" for days, gpus in segments)
            yield Row("gpu_days", used, f"{used:,.{0 if used >= 100 else 3}f}", how)
            if question.price is not None:
                cost = cost_usd(used, question.price)
                yield Row("cost_usd", cost, f"${cost:,.2f}".removesuffix(".00"), f"at ${question.price:g} a GPU hour")

    def _rate(self) -> Iterator[Row]:
        if self._question.at_step is not None and self._steps:
            schedule = Schedule.of(self._settings, self._steps[0])
            rate = schedule.rate_after(self._question.at_step)
            yield Row(
                "lr_at_step", rate, f"{rate:.6g}", f"after {counted(self._question.at_step, 'step')} of {schedule}"
            )

    def _storage(self) -> Iterator[Row]:
        question, size, ranks = self._question, self._sizing.checkpoint_bytes, self._data_ranks
        if size:
            yield size_row("checkpoint_bytes", size)
        if size and question.disk:
            yield count_row("checkpoints_that_fit", how_many_fit(question.disk, size), f"in {question.disk / GB:,g} GB")
        if question.examples:
            yield count_row("examples_per_rank", n_steps(question.examples, ranks), f"over {counted(ranks, 'rank')}")
        if question.data_size:
            yield size_row("shard_bytes", question.data_size / ranks, f"over {counted(ranks, 'rank')}")


def _hours(key: str, days: float, how: str = "") -> Row:
    return Row(key, days * HOURS_PER_DAY, f"{days * HOURS_PER_DAY:,.2f}", how)
