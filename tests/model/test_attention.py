"""The attention operator, and its choice of kernel on GPUs as far as that can be checked without one."""

import itertools

import pytest
import torch
from torch.nn import functional

from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.ops import attention
from plimsoll.model.ops.attention import Boundaries
from support.kernels import as_on_a_gpu, plain_attention

T4, AMPERE = 7, 8


def problem(lengths, dtype=torch.float32, width=8):
    torch.manual_seed(0)
    tensors = [torch.randn(sum(lengths), heads, width, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]
    return tensors, torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def attend(tensors, ends, **options):
    heads_first = (each.transpose(0, 1)[None] for each in tensors)
    return attention.attend(None, *heads_first, None, boundaries=Boundaries(ends, ends, varlen=True), **options)[0][0]


def with_gradients(output, tensors):
    return output, *torch.autograd.grad(output, tensors, output.detach().cos())


def test_memory_is_linear_in_the_budget():
    with AllocationTracker() as memory:
        attend(*problem([64] * 64 + [63] * 64))
    assert memory.peak < (127 * 64) ** 2 / 8


def test_without_flash_attention_keys_are_expanded_and_enable_gqa_is_not_asked_for(monkeypatch):
    expected, calls, sdpa = attend(*problem([9, 4])), [], functional.scaled_dot_product_attention
    monkeypatch.setattr(attention, "_shares_keys", lambda *_, **__: False)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or sdpa(*a, **k))
    torch.testing.assert_close(attend(*problem([9, 4])), expected)
    assert [call["enable_gqa"] for call in calls] == [False, False]


@pytest.mark.parametrize(
    ("generation", "dtype", "width", "window", "kernel", "key_heads"),
    [
        (AMPERE, torch.float16, 8, None, "flash", 2),
        (AMPERE, torch.float16, 256, 3, "flash", 2),
        (AMPERE, torch.float16, 512, None, "efficient", 4),
        (AMPERE, torch.float32, 8, None, "efficient", 4),
        (T4, torch.float16, 8, None, "efficient", 4),
        (T4, torch.float16, 8, 40, "efficient", 4),
        (T4, torch.float16, 8, 3, None, None),
        (T4, torch.float16, 6, None, None, None),
    ],
)
def test_a_gpu_gets_one_call_of_the_kernel_that_it_has(generation, dtype, width, window, kernel, key_heads):
    tensors, ends = problem([40, 9, 4, 1], dtype, width)
    expected = with_gradients(plain_attention(*tensors, ends, 0.1, (window or 0) - 1), tensors)
    with as_on_a_gpu(generation) as calls:
        actual = with_gradients(attend(tensors, ends, sliding_window=window, scaling=0.1), tensors)
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)
    assert calls == [(f"{kernel} {direction}", key_heads) for direction in ("forward", "backward") if kernel]


@pytest.mark.parametrize("generation", [0, T4, AMPERE])
def test_one_graph_serves_any_lengths_on_every_kernel(generation):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    with as_on_a_gpu(generation), torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([40, 9, 4], [5], [70, 70]):
            tensors, ends = problem(lengths, torch.float16)
            for each in (*tensors, ends):
                torch._dynamo.mark_dynamic(each, 0)
            expected = with_gradients(plain_attention(*tensors, ends, 0.1), tensors)
            actual = with_gradients(compiled(tensors, ends, scaling=0.1), tensors)
            torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)


def test_compiled_backward_drops_what_forward_dropped():
    torch.compiler.reset()
    tensors, ends = problem([9, 4])
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    output, again = (compiled(tensors, ends, dropout=0.5) for _ in range(2))
    # The output is linear in the values, so under one mask their gradient gives it back.
    (of_values,) = torch.autograd.grad(output.sum(), tensors[2])
    assert (of_values * tensors[2]).sum().item() == pytest.approx(output.sum().item(), rel=1e-5)
    assert not torch.allclose(output, again)
