"""The choice of kernel on GPUs, as far as it can be checked without one."""

import inspect
import itertools

import pytest
import torch
from torch.nn import functional

from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model import attention
from plimsoll.model.layout import Layout

CPU = torch.device("cpu")


def attend(lengths, **options):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, sum(lengths), 8) for heads in (4, 2, 2))
    return attention.attend(None, query, key, value, None, layout=Layout(lengths, CPU), **options)[0]


def test_memory_is_linear_in_the_budget():
    with AllocationTracker() as memory:
        attend([64] * 64 + [63] * 64)
    assert memory.peak < (127 * 64) ** 2 / 8


def test_without_flash_attention_keys_are_expanded_and_enable_gqa_is_not_asked_for(monkeypatch):
    expected, calls, sdpa = attend([9, 4]), [], functional.scaled_dot_product_attention
    monkeypatch.setattr(attention, "_fuses_grouped_queries", lambda *_, **__: False)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or sdpa(*a, **k))
    torch.testing.assert_close(attend([9, 4]), expected)
    assert [call["enable_gqa"] for call in calls] == [False, False]


@pytest.mark.skipif(not attention._varlen_takes_windows(), reason="this torch's varlen_attn is not used")
@pytest.mark.parametrize("window", [None, 3])
def test_the_variable_length_kernel_is_called_as_it_is_documented(window, monkeypatch):
    signature = inspect.signature(attention.varlen_attn)

    def by_its_documentation(*args, **kwargs):
        call = signature.bind(*args, **kwargs).arguments
        (left, right), outputs = call["window_size"], []
        assert (call["cu_seq_q"].dtype, call["max_q"], right) == (torch.int32, 9, 0)
        for start, stop in itertools.pairwise(call["cu_seq_q"].tolist()):
            behind = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
            mask = (behind >= 0) & ((behind <= left) | (left < 0))
            heads_first = (call[name][start:stop].transpose(0, 1) for name in ("query", "key", "value"))
            outputs.append(functional.scaled_dot_product_attention(*heads_first, mask, scale=call["scale"]))
        return torch.cat(outputs, dim=1).transpose(0, 1)

    expected = attend([9, 4], sliding_window=window, scaling=0.7)
    monkeypatch.setattr(attention, "_has_flash", lambda _: True)
    monkeypatch.setattr(attention, "varlen_attn", by_its_documentation)
    monkeypatch.setattr(attention, "_by_group", None)
    torch.testing.assert_close(attend([9, 4], sliding_window=window, scaling=0.7), expected)
