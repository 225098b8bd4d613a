"""Packing the rows of a stream's pool into windows. What is left over waits in the cursor, as text."""

import base64
from dataclasses import replace

import numpy as np

from plimsoll.data.reading.rows import Example, PlainText
from plimsoll.data.shards.corpus import BEGINS, BOUND, GOES_ON, RowKind, Sample, joined


def with_seams(example: Example, whole: Sample, follows: bool, longest: int) -> Sample:
    """`follows` says that it comes right after the row before it in its file. One that stays whole is truncated."""
    stays_whole = RowKind.of(example, follows) >= RowKind.WHOLE or len(whole.targets) < len(whole) - 1
    sample = whole.part(0, longest) if stays_whole else whole
    seams = np.full(len(sample), BOUND if stays_whole else GOES_ON, np.uint8)
    seams[:1] = GOES_ON if follows and isinstance(example, PlainText) and not example.opens else BEGINS
    return replace(sample, seams=seams)


def pack(
    remainder: str, samples: list[Sample], seq_len: int, ends_epoch: bool, has_seams: bool
) -> tuple[list[Sample], str]:
    """The windows, and the remainder for the next pool."""
    text = joined([_decode(remainder, has_seams), *samples])
    text = replace(text, labels=text.tokens) if np.array_equal(text.tokens, text.labels) else text
    used = len(text) if ends_epoch else len(text) - len(text) % seq_len
    # A last window of one token would have nothing to predict.
    windows = (text.window(start, start + seq_len) for start in range(0, used - 1, seq_len))
    return list(filter(len, windows)), _encode(text.window(used, len(text)))


def _encode(sample: Sample) -> str:
    arrays = [each for each in (sample.tokens, sample.labels, sample.seams) if each is not None]
    return base64.b64encode(np.concatenate(arrays).astype("<i4").tobytes()).decode()


def _decode(text: str, has_seams: bool) -> Sample:
    arrays = np.frombuffer(base64.b64decode(text), dtype="<i4").reshape(3 if has_seams else 2, -1)
    return Sample(arrays[0], arrays[1], arrays[2].astype(np.uint8) if has_seams else None)
