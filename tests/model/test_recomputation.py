"""Every `Recomputation` gives the loss and the gradients that none gives, and saves what it says."""

import gc
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, LlamaForCausalLM

from plimsoll.config.parsing import parse_settings
from plimsoll.memory import pinned
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.lora.adapters import Lora
from plimsoll.model.network import most_recomputation
from plimsoll.model.ops import layers, recompute
from plimsoll.training.adapting import pretrained_blueprint
from plimsoll.training.probe import fake_pass
from plimsoll.training.probe.shapes import BatchShape
from support.compiler import without_code_generation
from support.executions import fake_model
from support.faults import out_of_memory
from support.models import OWN_FORWARD, PUBLISHED, save_model, tiny_config, tiny_model
from support.recomputation import NONE, TILE, assert_all_agree, forward, network_of, outcome

CPU = torch.device("cpu")
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def kept_and_peak(network, plan, **options):
    with AllocationTracker() as memory:
        loss, _ = forward(network, plan, **options)
        kept = memory.live
        loss.backward()
    return kept, memory.peak


@pytest.mark.parametrize("family", [*PUBLISHED, *OWN_FORWARD])
def test_every_family_gives_the_same_gradients(family):
    network = network_of(tiny_model(family))
    most = most_recomputation(network.model, TILE)
    assert most.blocks == most.offloaded_inputs >= 2
    assert most.tile_tokens == (None if family in OWN_FORWARD else TILE)
    assert_all_agree(network)


def test_blocks_that_are_not_marked_and_are_called_by_keyword():
    class Block(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = nn.Sequential(inner.input_layernorm, inner.mlp)

        def forward(self, *, position_ids, hidden):
            return hidden + self.inner(hidden) * position_ids[..., None].cos()

    class Older(LlamaForCausalLM):
        def forward(self, input_ids, **_):
            hidden = self.model.embed_tokens(input_ids)
            for block in self.model.layers:
                hidden = block(position_ids=torch.arange(input_ids.shape[1]), hidden=hidden)
            return mock.Mock(logits=self.lm_head(hidden))

    model = Older(tiny_config())
    model.model.layers = nn.ModuleList(map(Block, model.model.layers))
    network = network_of(model)
    assert most_recomputation(model, TILE) == Recomputation(blocks=2, offloaded_inputs=2)
    assert_all_agree(network)
    assert kept_and_peak(network, Recomputation(blocks=2))[0] < 0.6 * kept_and_peak(network, NONE)[0]
    model.supports_gradient_checkpointing = False
    assert most_recomputation(model, TILE) == NONE


def adapted(family, dtype=torch.float32, **flags):
    settings = parse_settings({"model": str(save_model("base", family)), "lora_rank": 4, "out": "out"} | flags)
    model = pretrained_blueprint(settings, 0).build_adapted(dtype, torch.float32, None, CPU)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_adapters(family, four_bit):
    network = network_of(adapted(family, load_in_4bit=four_bit))
    assert_all_agree(network)
    assert kept_and_peak(network, Recomputation(cheap_parts=True))[0] < kept_and_peak(network, NONE)[0]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dropout_draws_the_same_masks_and_a_tile_the_same_as_in_its_own_forward(family):
    with_dropout = {"attn_pdrop": 0.2, "resid_pdrop": 0.2}
    model = adapted(family, lora_dropout=0.2) if family == "llama" else tiny_model(family, **with_dropout)
    network = network_of(model)
    assert_all_agree(network, tiles=False)
    with mock.patch.object(recompute, "_recomputed", lambda run, inputs, _: run(*inputs)):
        expected = outcome(network, Recomputation(tile_tokens=TILE))
    torch.testing.assert_close(outcome(network, most_recomputation(model, TILE)), expected)


@pytest.mark.parametrize("masters", [True, False])
@pytest.mark.parametrize(
    ("family", "parts"), [("gemma3_text", ["", ".mlp", ".mlp.up_proj"]), ("gpt_oss", ["", ".mlp.experts"])]
)
def test_fp16_with_parts_in_fp32(family, parts, masters):
    model = tiny_model(family)
    network = network_of(model if masters else model.half(), torch.float16, accumulates=masters)
    network.fp32_parts.keep([f"model.layers.{block}{part}" for block in (0, 1) for part in parts])
    dtype = torch.float16 if masters else torch.float32
    assert_all_agree(network, tolerance=0, tiles=False, dtype=dtype)
    assert_all_agree(network, tolerance=3e-3, dtype=dtype)


def test_compiled_blocks_stay_one_graph_through_every_change():
    with without_code_generation():
        network, before = network_of(tiny_model(num_hidden_layers=3), compiled=True), counters["stats"]["unique_graphs"]
        assert_all_agree(network, tiles=False)
        assert_all_agree(network, lengths=(12, 7, 3))
    assert counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cheap_parts_are_the_norms_outputs_their_casts_and_the_gated_product(dtype):
    network, tokens = network_of(tiny_model(), dtype), 26
    plain, cheap = (kept_and_peak(network, Recomputation(cheap_parts=each), dtype=dtype)[0] for each in (False, True))
    # Under autocast, each of five linear layers has a cast of its own.
    assert plain - cheap == 2 * tokens * ((2 if dtype == torch.float32 else 5) * 32 + 48) * dtype.itemsize


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_with_tiles_nothing_is_as_large_as_tokens_times_the_intermediate_size(family):
    wide = {"llama": "intermediate_size", "gpt2": "n_inner", "qwen3_moe": "moe_intermediate_size"}[family]
    network, lengths = network_of(tiny_model(family, **{wide: 4096})), (64,) * 4
    plan, whole = Recomputation(blocks=1, tile_tokens=TILE), sum(lengths) * 4096 * 4
    assert kept_and_peak(network, plan, lengths=lengths)[1] < whole
    with torch.no_grad(), AllocationTracker() as memory:
        forward(network, plan, lengths)
    assert memory.peak < whole


def test_tiles_add_no_matmul_to_a_recomputed_block():
    network, flops = network_of(tiny_model()), []
    for tile in (None, TILE):
        with FlopCounterMode(display=False) as counter:
            outcome(network, Recomputation(blocks=2, tile_tokens=tile))
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]


