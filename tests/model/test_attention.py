"""The attention operator, and its choice of kernel on GPUs as far as that can be checked without one."""

import gc
import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.model.ops import attention
from plimsoll.model.ops.blockwise import BlockwiseKernel
from plimsoll.objectives.base import CausalLm
from support.attention import KINDS, assert_is_right, attended, problem
from support.compiler import without_code_generation
from support.kernels import as_on_a_gpu, choosing_as_for_a_gpu
from support.models import FAST, save_model, tiny_model
from support.reference import loss_per_target
from support.runs import id_rows, train, write_jsonl

CPU, T4, AMPERE = 0, 7, 8
ROWS = id_rows([17, 9, 3])
FLASH, EFFICIENT = ("flash", 2), ("efficient", 4)
KERNELS = {
    "plain": (EFFICIENT, FLASH),
    "a window": (None, FLASH),
    "a window that no sample fills": (EFFICIENT, FLASH),
    "sinks": (EFFICIENT, FLASH),
    "sinks and a window": (None, FLASH),
    "heads of 256 and a window": (None, FLASH),
    **dict.fromkeys(["heads of 512", "heads of 208", "narrower values", "wider values"], (EFFICIENT, EFFICIENT)),
}
"""On a T4 and on Ampere in 16 bits, each with the number of heads of the keys that it is given."""


def both_directions(kernel):
    return [(f"{kernel[0]} {direction}", kernel[1]) for direction in ("forward", "backward") if kernel]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_right_and_a_gpu_gets_one_call_of_the_kernel_that_it_has(kind):
    on_a_t4, on_ampere = KERNELS.get(kind, (None, None))
    for generation, dtype, kernel in [
        (CPU, torch.float32, None),
        (T4, torch.float16, on_a_t4),
        (AMPERE, torch.bfloat16, on_ampere),
        (AMPERE, torch.float32, on_a_t4),
    ]:
        with as_on_a_gpu(generation) as calls:
            assert_is_right(dtype, **KINDS[kind])
        assert calls == both_directions(kernel)


@pytest.mark.parametrize("kind", ["plain", "sinks and a window"])
def test_one_graph_serves_any_lengths_on_every_kernel(kind):
    torch.compiler.reset()
    compiled = torch.compile(attended, backend="aot_eager", fullgraph=True)

    def run(tensors, ends, **options):
        for each in (*tensors[:3], ends):
            torch._dynamo.mark_dynamic(each, 0)
        return compiled(tensors, ends, **options)

    for generation, lengths in itertools.product((CPU, T4, AMPERE), ([40, 9, 4], [5], [170, 170])):
        with as_on_a_gpu(generation), torch._dynamo.config.patch(error_on_recompile=True):
            assert_is_right(torch.float16, run=run, lengths=lengths, **KINDS[kind])


@pytest.mark.parametrize("kind", ["plain", "sinks", "wider values"])
def test_the_operators_give_what_they_promise_the_compiler(kind):
    tensors, ends = problem([9, 4], torch.float16, **KINDS[kind])
    call = [(tensors[3:] or [None])[0], ends, ends, True, 0.1, 0.0, None, None, False, False]
    for generation in (T4, AMPERE):
        with as_on_a_gpu(generation), torch.no_grad():
            outputs = list(attention._attention(*tensors[:3], *call))
            for operator, arguments in [
                (attention._attention, (*tensors[:3], *call)),
                (attention._attention_backward, (outputs[0].cos(), *tensors[:3], outputs, *call)),
            ]:
                torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


def test_memory_is_linear_in_the_budget():
    with AllocationTracker() as memory:
        attended(*problem([64] * 64 + [63] * 64))
    assert memory.peak < (127 * 64) ** 2 / 8


def costs(length, window=None, cap=None, dropout=0.0):
    """Of backward: the bytes beside its results, those that the estimate expects, and the arithmetic."""
    tensors, ends = problem([length])
    tensors = [each.detach() for each in tensors]
    kernel = BlockwiseKernel(ends, ends.tolist(), 0.1, window, cap, False, dropout)
    with AllocationTracker() as forward:
        outputs = kernel.forward(*tensors)
    with FlopCounterMode(display=False) as work, AllocationTracker() as backward:
        gradients = kernel.backward(outputs[0], *tensors, *outputs)
    assert forward.peak <= backward.peak
    call = [None, ends, ends, False, 0.1, dropout, window, cap, False, False]
    estimate = attention.backward_scratch(length, outputs[0], *tensors, outputs, *call)
    return backward.peak - sum(each.nbytes for each in gradients), estimate, work.get_total_flops()


