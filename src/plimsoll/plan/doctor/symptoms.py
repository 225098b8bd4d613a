"""The symptoms in a log, gathered line by line in bounded memory."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from plimsoll.config.settings import UTF8
from plimsoll.config.text import BLOCK_BYTES, text_stream
from plimsoll.errors import InputError
from plimsoll.plan.doctor.trends import Trends, Validation

SPIKING_NORM = 50.0

_LEVEL_MEMORY = 0.9
# A spike longer ago than this, in readings, has nothing to do with a rise.
_SPIKE_REACH = 10
_READINGS_TO_DIVERGE = 5

_LONGEST_LINE = 1 << 14
_LONGEST_QUOTE = 200
_MOST_RANKS = 64
_MOST_LINES_OF_AN_OBJECT = 32

# Lines are lowered before they are matched.
_VALUE = r"""['"]?\s*[:= ]\s*['"]?(?:tensor\()?([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|-?nan\b|-?inf|null\b)"""
_LOSS = re.compile(rf"(?<![\w/])(?:train(?:ing)?[_/])?loss{_VALUE}")
_NORM = re.compile(rf"(?:grad(?:ient)?[_ ]norm|gnorm|\| norm){_VALUE}")
# A limit on the norm is a setting, and no measurement.
_LIMIT = re.compile(r"(?:max|clip)\w*[-_ ]$")
_RATE = re.compile(rf"(?<![a-z_])(?:lr|learning[_ ]rate){_VALUE}")
_STEP = re.compile(r"""(?<![a-z])(?:step|iter|iteration)['"]?\s*[:= ]\s*['"]?(\d{1,3}(?:,\d{3})+\b|\d{1,18})""")
_EPOCH = re.compile(rf"epoch{_VALUE}")
_VALIDATION_LOSS = re.compile(rf"(?:\b(?:eval|val)[_/ ]|^validation\W+step [\d,]+: )loss{_VALUE}")
# In Plimsoll's names and in TRL's. Those of a validation have a prefix.
_OF_PREFERENCES = {
    trend: re.compile(rf"(?<![\w/])(?:train/)?(?:{names}){_VALUE}(%?)")
    for trend, names in {
        "accuracy": "reward[_ ]accuracy|rewards/accuracies",
        "margin": "reward_margin|rewards/margins",
        "chosen_reward": "reward_chosen|rewards/chosen",
        "chosen_log_prob": "logp_chosen|logps/chosen",
        "lr": "lr|learning[_ ]rate",
    }.items()
}
_RETRIES = re.compile(r'"oom_retries": ([1-9]\d{0,8})')
_EVALUATION = re.compile(r"\b(?:eval|val|valid|validation|evaluation)\b[^=|]*$|\b(?:test|best|lowest) $")
# The ids of devices are the same on every rank, and so are the shape and the first tokens of a batch.
_EXAMPLES = re.compile(
    r"rank[ =:]*(\d+)\W*(?:(?![a-z0-9_ ]*(?:device|gpu|cpu|token|input_ids))"
    r"[a-z0-9_ ]*(?:ids|indices|idx|samples|examples)\W*)?(?:tensor\()?\[(\d+(?:, *\d+)+)"
)
# Where a size is followed by its share, the share counts.
_ACTIVATIONS = re.compile(
    r"activations?\b(?! checkpoint)[^\d,;]{0,30}(?:\d+\.?\d* ?gi?b\W{1,3}(?=[\d.]+ ?%))?(\d+\.?\d*) ?(%|gi?b)"
    r"|(\d+\.?\d*) ?(%|gi?b)[a-z ]{0,30}activations"
)
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogPoint(NamedTuple):
    where: str
    loss: float
    grad_norm: float | None


@dataclass(frozen=True)
class Divergence:
    """The curve ends in NaN, or far above its level."""

    lowest: float | None
    last_finite: LogPoint | None
    first_nan: LogPoint | None
    spike: LogPoint | None
    """A gradient spike that came first, while the loss was still at its level."""

    @property
    def climbed(self) -> bool:
        return self.last_finite is not None and self.lowest is not None and self.last_finite.loss > 1.1 * self.lowest


class Curve:
    """Follows the loss, and keeps only the moments that a rule could ask about."""

    def __init__(self) -> None:
        self.last: LogPoint | None = None
        self.jump: tuple[LogPoint, LogPoint] | None = None
        """The first gradient spike that the loss jumped after, and that jump."""
        self.restart()

    def restart(self) -> None:
        """The log goes back to an earlier step, whose higher loss is no rise."""
        self.last = None
        self._level: float | None = None
        self._lowest: float | None = None
        self._last_finite: LogPoint | None = None
        self._first_nan: LogPoint | None = None
        self._spike: LogPoint | None = None
        self._calm_since_spike = self._raised = 0

    def add(self, reading: LogPoint) -> None:
        before, self.last = self.last, reading
        if self.jump is None and before and _spikes(before) and _is_above(reading, max(before.loss, self._level or 0)):
            self.jump = (before, reading)
        if not math.isfinite(reading.loss):
            self._first_nan = self._first_nan or reading
            return
        self._first_nan, self._last_finite = None, reading
        if self._level is not None and _is_above(reading, self._level):
            self._raised += 1
        else:
            self._settle(reading)

    @property
    def divergence(self) -> Divergence | None:
        last, level = self._last_finite, self._level or 0
        is_far = last is not None and self._raised >= _READINGS_TO_DIVERGE and last.loss > max(1.5 * level, level + 1)
        if self._first_nan is None and not is_far:
            return None
        spike = self._spike if self._calm_since_spike <= _SPIKE_REACH else None
        return Divergence(self._lowest, last, self._first_nan, spike)

    def _settle(self, reading: LogPoint) -> None:
        loss, level = reading.loss, self._level
        self._level = loss if level is None else _LEVEL_MEMORY * level + (1 - _LEVEL_MEMORY) * loss
        self._lowest = self._level if self._lowest is None else min(self._lowest, self._level)
        self._raised = 0
        self._calm_since_spike += 1
        if _spikes(reading):
            self._spike, self._calm_since_spike = reading, 0


def _spikes(reading: LogPoint) -> bool:
    # A norm that is not finite is an overflow, and such a step is skipped.
    return reading.grad_norm is not None and SPIKING_NORM < reading.grad_norm < math.inf


def _is_above(reading: LogPoint, level: float) -> bool:
    """By a share and by a margin: the first alone would alarm near zero, and the second alone at the start."""
    return not reading.loss <= level + abs(level) / 4 + 0.25


class Sign(Enum):
    """What torch, transformers, peft, DeepSpeed or Plimsoll prints about a fault."""

    OUT_OF_MEMORY = (
        r"outofmemoryerror|(?:^|: |cuda |hip |backend )out of memory|cuda oom|can't allocate memory"
        r"|tokens do not fit in memory"
    )
    NO_BF16 = (
        r"(?:bf16|bfloat16)\W+(?:is )?(?:not implemented|not supported|only supported)|not support (?:bf16|bfloat16)"
    )
    NOTHING_TRAINABLE = r"(?<![\w-])(?<!non )trainable param\w*\s*[:=]?\s*0(?![.,]?\d)"
    CUDA_IN_A_FORK = r"re-initialize cuda in forked"
    MIXED_DEVICES = r"expected all tensors to be on the same device"


_ANY_SIGN = re.compile("|".join(f"(?P<{sign.name}>{sign.value})" for sign in Sign))


@dataclass
class Symptoms:
    curve: Curve = field(default_factory=Curve)
    trends: Trends = field(default_factory=Trends)
    signs: dict[Sign, str] = field(default_factory=dict)
    """The first line with each sign. An OOM that training went on after is counted below instead."""
    recovered_ooms: int = 0
    activations: tuple[float, str] | None = None
    """What a memory profile gave them: a number, and `%` or a size's unit."""
    same_examples: tuple[int, int, str] | None = None
    """Two ranks, and the indices that both drew."""
    audited_rate: float | None = None


def read_log(path: Path, audit_step: int | None = None, encoding: str = UTF8) -> Symptoms:
    try:
        with path.open("rb") as raw:
            return gather(_lines(raw, path, encoding), audit_step)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.", "Give --log a text file.") from None


def gather(lines: Iterable[str], audit_step: int | None = None) -> Symptoms:
    reader = _Reader(audit_step)
    for number, line in _with_objects_joined(lines):
        reader.read(number, _ESCAPES.sub("", line) if "\x1b" in line else line)
    reader.close_reading()
    return reader.symptoms


def _lines(raw: io.BufferedReader, path: Path, encoding: str) -> Iterator[str]:
    """A log may be a pipe, which cannot be read twice."""
    file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    text = text_stream(iter(lambda: file.read(BLOCK_BYTES), b""), str(path), encoding)
    return iter(lambda: text.readline(_LONGEST_LINE), "")


def _with_objects_joined(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """transformers' trainer_state.json gives each number of a step a line of its own."""
    held: list[tuple[int, str]] = []
    for number, line in enumerate(lines, start=1):
        bare = line.strip()
        if held and bare in ("}", "},"):
            yield held[0][0], " ".join(text for _, text in held)
            held = []
        elif held and bare.startswith('"') and len(held) < _MOST_LINES_OF_AN_OBJECT:
            held.append((number, bare))
        else:
            yield from held
            held = [(number, bare)] if bare == "{" else []
            if not held:
                yield number, bare
    yield from held


class _Reader:
    def __init__(self, audit_step: int | None) -> None:
        self.symptoms = Symptoms()
        self._audit_step = audit_step
        self._step, self._step_line = 0, ""
        self._has_detailed_steps = False
        self._examples: dict[str, int] = {}
        self._open: tuple[int | None, LogPoint] | None = None
        """The last reading and its step. Its gradient norm may be yet to come, on a line of its own."""
        self._early_norm: tuple[int | None, float] | None = None
        """One that came before its step's loss."""

    def read(self, number: int, line: str) -> None:
        lowered = line.lower()
        if self._audit_step is not None and (rate := _RATE.search(lowered)) and _step(lowered) == self._audit_step:
            self.symptoms.audited_rate = _number(rate[1])
        loss = _LOSS.search(lowered) if "loss" in lowered else None
        if loss and _is_a_training_step(lowered, loss.start()):
            self._add_reading(number, lowered, _number(loss[1]))
        elif loss is None and "norm" in lowered and (norm := _norm(lowered)) is not None:
            self._add_norm(_step(lowered), norm)
        if "val" in lowered and (validation := _VALIDATION_LOSS.search(lowered)):
            self._add_validation(number, _step(lowered), _number(validation[1]))
        # A progress bar leaves its line open for the error that ends it. To search every step's line would be slow.
        if loss is None or "error" in lowered or "trainable" in lowered:
            self._look_for_signs(lowered, line)

    def _add_reading(self, number: int, line: str, loss: float) -> None:
        symptoms, step, norm = self.symptoms, _step(line), _norm(line)
        if step is not None or norm is not None or _RATE.search(line):
            self._has_detailed_steps = True
        elif self._has_detailed_steps and math.isfinite(loss):
            return  # A summary, such as the Trainer's or wandb's, which would pass for a recovery.
        self.close_reading()
        early, self._early_norm = self._early_norm, None
        if norm is None and early and _may_be_one(step, early[0]):
            norm = early[1]
        if step is not None:
            # The lines of several ranks may cross by a step, and some trainers count the steps of each epoch anew.
            if step < self._step - 1 and not _epoch(line) > _epoch(self._step_line):
                symptoms.curve.restart()
                symptoms.trends.go_back_to(step)
            self._step, self._step_line = step, line
        self._open = step, LogPoint(f"line {number}" if step is None else f"step {step}", loss, norm)
        self._add_to_trends(step, line, loss)
        if symptoms.signs.pop(Sign.OUT_OF_MEMORY, None):
            symptoms.recovered_ooms += 1
        if retries := _RETRIES.search(line):
            symptoms.recovered_ooms += int(retries[1])

    def _add_to_trends(self, step: int | None, line: str, loss: float) -> None:
        trends = self.symptoms.trends
        trends.loss.add(step, loss)
        for name, pattern in _OF_PREFERENCES.items() if "reward" in line else ():
            if found := pattern.search(line):
                getattr(trends, name).add(step, _number(found[1]) / (100 if found[2] else 1))

    def _add_validation(self, number: int, step: int | None, loss: float) -> None:
        validations = self.symptoms.trends.validations
        # Each rank may print it.
        if math.isfinite(loss) and not (validations and (validations[-1].step, validations[-1].loss) == (step, loss)):
            validations.append(Validation(step, f"line {number}" if step is None else f"step {step}", loss))

    def _add_norm(self, step: int | None, norm: float) -> None:
        if self._open and self._open[1].grad_norm is None and _may_be_one(step, self._open[0]):
            self._open = self._open[0], self._open[1]._replace(grad_norm=norm)
        # Another rank may repeat that of a step that has its norm.
        elif step is None or not self._open or step != self._open[0]:
            self._early_norm = step, norm

    def close_reading(self) -> None:
        if self._open is None:
            return
        (_, reading), self._open = self._open, None
        # The Trainer leaves NaN losses out of its mean, and prints the mean of none as 0.
        if reading.loss == 0 and math.isnan(reading.grad_norm or 0):
            reading = reading._replace(loss=math.nan)
        self.symptoms.curve.add(reading)

    def _look_for_signs(self, lowered: str, line: str) -> None:
        symptoms = self.symptoms
        for found in _ANY_SIGN.finditer(lowered):
            quote = "".join(filter(str.isprintable, line[:_LONGEST_QUOTE]))
            symptoms.signs.setdefault(Sign[str(found.lastgroup)], quote)
        if "activation" in lowered and (profile := _ACTIVATIONS.search(lowered)):
            symptoms.activations = (float(profile[1] or profile[3]), profile[2] or profile[4])
        if "rank" in lowered and symptoms.same_examples is None and (drawn := _EXAMPLES.search(lowered)):
            self._compare_examples(int(drawn[1]), drawn[2])

    def _compare_examples(self, rank: int, indices: str) -> None:
        earlier = self._examples.setdefault(indices, rank)
        if earlier != rank:
            self.symptoms.same_examples = (earlier, rank, indices[:_LONGEST_QUOTE])
        if len(self._examples) > _MOST_RANKS:
            del self._examples[next(iter(self._examples))]


def _is_a_training_step(line: str, loss_at: int) -> bool:
    # The Trainer's closing line has the mean of the whole run, and a step of Plimsoll's with no targets has no loss.
    if "train_runtime" in line or '"targets": 0,' in line:
        return False
    return not _EVALUATION.search(line, max(0, loss_at - 60), loss_at)


def _step(line: str) -> int | None:
    found = _STEP.search(line)
    return int(found[1].replace(",", "")) if found else None


def _may_be_one(step: int | None, other: int | None) -> bool:
    return step is None or other is None or step == other


def _norm(line: str) -> float | None:
    found = _NORM.search(line)
    while found and _LIMIT.search(line, max(0, found.start() - 12), found.start()):
        found = _NORM.search(line, found.end())
    return _number(found[1]) if found else None


def _epoch(line: str) -> float:
    found = _EPOCH.search(line)
    return _number(found[1]) if found else math.nan


def _number(text: str) -> float:
    return math.nan if text == "null" else float(text)
