"""The data that a preset brings with it."""

from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import plimsoll
from support.runs import assert_identical, write_jsonl

FORMER_DATA = "cerebras/SlimPajama-627B"
SHRUNK = {"preset": "small", "layers": 1, "hidden": 32, "heads": 2, "ffn": 32, "tokenizer": "bytes"}
RUN = SHRUNK | {"seq_len": 32, "batch_size": 2, "max_steps": 2}
ROWS = [{"text": f"Ship {number} draws {number % 29} feet.", "id": f"<{number}>", "score": 3.5} for number in range(50)]
CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: data/*/*}]
- config_name: sample-10BT
  data_files: [{split: train, path: sample/10BT/*}]
---
"""


@pytest.fixture(autouse=True)
def _corpora(hub, _in_own_folder):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    repo = hub.create("HuggingFaceFW/fineweb-edu", "dataset", private=False)
    repo.write("README.md", CARD.encode())
    repo.write("data/CC-MAIN-2024-10/000_00000.parquet", Path("rows.parquet").read_bytes(), large=True)
    lines = write_jsonl("rows.jsonl", ROWS[:20]).read_bytes()
    hub.create(FORMER_DATA, "dataset", private=False).write("train/chunk1/0.jsonl", lines, large=True)


def test_a_preset_streams_fineweb_edu():
    result = plimsoll.train(**RUN)
    assert (result.out, result.step) == (Path("runs/small-fineweb-edu"), 2)


def test_a_run_on_other_data_keeps_it_when_resumed_by_its_folder():
    plimsoll.train(**RUN, data=FORMER_DATA, stop_after_steps=1)
    result = plimsoll.train(**RUN, out="runs/small-SlimPajama-627B")
    assert (result.out, result.step) == (Path("runs/small-SlimPajama-627B"), 2)
    plimsoll.train(**RUN, data=FORMER_DATA, out="unbroken")
    assert_identical(result.out, "unbroken")
