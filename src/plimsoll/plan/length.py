"""How long a planned run is. Of the lengths that are given the shortest counts, as in the trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from plimsoll.config.settings import Settings
from plimsoll.plan.arithmetic import n_steps
from plimsoll.plan.objectives import Passes
from plimsoll.plan.question import Question
from plimsoll.plan.schedule import RunLength


@dataclass(frozen=True)
class Length:
    tokens: float | None = None
    tokens_how: str = ""
    steps: int | None = None
    steps_how: str = ""


def full_sample(settings: Settings) -> int:
    """Its tokens. --seq-len is that of each side of a pair."""
    return Passes.of(settings).sides * settings.seq_len


def samples_per_step(settings: Settings, data_ranks: int) -> int | None:
    if settings.batch_tokens:
        return max(1, settings.batch_tokens // full_sample(settings))
    if settings.batch_size is None and settings.micro_batch:
        return settings.micro_batch * (settings.accum or 1) * data_ranks
    return settings.batch_size


def tokens_per_example(question: Question, settings: Settings) -> float:
    """Those that are computed: without packing, an example is padded to the full length."""
    return question.avg_len if settings.pack and question.avg_len else full_sample(settings)


def shortest_length(question: Question, settings: Settings, samples: int | None, n_params: int | None) -> Length:
    step_tokens = settings.batch_tokens or (samples and samples * full_sample(settings))
    lengths = list(_given_lengths(question, settings, step_tokens))
    if not lengths and n_params and (default := RunLength.of(settings, n_params).tokens):
        return _of_tokens(default, "the target", step_tokens)
    return min(lengths, key=lambda length: length.tokens or math.inf, default=Length())


def _given_lengths(question: Question, settings: Settings, step_tokens: int | None) -> Iterator[Length]:
    if settings.tokens:
        yield _of_tokens(settings.tokens, "", step_tokens)
    if settings.max_steps:
        yield Length(step_tokens and settings.max_steps * step_tokens, "if every sample is full", settings.max_steps)
    if question.examples and (settings.epochs or not (settings.tokens or settings.max_steps)):
        each, epochs = tokens_per_example(question, settings), settings.epochs or 1
        tokens, how = (
            question.examples * each * epochs,
            f"{question.examples:,} examples x {each:,g} x {epochs:g} epochs",
        )
        if step_tokens is None:
            yield Length(tokens, how)
        else:
            per_epoch = n_steps(question.examples * each, step_tokens)
            yield Length(tokens, how, math.ceil(round(per_epoch * epochs, 6)), f"{per_epoch:,} an epoch x {epochs:g}")


def _of_tokens(tokens: int, how: str, step_tokens: int | None) -> Length:
    if step_tokens is None:
        return Length(tokens, how)
    return Length(tokens, how, n_steps(tokens, step_tokens), f"tokens / {step_tokens:,}, rounded up")
