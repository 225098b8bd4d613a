import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.families import LogitTransform
from plimsoll.model.ops.layers import Accumulator, FusedHead
from support.compiler import without_code_generation

PLAIN = LogitTransform()


def problem(rows=37, width=16, vocabulary=300, bias=False, size=1.0):
    torch.manual_seed(0)
    hidden = (size * torch.randn(rows, width)).requires_grad_()
    return hidden, torch.nn.Linear(width, vocabulary, bias=bias), torch.randint(vocabulary, (rows,))


def exact(hidden, head, targets, transform=PLAIN):
    logits = transform.scale * functional.linear(hidden.double(), *(p.double() for p in head.parameters()))
    if transform.cap:
        logits = transform.cap * torch.tanh(logits / transform.cap)
    return functional.cross_entropy(logits, targets, reduction="sum")


def relative_errors(loss, expected, inputs, factor=1.0):
    pairs = zip(*(torch.autograd.grad(each * factor, inputs) for each in (loss, expected)), strict=True)
    return [((actual - wanted).norm() / wanted.norm()).item() for actual, wanted in pairs]


@pytest.mark.parametrize("size", [1.0, 300.0])
@pytest.mark.parametrize("chunk", [1, 8, 100])
@pytest.mark.parametrize("transform", [PLAIN, LogitTransform(scale=0.3), LogitTransform(scale=2.0, cap=30.0)])
def test_loss_and_gradients_equal_float64(transform, chunk, size):
    hidden, head, targets = problem(bias=True, size=size)
    fused, expected = FusedHead(head, transform), exact(hidden, head, targets, transform)
    loss = fused(hidden, targets, chunk)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert max(relative_errors(loss, expected, [hidden, *head.parameters()], factor=0.01)) < 2e-5
    with torch.no_grad():
        assert fused(hidden, targets, chunk).item() == loss.item()


@pytest.mark.parametrize("factor", [1 / 262_144, 65_536 / 262_144, 65_536.0])
def test_fp16_keeps_the_gradients_of_improbable_tokens_at_any_scale(factor):
    hidden, head, targets = problem(rows=8, width=8, vocabulary=49_152)
    with torch.autocast("cpu", torch.float16):
        loss = FusedHead(head, PLAIN)(hidden, targets, 4)
    actual, wanted = (
        torch.autograd.grad(each * factor, head.weight)[0] for each in (loss, exact(hidden, head, targets))
    )
    never_a_target = ~torch.isin(torch.arange(49_152), targets)
    assert (actual - wanted)[never_a_target].norm() < 2e-3 * wanted[never_a_target].norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_half_precision_does_not_overflow_on_a_common_target_and_an_outlier_channel(dtype, tolerance):
    hidden, head, targets = problem(rows=512)
    with torch.no_grad():
        hidden[:, 0], head.weight[:, 0], targets[:] = 500.0, 0.0, 7
    with torch.autocast("cpu", dtype):
        loss = FusedHead(head, PLAIN)(hidden, targets, 512)
    assert max(relative_errors(loss, exact(hidden, head, targets), [hidden, head.weight])) < tolerance


@pytest.mark.parametrize(("frozen", "products"), [(False, 3), (True, 2)])
def test_no_product_is_repeated_and_full_logits_never_exist(frozen, products):
    hidden, head, targets = problem(rows=2048, vocabulary=1000)
    head.requires_grad_(not frozen)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as flops, AllocationTracker() as memory:
        FusedHead(head, PLAIN)(hidden, targets, 64).backward()
    assert flops.get_total_flops() == products * 2 * 2048 * 16 * 1000
    assert memory.peak < 0.1 * 2048 * 1000 * 4
    assert (head.weight.grad is None) == frozen


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_the_weights_gradient_goes_straight_into_its_total(dtype, tolerance, is_compiled):
    hidden, head, targets = problem(rows=33, bias=True, size=3.0)
    transform = LogitTransform(scale=2.0, cap=5.0)
    fused, expected = FusedHead(head, transform), exact(hidden, head, targets, transform)
    head.weight.grad, fused.is_compiled = torch.ones_like(head.weight), is_compiled
    fused.accumulator = Accumulator(head.weight.detach().to(dtype), head.weight.grad, fp32_output=False)
    with without_code_generation(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = fused(hidden, targets, 8, 0.25)
    (0.25 * loss).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    wanted = torch.autograd.grad(0.25 * expected, [hidden, head.weight, head.bias])
    for actual, each in zip((hidden.grad, head.weight.grad - 1, head.bias.grad), wanted, strict=True):
        assert (actual - each).norm() < tolerance * each.norm()


def test_the_compiled_loss_stores_no_logits_in_fp32():
    hidden, head, targets = problem(rows=256, vocabulary=4000)
    fused = FusedHead(head, PLAIN)
    fused.is_compiled = True
    with torch.autocast("cpu", torch.bfloat16):
        loss, (code,) = run_and_get_code(fused, hidden, targets, 128)
    assert max(relative_errors(loss, exact(hidden, head, targets), [hidden, head.weight])) < 3e-2
    allocations = re.findall(r"= empty_strided_cpu\(\((.*?)\)", code)
    assert allocations and not any("4000" in sizes for sizes in allocations)


def test_an_odd_vocabulary_leaves_the_large_matmuls_aligned(monkeypatch):
    hidden, head, targets = problem(vocabulary=1029)
    outputs, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *inputs, out: outputs.append(out) or mm(*inputs, out=out))
    with torch.autocast("cpu", torch.float16):
        FusedHead(head, PLAIN)(hidden, targets, 64)
    assert [(out.shape[1], out.stride(0)) for out in outputs] == [(1024, 1088), (5, 1088)]


def test_a_micro_batch_with_no_targets_has_a_loss_and_gradients_of_zero():
    hidden, head, targets = problem(rows=0)
    loss = FusedHead(head, PLAIN)(hidden, targets, 8)
    loss.backward()
    assert loss.item() == head.weight.grad.abs().max() == 0
