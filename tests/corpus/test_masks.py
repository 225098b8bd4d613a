"""Masked shards against plain lists."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from plimsoll.data.shards.corpus import LaidOutShard, TokenFiles, Windows
from plimsoll.data.shards.mix import MaskedRows, MaskedStream, as_mask
from support.mixes import samples_of

# A row: the length of its prompt, that of its reply, and whether it is masked.
ROW = st.tuples(st.integers(1, 5), st.integers(1, 4), st.booleans())


def write_shards(folder, shards):
    """The files, the mask, and the tokens and labels of the rows that it keeps."""
    ids, laid_out, mask, kept, number, position = itertools.count(), [], [], [], 0, 0
    for name, rows in enumerate(shards):
        columns = {"index": [], "tokens": [], "labels": []}
        for prompt, reply, is_masked in rows:
            tokens = list(itertools.islice(ids, prompt + reply))
            labels = [-100] * prompt + tokens[prompt:]
            columns["index"] += [len(columns["tokens"]), len(tokens), reply]
            columns["tokens"] += tokens
            columns["labels"] += labels
            mask += [(number, position, len(tokens))] * is_masked
            kept += [(tokens, labels)] * (not is_masked)
            number, position = number + 1, position + len(tokens)
        for kind, values in columns.items():
            np.array(values, "<i4").tofile(folder / f"{name}.{kind}")
        laid_out.append(LaidOutShard(name=str(name), rows=len(rows), tokens=len(columns["tokens"]), labelled=True))
    return TokenFiles(folder, laid_out), as_mask(mask), kept


def as_lists(corpus):
    return [(sample.tokens.tolist(), sample.labels.tolist()) for sample in samples_of(corpus)]


@settings(max_examples=150, deadline=None, database=None, derandomize=True)
@given(st.lists(st.lists(ROW, min_size=1, max_size=4), min_size=1, max_size=3), st.integers(2, 9))
def test_rows_and_windows_are_those_of_the_kept_rows(shards, seq_len):
    with tempfile.TemporaryDirectory() as folder:
        files, mask, kept = write_shards(Path(folder), shards)
        stream = MaskedStream(files, mask, {})
        truncated = [(tokens[:seq_len], labels[:seq_len]) for tokens, labels in kept]
        assert as_lists(MaskedRows(stream, seq_len)) == [row for row in truncated if max(row[1]) >= 0]
        if kept:
            tokens, labels = (list(itertools.chain(*column)) for column in zip(*kept, strict=True))
            starts = range(0, len(tokens) - 1, seq_len)
            windows = [(tokens[start : start + seq_len], labels[start : start + seq_len]) for start in starts]
            assert as_lists(Windows(stream, seq_len)) == windows
