"""Fitting whole samples to --seq-len, and keeping count of what is lost on the way."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from plimsoll.config.units import counted
from plimsoll.data.reading.rows import (
    BrokenRows,
    Chat,
    Example,
    Exchange,
    PlainText,
    Preference,
    PromptFormat,
    RowLocation,
    judged,
    kind_of,
)
from plimsoll.data.shards.corpus import Sample
from plimsoll.errors import InputError
from plimsoll.storage.files import Frozen, Record

# A stream's cursor holds these counts, and one with no such rows is stored as it always was.
_Rare = Annotated[int, Field(exclude_if=lambda count: not count)]
_LABELLED_0 = (
    "have a `label` of 0, which is taken for a class, and their replies are learned. If it marks a bad reply, write "
    "false in its place, or give --objective kto"
)
_LABELLED_BAD = "are left out, because they are marked as bad. To learn from those too, give --objective kto"
_TWO_FORMS = (
    "the chats are written in a chat template and the pairs are not, so the model learns two forms of prompt, and is "
    "then asked in only the first. --chat-template builtin writes all rows alike."
)


class RowCounts(Frozen):
    rows_read: int = 0
    rows_without_targets: int = 0
    rows_truncated: int = 0
    rows_broken: int = 0
    first_broken: str | None = None
    pairs_without_targets: _Rare = 0
    pairs_alike: _Rare = 0
    pairs_cut_alike: _Rare = 0
    pairs_halved: _Rare = 0
    """Those of which the chosen side is imitated."""
    rows_labelled_0: _Rare = 0
    rows_labelled_bad: _Rare = 0
    """They count among those without targets too."""

    def warnings(self, seq_len: int, packed: bool) -> list[str]:
        rows = counted(self.rows_read + self.rows_broken, "row")
        # With no figure, since `seq_len` is only a ceiling unless the user has given it.
        why = "they are empty or marked as bad" + ", or --seq-len cuts off their targets" * (not packed)
        fates = (
            (self.rows_broken, f"are broken, and are left out. The first is {self.first_broken}"),
            (self.rows_without_targets - self.rows_labelled_bad, f"are left out, because {why}"),
            (self.rows_labelled_bad, _LABELLED_BAD),
            *((count, f"are left out, because {why}") for count, why in self._pairs_left_out(seq_len)),
            (self.rows_truncated, f"are truncated at --seq-len {seq_len}"),
            (self.pairs_halved, "are pairs, of which only the chosen side is used"),
            (self.rows_labelled_0, _LABELLED_0),
        )
        return [f"{count:,} of {rows} {fate}." for count, fate in fates if count]

    def nothing_to_learn(self, name: str, seq_len: int) -> InputError:
        if self.rows_broken > self.rows_read:
            return InputError(f"{name} has no usable rows. The first is {self.first_broken}.", "Mend the rows.")
        if reasons := [f"in {count:,}, {why}" for count, why in self._pairs_left_out(seq_len) if count]:
            return InputError(
                f"No pair of {name} can be learned from: {'; '.join(reasons)}.",
                "Raise --seq-len if it cuts them. Otherwise check that a row has a prompt and two different replies.",
            )
        return InputError(
            f"None of the {self.rows_read:,} rows of {name} has a target token within --seq-len {seq_len}.",
            "Raise --seq-len if the prompts fill it. Otherwise check that the replies are not empty, marked or masked.",
        )

    def _pairs_left_out(self, seq_len: int) -> list[tuple[int, str]]:
        return [
            (self.pairs_without_targets, "a side has no target: it is empty, marked as bad, or cut off by --seq-len"),
            (self.pairs_alike, "the chosen and the rejected side are the same"),
            (self.pairs_cut_alike, f"the sides differ only past --seq-len {seq_len}"),
        ]


class TokenizationReport(RowCounts, Record):
    """What a pass over a source found."""

    longest: int
    longest_origin: str
    highest_id: int
    prompts: PromptFormat
    has_two_forms: Annotated[bool, Field(exclude_if=lambda has: not has)] = False
    """Whether there are chats, and also pairs that were kept out of their template."""

    def warnings(self, seq_len: int, packed: bool) -> list[str]:
        return super().warnings(seq_len, packed) + [_TWO_FORMS] * self.has_two_forms


class Fitter:
    def __init__(self, seq_len: int, packed: bool, skip_broken: bool, before: RowCounts | None = None) -> None:
        self._seq_len, self._packed = seq_len, packed
        before = before or RowCounts()
        self._counts = {name: count for name, count in before if name not in ("rows_broken", "first_broken")}
        self.broken = BrokenRows(skip_broken, before.rows_broken, before.first_broken)
        self._longest = self._highest_id = 0
        self._longest_origin = RowLocation("", 0)
        self._one_of_each_kind: dict[object, Example] = {}
        self._row: Example | None = None
        self._fates: set[str] = set()

    def fit(self, origin: RowLocation, example: Example, whole: Sample) -> Sample | None:
        """The sample as it is trained on, or `None` if it has nothing to teach. A row's samples come in turn."""
        if example is not self._row:
            self._row, self._fates = example, set()
            self._count("rows_read")
        if isinstance(example, Preference) and len(example.sides) == 2:
            return self._fit_pair(origin, example, whole.documents())
        if (said := judged(example)) in ("chosen", "label 0"):
            self._count("pairs_halved" if said == "chosen" else "rows_labelled_0")
        sample = whole if self._packed else replace(whole.part(0, self._seq_len), is_good=whole.is_good)
        # In a packed stream, even a text's only token has something before it to be predicted from.
        if not len(sample.tokens if self._packed and isinstance(example, PlainText) else sample.targets):
            self._count("rows_truncated" if "kept" in self._fates else "rows_without_targets")
            if said == "bad" and "kept" not in self._fates:
                self._count("rows_labelled_bad")
            return None
        self._keep(origin, example, sample, whole)
        return sample

    def _fit_pair(self, origin: RowLocation, example: Preference, wholes: list[Sample]) -> Sample | None:
        sides = [whole.part(0, self._seq_len) for whole in wholes]
        if len(wholes) == 2 and np.array_equal(wholes[0].tokens, wholes[1].tokens):
            self._count("pairs_alike")
        elif not all(len(side.targets) for side in sides):
            self._count("pairs_without_targets")
        elif np.array_equal(sides[0].tokens, sides[1].tokens):
            self._count("pairs_cut_alike")
        else:
            for side, whole in zip(sides, wholes, strict=True):
                self._keep(origin, example, side, whole)
            return Sample.pair(*sides)
        return None

    def _keep(self, origin: RowLocation, example: Example, sample: Sample, whole: Sample) -> None:
        self._fates.add("kept")
        if len(sample) < len(whole):
            self._count("rows_truncated")
        self._highest_id = max(self._highest_id, int(sample.tokens.max()), int(sample.labels.max()))
        if len(sample) > self._longest:
            self._longest, self._longest_origin = len(sample), origin
        self._one_of_each_kind.setdefault(kind_of(example), example)

    def _count(self, fate: str) -> None:
        """Once for a row, however many samples it has."""
        self._counts[fate] += fate not in self._fates
        self._fates.add(fate)

    def losses(self) -> RowCounts:
        return RowCounts(**self._counts, rows_broken=self.broken.count, first_broken=self.broken.first)

    def findings(self) -> TokenizationReport:
        examples = self._one_of_each_kind.values()
        return TokenizationReport(
            **self.losses().model_dump(),
            longest=self._longest,
            longest_origin=str(self._longest_origin),
            highest_id=self._highest_id,
            prompts=PromptFormat.leading(map(PromptFormat.of, examples)),
            has_two_forms=any(isinstance(each, Chat) for each in examples) and any(map(_is_raw_pair, examples)),
        )


def _is_raw_pair(example: Example) -> bool:
    return isinstance(example, Exchange) and example.chat is not None and example.style != "chat"


def require_embeddings(name: str, highest_id: int, embedding_rows: int) -> None:
    if highest_id >= embedding_rows:
        raise InputError(
            f"{name} has token id {highest_id:,}, and the model has {embedding_rows:,} embeddings.",
            "Give the --model or the --tokenizer that the ids were made for.",
        )
