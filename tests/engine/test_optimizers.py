from unittest import mock

import pytest
import torch

from plimsoll import InputError, api
from plimsoll.config.parsing import parse_settings
from plimsoll.config.settings import Settings
from plimsoll.engine import optimizers
from plimsoll.engine.muon import Muon
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.precision import choose_precision, configure_cuda, training_precision
from plimsoll.model.blueprint import Blueprint
from support.models import save_model, tiny_model
from support.reference import decay_groups, train_plainly
from support.runs import assert_identical, column, id_rows, pointed, ragged_file, read_json, tensors, train, write_jsonl

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
TORCH_MUON = {"lr": 1e-2, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}


def plain_muon(model):
    inner = [p for name, p in model.named_parameters() if p.ndim == 2 and ".layers." in name]
    rest = [p for name, p in model.named_parameters() if p.ndim < 2 or ".layers." not in name]
    return [torch.optim.Muon(inner, **TORCH_MUON), torch.optim.AdamW(decay_groups(rest, 0.1), lr=1e-2)]


@pytest.mark.parametrize(
    ("name", "build", "tolerance"),
    [
        ("sgd", lambda model: [torch.optim.SGD(decay_groups(model.parameters(), 0.1), 1e-2, momentum=0.9)], 1e-5),
        ("adafactor", lambda model: [torch.optim.Adafactor(decay_groups(model.parameters(), 0.1), 1e-2)], 1e-5),
        ("muon", plain_muon, 2e-3),  # torch's orthogonalises in bf16
    ],
)
def test_training_equals_torchs_own_optimizer(name, build, tolerance):
    rows, model = id_rows([9, 20, 31]), tiny_model()
    settings = {"optim": name, "lr": 1e-2, "weight_decay": 0.1, "schedule": "constant", "max_steps": 4}
    metrics = train("run", model=save_model("model"), data=write_jsonl("rows.jsonl", rows), **settings)
    expected = [loss for loss, _ in train_plainly(model, rows, build(model), steps=4)]
    assert column(metrics, "loss") == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_in_bf16_is_torchs(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.ones(shape, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([{"params": [ours], "weight_decay": 0.1}], 1e-2, torch.bfloat16),
        torch.optim.Muon([theirs], **TORCH_MUON),
    )
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["adamw", "muon", "adafactor", "sgd", "adamw_8bit", "adamw_bf16"])
def test_each_learns_resumes_exactly_and_is_sized_by_the_probe(name):
    if name == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    run = {"data": ragged_file(rows=8), "optim": name, "lr": 1e-2, "hidden": 64, "ffn": 128}
    losses = column(train("unbroken", **run), "loss")
    train("resumed", stop_after_steps=3, **run)
    train("resumed", **run)
    assert losses[-1] < losses[0]
    assert_identical("resumed", "unbroken")
    stored = sum(tensor.nbytes for key, tensor in tensors(pointed("unbroken")).items() if ":" in key)
    # bitsandbytes shares its quantisation tables between parameters, and a checkpoint has them for each.
    tolerance = 0.1 if name == "adamw_8bit" else 0.01
    assert read_json("unbroken/probe.json")["parts"]["optimizer_state"] == pytest.approx(stored, rel=tolerance)


def test_the_footprint_of_a_large_model_is_exact_and_takes_no_memory():
    shapes = {"huge": (200_000, 100_000), "bias": (100,)}
    adamw = optimizers.measure_footprint(OptimizerRecipe(parse_settings({}), frozenset()), shapes, CPU)
    assert (adamw.state, adamw.scratch) == (8 * (2 * 10**10 + 100) + 2 * 4, 0)


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_fake_tensors_give_the_footprint_of_real_ones(name, monkeypatch):
    recipe = OptimizerRecipe(parse_settings({"optim": name}), frozenset())
    shapes = {"model.layers.0.up": (96, 64), "norm": (64,)}
    real = optimizers.measure_footprint(recipe, shapes, CPU)
    monkeypatch.setattr(optimizers, "_MINIATURE_ELEMENTS", 100)
    fake = optimizers.measure_footprint(recipe, shapes, CPU)
    assert fake == real
    assert real.state >= 4 * 97 * 64


def test_an_optimizer_that_cannot_step_on_fake_tensors_is_measured_in_miniature():
    recipe, shape = OptimizerRecipe(parse_settings({"optim": "adafactor"}), frozenset()), (4096, 2048)
    estimate, real = (f(recipe, {"w": shape}, CPU) for f in (optimizers.measure_footprint, optimizers._step_twice))
    assert real.state <= estimate.state < 2 * real.state
    assert estimate.scratch == pytest.approx(real.scratch, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "zero2", "optim": "muon"}, "cannot step on the shards"),
        ({"engine": "zero1", "optim": "adafactor"}, "cannot step on the shards"),
        ({"engine": "zero3", "torch_compile": True}, "cannot trace"),
        ({"engine": "zero1", "optim": "adamw_bf16"}, "cannot step on the shards"),
        ({"optim": "adamw_bf16", "precision": "fp16"}, "cannot compute in fp16"),
        ({"optim": "adamw_bf16", "precision": "fp32"}, "cannot compute in fp32"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_loads(settings, message, monkeypatch):
    monkeypatch.setattr(Blueprint, "build_empty", None)
    # In this process, which is the only one that would miss `build_empty`.
    monkeypatch.setattr(api, "ranks_to_launch", lambda _: None)
    with pytest.raises(InputError, match=message):
        train("run", data=ragged_file(), **settings)


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_automatic_precision_goes_by_the_hardware(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Unheard-of 9000")
    assert (choose_precision("auto", GPU), choose_precision("auto", CPU)) == (expected, "fp32")
    if expected == "fp16":
        with pytest.raises(InputError, match="Unheard-of 9000 has no bf16"):
            choose_precision("bf16", GPU)
        with pytest.raises(InputError, match="which --optim adamw_bf16 needs"):
            training_precision(Settings(optim="adamw_bf16"), GPU)


@pytest.mark.parametrize(("precision", "narrower"), [("fp32", False), ("bf16", True)])
def test_on_a_gpu_fp32_is_neither_tf32_nor_muons_bf16(precision, narrower, monkeypatch):
    monkeypatch.setattr(torch, "backends", mock.Mock())
    monkeypatch.setattr("plimsoll.engine.optimizers.has_bf16_hardware", lambda _: True)
    configure_cuda(torch.device("cuda"), precision)
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == narrower
    recipe = OptimizerRecipe(Settings(optim="muon", precision=precision), frozenset())
    (muon,) = recipe.build({"matrix": torch.zeros(2, 2, requires_grad=True)})
    assert (muon._dtype == torch.bfloat16) == narrower
