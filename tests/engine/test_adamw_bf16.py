from dataclasses import replace
from unittest import mock

import pytest
import torch

from plimsoll.config.settings import Settings
from plimsoll.engine import adamw_bf16, optimizers
from plimsoll.engine.ddp import sum_gradients_in
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.model.ops.layers import AccumulatingEmbedding, total_of
from plimsoll.training.order import CostOrder
from support.executions import only
from support.faults import injected, on_step
from support.models import save_model
from support.runs import assert_matches, column, pointed, ragged_file, read_json, tensors, train

CPU = torch.device("cpu")


def recipe_of(**settings):
    return OptimizerRecipe(Settings(optim="adamw_bf16", **settings), frozenset())


def stepped(weight, gradients, recipe, name="w"):
    """The weight and its moments."""
    weight = weight.to(torch.bfloat16, copy=True)
    weight.grad_dtype = None
    (optimizer,) = recipe.build({name: weight})
    for weight.grad in gradients:
        optimizer.step()
    return weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]


def by_torch(weight, gradients, settings):
    weight = weight.bfloat16().float()
    optimizer = torch.optim.AdamW([weight], settings.lr, settings.betas, settings.eps, settings.weight_decay)
    for weight.grad in gradients:
        optimizer.step()
    return weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]


def test_a_step_is_torchs_rounded_to_a_neighbour_and_right_on_average():
    weight, gradient = torch.randn(2, 300, 301, generator=torch.Generator().manual_seed(0))
    recipe = recipe_of(lr=1e-2)
    pairs = zip(stepped(weight, [gradient], recipe), by_torch(weight, [gradient], recipe.settings), strict=True)
    for ours, exact in pairs:
        spacing = 2.0 ** (exact.abs().log2().floor() - 7)
        errors = (ours.abs() - exact.abs()) / spacing
        assert errors.abs().max() < 1.01
        # Also among those that rounding to nearest would all move one way.
        near_the_lower = exact.abs() / spacing % 1 < 0.25
        assert abs(errors.mean()) < 0.01 and abs(errors[near_the_lower].mean()) < 0.01


def test_updates_far_below_the_spacing_add_up_and_the_second_moment_decays():
    """To nearest, the weight would stay at 1, and the moment where its one large gradient put it."""
    weight, recipe = torch.ones(64, 64), recipe_of(lr=1e-4, betas=(0.9, 0.999))
    gradients = [weight] + [weight / 100] * 500
    (ours, _, our_moment), (exact, _, moment) = (
        stepped(weight, gradients, recipe),
        by_torch(weight, gradients, recipe.settings),
    )
    torch.testing.assert_close(1 - ours.float().mean(), 1 - exact.mean(), rtol=0.03, atol=0)
    torch.testing.assert_close(our_moment.float().mean(), moment.mean(), rtol=0.01, atol=0)


def test_the_bits_follow_from_the_seed_the_name_and_the_place_however_it_is_cut(monkeypatch):
    weight, *gradients = torch.randn(4, 50, 37, generator=torch.Generator().manual_seed(0))
    recipe = recipe_of()
    whole = stepped(weight, gradients, recipe)
    assert not torch.equal(whole[0], stepped(weight, gradients, recipe_of(seed=1))[0])
    assert not torch.equal(whole[0], stepped(weight, gradients, recipe, name="other")[0])
    monkeypatch.setattr(adamw_bf16, "UPDATED_AT_ONCE", 101)
    for rows in (slice(0, 13), slice(13, 50), slice(50, 50)):
        of_shard = replace(recipe, starts={"w": 37 * rows.start})
        shard = stepped(weight[rows], [each[rows] for each in gradients], of_shard)
        torch.testing.assert_close(shard, [each[rows] for each in whole], rtol=0, atol=0)


def test_the_footprint_of_a_large_model_is_that_of_a_real_step(monkeypatch):
    shapes = {"up": (96, 64), "norm": (64,)}
    monkeypatch.setattr(adamw_bf16, "UPDATED_AT_ONCE", 1024)
    real = optimizers.measure_footprint(recipe_of(), shapes, CPU)
    monkeypatch.setattr(optimizers, "_MINIATURE_ELEMENTS", 100)
    derived = optimizers.measure_footprint(recipe_of(), shapes, CPU)
    assert derived.state == real.state == 4 * 97 * 64
    assert derived.scratch == pytest.approx(real.scratch, rel=0.01)


def test_a_frequent_tokens_rows_add_up_in_a_16_bit_gradient():
    table = AccumulatingEmbedding(5, 2, dtype=torch.bfloat16)
    table.weight.grad = torch.zeros_like(table.weight)
    table(torch.tensor([3, 1, 3, 0] * 1024)).sum().backward()
    assert table.weight.grad[:, 0].tolist() == [1024, 1024, 0, 2048, 0]


@pytest.mark.parametrize(("accumulates", "n_bytes"), [(False, 8), (True, 10)])
def test_any_cut_follows_fp32_on_the_bytes_that_it_claims(accumulates, n_bytes):
    run, held = {"data": ragged_file(), "max_steps": 3}, {}

    def count(_, engine):
        parameters = list(engine.network.parameters())
        state = [tensor for _, _, tensor in engine.optimizer_state() if tensor.ndim]
        kept = [*parameters, *map(total_of, parameters), *state, *engine.network.accumulators.casts.values()]
        held.update(n_bytes=sum(each.nbytes for each in kept), elements=sum(each.numel() for each in parameters))

    reference = train("reference", **run)
    with only({"accumulates": accumulates}), on_step("after", count):
        whole = train("whole", optim="adamw_bf16", **run)
        # Or the order would raise the budget to a whole step, where gradients are in bf16.
        with mock.patch.object(CostOrder, "least_tokens", return_value=80):
            cut = train("cut", optim="adamw_bf16", micro_tokens=80, **run)
    assert min(column(cut, "micro_batches")) > max(column(whole, "micro_batches"))
    assert_matches(whole, reference, 1e-2)
    assert_matches(cut, whole, 1e-2)
    parts = read_json("whole/probe.json")["parts"]
    assert held["n_bytes"] == n_bytes * held["elements"]
    assert held["n_bytes"] == parts["weights"] + parts["gradients"] + parts["optimizer_state"]
    stored = {(":" in name, tensor.dtype) for name, tensor in tensors(pointed("whole")).items() if tensor.ndim}
    assert stored == {(False, torch.float32), (True, torch.bfloat16)}


def test_a_validation_is_cut_finer_though_a_step_cannot_be(capsys):
    with only({"accumulates": False}), injected("validation", step=1):
        train("run", data=ragged_file(), optim="adamw_bf16", val_frac=0.2, max_steps=1)
    assert "Retrying with micro-batches of" in capsys.readouterr().err


def test_a_bf16_weight_sums_its_gradients_in_fp32_also_when_it_is_compiled():
    weight, total = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), torch.zeros(2)
    sum_gradients_in(total, weight)
    loss = torch.compile(lambda inputs: (inputs * weight).sum(), backend="aot_eager", fullgraph=True)
    for size in (1024, 1):
        loss(torch.full_like(weight, size)).backward()
    assert (total.tolist(), weight.grad) == ([1025, 1025], None)


def test_adapters_train_in_bf16_too():
    run = {"data": ragged_file(), "model": save_model("model"), "lora_rank": 4, "max_steps": 3}
    assert_matches(train("run", optim="adamw_bf16", **run), train("reference", **run), 1e-2)
    adapters = [tensor for name, tensor in tensors(pointed("run")).items() if ":" not in name]
    assert adapters and all(each.any() and torch.equal(each, each.bfloat16().float()) for each in adapters)
