"""Plimsoll's experts against transformers' loop, and what is counted of a mixture."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from plimsoll.config.parsing import parse_settings
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.mixtures import mixtures_of
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.model.ops import experts
from plimsoll.model.ops.layers import Accumulators
from plimsoll.model.roles import roles_of
from plimsoll.objectives.balancing import balanced
from plimsoll.objectives.base import CausalLm
from plimsoll.training.adapting import pretrained_blueprint
from support.compiler import without_code_generation
from support.models import save_model, tiny_config, tiny_model
from support.runs import ragged_file, train

CPU = torch.device("cpu")
LAYOUTS = ["qwen3_moe", "gpt_oss", "nemotron_h"]
"""Gate above up; transposed and interleaved, with biases; and with no gate."""
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


def mixture_in(family, implementation, dtype=None):
    """With a `dtype`, as the ddp engine has it."""
    model = tiny_model(family)
    model.set_experts_implementation(implementation)
    mixture = mixtures_of(model)[0]
    for parameter in mixture.stack.parameters() if dtype else ():
        parameter.grad = torch.zeros_like(parameter)
    experts.give_accumulators([mixture], dtype and Accumulators(model, dtype, fp32_output=False))
    return mixture.stack


def twice_through(stack, dtype, chosen):
    generator = torch.Generator().manual_seed(0)
    hidden, weights = (torch.randn(len(chosen), n, generator=generator, requires_grad=True) for n in (32, 2))
    for _ in range(2):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            output = stack(hidden, chosen, weights)
        output.square().sum().backward()
    return [output, hidden.grad, weights.grad, *(parameter.grad for parameter in stack.parameters())]


@pytest.mark.parametrize("implementation", [experts.LOOPED, experts.GROUPED])
@pytest.mark.parametrize("family", LAYOUTS)
def test_they_equal_transformers_loop_with_an_idle_expert(family, implementation):
    chosen = torch.tensor([[3, 0], [0, 2], [2, 3], [0, 3], [3, 0]])
    expected = twice_through(mixture_in(family, "eager"), torch.float32, chosen)
    for dtype, accumulates in [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]:
        actual = twice_through(mixture_in(family, implementation, dtype if accumulates else None), dtype, chosen)
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours - theirs).norm() <= (1e-5 if dtype == torch.float32 else 3e-2) * theirs.norm()


def test_no_routing_takes_more_memory_and_none_copies_the_matrices():
    model, peaks = tiny_model("qwen3_moe", num_experts=64, num_hidden_layers=1), []
    model.set_experts_implementation(experts.LOOPED)
    (mixture,) = mixtures_of(model)
    for parameter in mixture.stack.parameters():
        parameter.grad = torch.zeros_like(parameter)
    experts.give_accumulators([mixture], Accumulators(model, torch.bfloat16, fp32_output=False))
    for chosen in (torch.arange(16).view(8, 2), torch.tensor([[0, 1]] * 8)):
        with AllocationTracker() as tracker:
            twice_through(mixture.stack, torch.bfloat16, chosen)
        peaks.append(tracker.peak)
    assert peaks[0] == peaks[1] < mixture.stack.down_proj.nbytes / 2


def network_of(family, compiled, **overrides):
    model = tiny_model(family, **overrides)
    network = Network(model, balanced(CausalLm(), model, 0.1).score).train()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    kernels = KernelSet.fastest(model, CPU, torch.float32, accumulates=True, compiled=compiled)
    network.use(replace(kernels, members=kernels.members - {Kernel.COMPILED_LOSS}))
    network.configure(Recomputation(blocks=len(network.blocks)), network.loss_chunk)
    return network


@pytest.mark.parametrize(("family", "overrides"), [("gemma4", GEMMA_EXPERTS), ("granitemoehybrid", {}), ("olmoe", {})])
def test_a_network_runs_them_and_hears_its_routers(family, overrides):
    network = network_of(family, compiled=False, **overrides)
    with mock.patch.object(experts, "_runs", wraps=experts._runs) as runs, torch.no_grad():
        _, sums = network(collate(synthetic_samples([9, 5], 256), "pad"))
    layers = len(network.routers.mixtures)
    assert runs.call_count == 2 * layers > 0
    assert sums[CausalLm.n_sums :].view(layers + 1, -1).sum(dim=1).tolist() == pytest.approx([2 * 14] * layers + [14])


def test_blocks_share_one_graph_and_a_recomputation_leaves_nothing_behind():
    counter, results = CompileCounterWithBackend("aot_eager"), []
    for compiled in (False, True):
        with without_code_generation(counter):
            network = network_of("qwen3_moe", compiled, output_router_logits=True)
            for lengths in ([9, 5], [12, 7, 4]):
                loss, sums = network(collate(synthetic_samples(lengths, 256), "flat"))
                loss.backward()
        assert [heard.output for heard in network.routers._heard] == [None, None]
        results.append([sums, *(parameter.grad for parameter in network.parameters())])
    assert counter.frame_count == 1
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_check_passes_a_token_that_goes_to_another_expert_and_catches_wrong_experts(is_wrong, capsys):
    """Two experts tie for every token, and the fused layers' rounding breaks the tie."""
    model = tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=3)
    for mixture in mixtures_of(model):
        mixture.router.weight.data[1] = mixture.router.weight.data[0] * (1 + 2e-7)
    model.save_pretrained(save_model("model", "mixtral"))
    real = experts._runs
    with mock.patch.object(experts, "_runs", lambda ends: [(e ^ is_wrong, run) for e, run in real(ends)]):
        train("run", model="model", data=ragged_file(), probe_only=True)
    dropped = re.findall("Going on without (.*?):", capsys.readouterr().err)
    assert dropped == [Kernel.SORTED_EXPERTS.value] * is_wrong