@pytest.mark.parametrize("options", [{"cap": 1.0}, {"window": 300}, {"dropout": 0.1}], ids=str)
def test_blocks_take_memory_that_is_at_most_linear_in_the_length_and_as_estimated(options):
    (short, _, less_work), (long, estimate, work) = costs(1024, **options), costs(2048, **options)
    assert long < (1.05 if "window" in options else 2.05) * short
    assert estimate == pytest.approx(long, rel=0.1)
    assert work < (2.2 if "window" in options else 4) * less_work


def test_blocks_take_scores_that_overflow_fp16_under_autocast_too():
    tensors, ends = problem([40, 9], torch.float16)
    large = [300 * tensors[0], 300 * tensors[1], tensors[2]]
    with torch.autocast("cpu", torch.float16):
        output = attended(large, ends, sliding_window=5)
    torch.testing.assert_close(output, attended([each.float() for each in large], ends, sliding_window=5).half())


def test_no_gradient_crosses_between_samples_that_share_a_block():
    tensors, ends = problem([300, 9, 40], sinks=True)
    gradients = torch.autograd.grad(attended(tensors, ends, softcap=1.0)[300:309].square().sum(), tensors[:3])
    assert all(each[300:309].any() and not each[:300].any() and not each[309:].any() for each in gradients)


def test_on_a_gpu_keys_are_expanded_and_enable_gqa_is_not_asked_for(monkeypatch):
    expected, calls, sdpa = attended(*problem([9, 4])), [], functional.scaled_dot_product_attention
    monkeypatch.setattr(attention, "_shares_keys", lambda _: False)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or sdpa(*a, **k))
    torch.testing.assert_close(attended(*problem([9, 4])), expected)
    assert [call["enable_gqa"] for call in calls] == [False, False]


@pytest.mark.parametrize("by_sdpa", [False, True])
def test_backward_drops_what_forward_dropped(by_sdpa, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(attention._Call, "_sdpa_is_fused", lambda *_: by_sdpa)
    tensors, ends = problem([300, 4])
    compiled = torch.compile(attended, backend="aot_eager", fullgraph=True)

    def total(step, seed=1):
        torch.manual_seed(seed)
        return compiled([each + step * each.detach().sin() for each in tensors], ends, dropout=0.5).square().sum()

    gradients = torch.autograd.grad(total(torch.tensor(0.0)), tensors)
    slope = sum((gradient * each.sin()).sum() for gradient, each in zip(gradients, tensors, strict=True))
    assert slope.item() == pytest.approx((total(torch.tensor(0.01)) - total(torch.tensor(-0.01))).item() / 0.02, 1e-3)
    assert total(torch.tensor(0.0)) != total(torch.tensor(0.0), seed=2)


@pytest.mark.parametrize(
    ("module", "mask", "options", "reason"),
    [
        (None, None, {"position_bias": torch.ones(1)}, "`position_bias`"),
        (None, torch.ones(1), {}, "`attention_mask`"),
        (None, None, {"is_causal": False}, "not causal"),
        (SimpleNamespace(is_causal=False), None, {}, "not causal"),
    ],
)
def test_what_it_would_leave_out_is_refused(module, mask, options, reason):
    tensors, ends = problem([4])
    heads_first = [each.transpose(0, 1)[None] for each in tensors]
    call = partial(attention.attend, boundaries=attention.Boundaries(ends, ends), head_mask=None)
    assert call(None, *heads_first, None, is_causal=True, use_cache=False)[0].isfinite().all()
    with pytest.raises(NotImplementedError, match=reason):
        call(module, *heads_first, mask, **options)


def train_a_step(family, overrides=None, **settings):
    model = save_model("model", family, **overrides or {})
    (row,) = train("run", model=model, data=write_jsonl("rows.jsonl", ROWS), max_steps=1, **settings)
    plain = tiny_model(family, **overrides or {})
    (loss := loss_per_target(plain, ROWS)).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in plain.parameters() if each.grad is not None])
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_after_a_refusal_the_run_goes_on_without_flat_batches_and_says_why(monkeypatch, capsys):
    monkeypatch.setattr(attention, "_HARMLESS", ("use_cache",))
    train_a_step("llama")
    printed = capsys.readouterr()
    assert "Going on without flat batches" in printed.err and "`position_ids`" in printed.err
    assert "fused loss, sdpa attention" in printed.out