def test_with_inputs_on_the_host_depth_costs_the_device_nothing():
    def peak(depth, offloaded):
        network = network_of(tiny_model(num_hidden_layers=depth))
        return kept_and_peak(network, Recomputation(blocks=depth, offloaded_inputs=offloaded))[1]

    assert peak(3, 3) == peak(6, 6) < peak(6, 3) < peak(6, 0)


def test_host_buffers_are_exact_and_reused_and_released():
    gc.collect()
    network, before, row = network_of(tiny_model()), pinned.held_bytes(), 32 * 4

    def held(offloaded, *lengths):
        outcome(network, Recomputation(blocks=2, offloaded_inputs=offloaded), lengths=lengths)
        return (pinned.held_bytes() - before) / row

    assert [held(2, 9), held(2, 13)] == [18, 26]
    with mock.patch.object(pinned._held, "add", side_effect=AssertionError):
        assert [held(2, 5), held(1, 13), held(0, 13)] == [26, 13, 0]


@pytest.mark.parametrize("call", range(1, 19, 4))
def test_an_oom_in_forward_or_in_backward_leaves_nothing(call):
    network = network_of(tiny_model(num_hidden_layers=3))
    expected, plan, calls = outcome(network, NONE), most_recomputation(network.model, TILE), iter(range(99))
    network.configure(plan, 16)
    forwards = {layer: vars(layer).get("forward") for layer in network.modules()}

    def fail(*_):
        return out_of_memory() if next(calls) == call else None

    hooks = [block.mlp.up_proj.register_forward_hook(fail) for block in network.blocks]
    with AllocationTracker() as memory, pytest.raises(torch.OutOfMemoryError):
        outcome(network, plan, lengths=(20, 11))
    for hook in hooks:
        hook.remove()
    assert forwards == {layer: vars(layer).get("forward") for layer in network.modules()}
    torch.testing.assert_close(outcome(network, plan), expected, rtol=1e-4, atol=1e-4)
    gc.collect()
    assert memory.live == 0


def test_a_backward_whose_inputs_were_overwritten_fails():
    network, plan = network_of(tiny_model()), Recomputation(blocks=2, offloaded_inputs=2)
    first, _ = forward(network, plan), forward(network, plan)
    with pytest.raises(AssertionError, match="Another forward"):
        first.loss.backward()


def test_a_norm_in_pieces_gives_the_same_in_less_memory():
    norm, results, peaks = network_of(tiny_model().bfloat16(), accumulates=False).model.model.norm, [], []
    hidden, upstream = torch.randn(2, 3, 67, 32, dtype=torch.bfloat16)
    for elements in (hidden.numel(), 64):
        with mock.patch.object(layers, "_NORMED_AT_ONCE", elements), AllocationTracker() as memory:
            output = norm(hidden.requires_grad_())
            results.append([output, *torch.autograd.grad(output, [hidden, norm.weight], upstream)])
        peaks.append(memory.peak)
    torch.testing.assert_close(*results)
    assert peaks[1] < peaks[0] / 2


def test_the_fake_pass_loses_nothing_by_the_blocks_and_tiles_that_it_skips():
    model = fake_model(Blueprint(tiny_config(num_hidden_layers=5)), "bf16")
    peak = partial(model.activations, BatchShape(1, 100), most_recomputation(model._network.model, TILE), 16)
    with mock.patch.multiple(fake_pass, _skipping_repeats=mock.MagicMock(), _skipping_tiles=mock.MagicMock()):
        expected = peak()
    assert peak() == pytest.approx(expected, rel=0.01)


def test_an_adapter_on_llama_8b_takes_under_150_kb_a_token():
    flags = {"model": "8b", "lora_rank": 16, "out": "out"}
    base = Blueprint(AutoConfig.for_model("llama", **LLAMA_8B))
    blueprint = replace(base, lora=Lora.of(parse_settings(flags), base.skeleton))
    model, tokens = fake_model(blueprint, "fp16", "cuda"), 350_000
    assert model.activations(BatchShape(1, tokens), most_recomputation(base.skeleton, 4096), 512) < 150e3 * tokens