def step_once(family, settings=None, **overrides):
    """The gradients, the moves that they cause, and the names that Muon has."""
    model = tiny_model(family, **overrides)
    settings = parse_settings({"optim": "muon", "lr": 0.01, "weight_decay": 0.0} | (settings or {}))
    parameters = dict(model.named_parameters())
    before = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    optimizers = OptimizerRecipe.of(settings, Blueprint(model.config)).build(parameters)
    for parameter in parameters.values():
        parameter.grad = torch.randn_like(parameter)
    for optimizer in optimizers:
        optimizer.step()
    moves = {name: parameter.detach() - before[name] for name, parameter in parameters.items()}
    return parameters, moves, {name for name, parameter in parameters.items() if parameter in optimizers[0].state}


def move_by_torchs_muon(gradient):
    matrix = torch.zeros(gradient.shape, requires_grad=True)
    matrix.grad = gradient.contiguous()
    torch.optim.Muon([matrix], lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    return matrix.detach()


@pytest.mark.parametrize(
    ("family", "halves"),
    [("qwen3_moe", lambda fused: fused.chunk(2)), ("gpt_oss", lambda fused: (fused[:, ::2], fused[:, 1::2]))],
)
def test_muon_moves_each_experts_gate_up_and_down_by_itself(family, halves, monkeypatch):
    monkeypatch.setattr("plimsoll.engine.muon._MOST_ELEMENTS", 3 * 16 * 32)
    parameters, moves, _ = step_once(family)
    for name, matrices in (("gate_up_proj", halves), ("down_proj", lambda matrix: [matrix])):
        name = f"model.layers.1.mlp.experts.{name}"
        for gradient, move in zip(parameters[name].grad, moves[name], strict=True):
            for each, actual in zip(matrices(gradient), matrices(move), strict=True):
                # torch's orthogonalises in bf16.
                assert (actual - move_by_torchs_muon(each)).norm() < 0.05 * actual.norm()


@pytest.mark.parametrize(
    ("family", "overrides", "to_adamw"),
    [
        ("gpt_oss", {}, {"router.weight", "experts.gate_up_proj_bias", "experts.down_proj_bias"}),
        ("qwen3_next", {}, {"gate.weight", "shared_expert_gate.weight", "conv1d.weight"}),
        ("gemma4_text", GEMMA_EXPERTS, {"proj.weight", "embed_tokens_per_layer.weight"}),
    ],
)
def test_muon_leaves_routers_and_all_that_is_no_linear_map_to_adamw(family, overrides, to_adamw):
    parameters, _, of_muon = step_once(family, **overrides)
    left = {
        ".".join(name.split(".")[-2:]) for name, each in parameters.items() if each.ndim > 1 and name not in of_muon
    }
    assert left - {"embed_tokens.weight", "lm_head.weight"} == to_adamw


def test_muon_moves_each_experts_adapter_by_itself():
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=3, target_modules=[], target_parameters=["experts.down_proj"])
    model = inject_adapter_in_model(config, tiny_model("gpt_oss"))
    adapter, maps = mixtures_of(model)[0].experts, roles_of(model, ()).linear_maps
    factors = {name: each for name, each in adapter.named_parameters() if "lora_" in name}
    ((first,), (second,)) = (maps[f"model.layers.0.mlp.experts.{name}"](each.data) for name, each in factors.items())
    second.normal_()
    torch.testing.assert_close((second @ first).mT * 8 / 3, adapter.get_delta_weight("default"))


def test_experts_biases_do_not_decay():
    model = tiny_model("gpt_oss")
    parameters = dict(model.named_parameters())
    decaying, _ = OptimizerRecipe.of(parse_settings({}), Blueprint(model.config)).groups(parameters)
    names = {name.split(".")[-1] for name, parameter in parameters.items() if parameter in set(decaying["params"])}
    assert names == {"weight", "gate_up_proj", "down_proj"}


@pytest.mark.parametrize(("family", "overrides"), [("qwen3_vl_moe", {}), ("gemma4", GEMMA_EXPERTS)])
def test_the_cost_of_a_token_is_what_its_matmuls_multiply(family, overrides):
    model, ids = tiny_model(family, **overrides), torch.arange(1, 9)[None]
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids).logits.sum().backward()
    # Attention's are batched, and the cost counts the few multiplications of the norms too.
    flops = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "bmm" not in str(op))
    assert 2 * 8 * Blueprint(tiny_config(family, **overrides)).cost.of_a_target == pytest.approx(flops, rel=0.025)


def test_under_lora_a_frozen_matrix_costs_two_matmuls_and_an_adapter_three():
    folder = str(save_model("base"))
    full, adapted = (
        pretrained_blueprint(parse_settings({"model": folder} | more), 0) for more in ({}, {"lora_rank": 2})
    )
    assert adapted.cost.of_a_target == full.cost.of_a_target * 2 // 3 + 3 * adapted.n_stored