@pytest.mark.parametrize(
    ("family", "attn", "generation", "kernel"),
    [("gpt_oss", "auto", T4, EFFICIENT), ("gpt_oss", "eager", T4, None), ("gemma2", "auto", AMPERE, None)],
)
def test_a_model_that_transformers_builds_eager_gets_the_kernel_that_is_right_for_it(
    family, attn, generation, kernel, capsys
):
    with as_on_a_gpu(generation) as calls, choosing_as_for_a_gpu():
        train_a_step(family, attn=attn)
    printed = capsys.readouterr()
    assert set(calls) == set(both_directions(kernel)) and "Going on without" not in printed.err
    assert f"{'variable-length' if kernel else 'eager'} attention" in printed.out


def test_a_window_that_only_the_mask_knows_is_kept(capsys):
    train_a_step("smollm3", {"use_sliding_window": False})
    assert "use_sliding_window" in capsys.readouterr().out


def test_a_plan_counts_the_blocks_of_scores_and_no_square(ask):
    save_model("model", "gemma2", max_position_embeddings=1 << 14)
    short, long = (
        ask(f"--model model --gpu T4 --seq-len {length} --micro-batch 1 --grad-ckpt")["activations_bytes"]
        for length in (1 << 13, 1 << 14)
    )
    assert 3 * 4 * 256 * (1 << 14) * torch.float32.itemsize < long < 2.05 * short


def network_of(model, *more):
    network = Network(model, CausalLm().loss).train()
    kernels = KernelSet.fastest(model, torch.device("cpu"), torch.float32, accumulates=False, compiled=False)
    network.use(replace(kernels, members=kernels.members | {*more}))
    return network


def flat_and_plain_loss(network, plain, lengths):
    samples = synthetic_samples(lengths, 200)
    rows = [dict.fromkeys(("input_ids", "labels"), each.tokens.tolist()) for each in samples]
    return network(collate(samples, "flat")) / (sum(lengths) - len(lengths)), loss_per_target(plain, rows)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("ministral3", {}),
        ("mixtral", {}),
        ("qwen3_moe", {"use_sliding_window": True}),
        ("qwen2_5_vl", {"use_sliding_window": True, "max_window_layers": 1}),
        ("nemotron_h", {}),
    ],
)
def test_a_window_that_the_tiny_config_lacks_is_as_the_models_own_mask_has_it(family, more):
    assert "sliding_window" not in FAST.get(family, {})
    model, plain = (tiny_model(family, sliding_window=5, **more) for _ in range(2))
    torch.testing.assert_close(*flat_and_plain_loss(network_of(model), plain, [17, 9]))


@pytest.mark.parametrize("compiled", [False, True])
def test_shared_keys_get_their_gradient_under_recomputation_which_compiles_nothing(compiled):
    layers = {"layer_types": ["full_attention"] * 2, "num_hidden_layers": 2, "num_kv_shared_layers": 1}
    model, plain = (tiny_model("gemma4_text", **layers) for _ in range(2))
    graphs = set()
    with without_code_generation("eager"):
        network = network_of(model, *[Kernel.COMPILED_BLOCKS] * compiled)
        for recomputes, lengths in ((False, [17, 9]), (True, [12, 7, 3])):
            network.configure(Recomputation(blocks=2 * recomputes), network.loss_chunk)
            sum(flat_and_plain_loss(network, plain, lengths)).backward()
            graphs.add(counters["stats"]["unique_graphs"])
    assert len(graphs) == 1
    for ours, its in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - its.grad).norm() <= 1e-4 * its.grad.norm() + 1e-6


@pytest.mark.parametrize("family", ["gemma4", "gemma3n_text"])
def test_shared_keys_leak_nothing_when_an_oom_takes_the_place_of_backward(family):
    network, batch = network_of(tiny_model(family)), collate(synthetic_samples([17, 9], 200), "flat")
    network.configure(Recomputation(blocks=4), network.loss_chunk)
    with AllocationTracker() as memory:
        network(batch)
    network(batch).backward()
    gc.collect()
    assert memory.live == 0
