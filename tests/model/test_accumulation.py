"""Gradients go straight into their fp32 totals, and weights are cast once a step."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from plimsoll.model.ops.layers import Accumulators, accumulate
from support.counting import Operators
from support.faults import watching
from support.runs import column, id_rows, train, write_jsonl


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 8, padding_idx=3), nn.Linear(8, 6), Conv1D(8, 6), nn.Linear(8, 11, False))
    model[3].weight = model[0].weight
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return model


def accumulated(model, dtype):
    for ids in ([[1, 3, 1, 5]], [[3, 2], [7, 7]]):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            model(torch.tensor(ids)).float().square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_equals_autocast_and_autograd_and_follows_an_update(dtype):
    ours, plain = layers(), layers()
    accumulators = Accumulators(ours, dtype, fp32_output=False)
    for _ in range(2):
        torch.testing.assert_close(accumulated(ours, dtype), accumulated(plain, dtype))
        for parameter in (*ours.parameters(), *plain.parameters()):
            parameter.data.mul_(0.5)
        for weight, cast in accumulators.casts.items():
            cast.copy_(weight.detach())
    accumulators.remove()
    assert repr(ours) == repr(plain)


def test_a_layer_outside_autocast_computes_in_fp32():
    ours, plain = layers(), layers()
    Accumulators(ours, torch.bfloat16, fp32_output=False)
    torch.testing.assert_close(accumulated(ours, torch.float32), accumulated(plain, torch.float32))


def test_on_cuda_it_is_one_matmul_into_the_total():
    total, half = torch.empty(4, 4, device="meta"), torch.empty(4, 4, device="meta", dtype=torch.bfloat16)
    with Operators() as operators:
        accumulate(total, half.T, half, fp32_output=True, factor=0.5)
    assert (operators.kernels, operators.matmuls) == (1, 1)


class WeightCasts(Operators):
    """The weights' sizes are those of no activation."""

    def __init__(self):
        super().__init__()
        self.casts = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        sources = args[1] if name == "_foreach_copy_" else args[:1] if name == "_to_copy" else ()
        self.casts += sum(each.shape in ((48, 32), (32, 48), (257, 32)) for each in sources)
        return func(*args, **kwargs or {})


def test_a_weight_is_cast_once_a_step_however_many_micro_batches_there_are():
    seen = {}
    with WeightCasts() as operators, watching(lambda moment: seen.setdefault(moment.step, operators.casts) and None):
        data = write_jsonl("rows.jsonl", id_rows([9] * 8))
        rows = train("run", data=data, micro_tokens=18, precision="bf16", max_steps=3)
    assert column(rows, "micro_batches") == [4] * 3
    # Three in each of two feed-forward layers, and the head.
    assert seen[3] - seen[2] == 7
