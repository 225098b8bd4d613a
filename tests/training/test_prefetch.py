"""The next step is read, hashed and collated on another thread, and that changes nothing."""

import threading
from dataclasses import fields
from unittest import mock

import pytest
import torch

from plimsoll.data.sampling.batches import Batch, StepLoader, collate, synthetic_samples
from support.faults import on_step
from support.runs import assert_identical, ragged_file, train, write_jsonl

FEEDS = {
    "rows": {"data": "ragged.jsonl"},
    "stream": {"data": "ragged.jsonl", "streaming": True, "max_steps": 5},
    "growing": {"data": "text.jsonl", "auto_grow": True, "grow_plan": "16,32", "grow_every_steps": 3, "seq_len": 32},
}


def test_a_batch_is_tensors_only():
    batch = collate(synthetic_samples([3, 2], 9), "pad")
    assert all(isinstance(getattr(batch, field.name), torch.Tensor | None) for field in fields(Batch))
    assert batch.boundaries.tolist() == [0, 3, 6]
    assert batch.attention_mask.tolist() == [[1, 1, 1], [1, 1, 0]]
    assert batch.target_positions.tolist() == [0, 1, 3]
    assert batch.moved(lambda tensor: tensor.to("meta")).host_boundaries.tolist() == [0, 3, 6]


@pytest.mark.parametrize("feed", FEEDS)
def test_only_the_first_step_is_collated_on_the_steps_own_thread(feed):
    ragged_file()
    write_jsonl("text.jsonl", [{"text": "a harbour " * 400}])
    on_main = []

    def noting(*call):
        on_main.append(threading.current_thread() is threading.main_thread())
        return collate(*call)

    def forget_the_probe(step, _):
        if step.number == 1:
            on_main.clear()

    with mock.patch("plimsoll.data.sampling.batches.collate", noting), on_step("before", forget_the_probe):
        rows = train("run", micro_tokens=64, **FEEDS[feed])
    assert sum(on_main) == rows[0]["micro_batches"] < len(on_main)
    with mock.patch.object(StepLoader, "_prepare", side_effect=MemoryError):
        train("without", micro_tokens=64, **FEEDS[feed])
    assert_identical("run", "without")
