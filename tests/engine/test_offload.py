import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch

from plimsoll.config.settings import Settings
from plimsoll.engine.optimizers import OptimizerRecipe, measure_footprint, offloaded_scratch
from plimsoll.engine.specs import ENGINES, OPTIMIZERS, ModelSize
from plimsoll.memory.execution import Placement
from plimsoll.memory.machine import Machine
from plimsoll.memory.meter import CpuMeter
from plimsoll.memory.pinned import held_bytes
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.ops.layers import total_of
from support.faults import on_step
from support.runs import assert_identical, pointed, ragged_file, read_json, tensors, train

CPU, PIECE = torch.device("cpu"), 1 << 14
SHAPES = {"table": (1001, 128), "norm": (128,), "scalar": ()} | {f"map{number}": (128, 192) for number in range(8)}


class OnDevice(AllocationTracker):
    """Leaves out what is on the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "plimsoll":
            return func(*args, **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    for module in ("specs", "offload", "adamw_bf16"):
        monkeypatch.setattr(f"plimsoll.engine.{module}.UPDATED_AT_ONCE", PIECE)


def parameters_for(recipe):
    generator, dtype = torch.Generator().manual_seed(0), torch.float32 if recipe.has_masters else torch.bfloat16
    parameters = {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}
    for parameter in parameters.values():
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(dtype)
    return parameters


def three_steps(parameters, optimizers):
    for lr in (1e-2, 3e-2, 2e-2):
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
    states = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
    return {name: states[parameter] | {"weight": parameter} for name, parameter in parameters.items()}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_has_the_same_bits_and_the_device_holds_only_what_is_reported(name):
    if name == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    recipe = OptimizerRecipe(Settings(optim=name), frozenset({"table"}))
    plain, parameters = parameters_for(recipe), parameters_for(recipe)
    expected, optimizers = three_steps(plain, recipe.build(plain)), recipe.build(parameters, offload=True)
    with OnDevice() as device:
        actual = three_steps(parameters, optimizers)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # Counters, and bitsandbytes' two tables.
    assert device.live < 4096
    assert offloaded_scratch(recipe, parameters, optimizers) == pytest.approx(device.peak, rel=0.05)

    whole, count = measure_footprint(recipe, SHAPES, CPU), sum(map(torch.numel, plain.values()))
    size = ModelSize(count, count, *[plain["table"].numel()] * 2, largest_linear=plain["map0"].numel())
    size = replace(size, optimizer=OPTIMIZERS[name], optimizer_bytes=whole.state, optimizer_scratch=whole.scratch)
    estimate = ENGINES["ddp"].memory(size, Placement(offload=True), Machine("any", "cuda", "fp32", 1 << 30))
    # These two free less between parameters when they step on all, which is what the estimate starts from.
    assert 0.98 < estimate.scratch / device.peak < (1.25 if name in ("adafactor", "adamw_8bit") else 1.05)


def test_every_copy_is_ordered_against_the_update_that_it_serves():
    """A CPU's streams do nothing, so what a GPU's would be told is read from the calls."""
    recipe, calls = OptimizerRecipe(Settings(), frozenset()), mock.MagicMock()
    calls.Stream.side_effect, calls.current_stream.return_value = [calls.inbound, calls.outbound], calls.main
    weight = torch.ones(3 * PIECE)
    weight.grad = torch.ones_like(weight)
    with mock.patch.object(torch, "get_device_module", return_value=calls):
        (optimizer,) = recipe.build({"w": weight}, offload=True)
    optimizer._inner.register_step_pre_hook(lambda *_: calls.update() and None)
    optimizer.step()
    words = {"inbound.wait_stream": "in", "outbound.wait_stream": "out", "update": "update", "synchronize": "end"}
    words["main.wait_stream"] = "."
    told = " ".join(words[name] for name, _, _ in calls.mock_calls if name in words)
    assert told == "in . . in update . . out in update . . out update . . out . . end"


@pytest.mark.parametrize(("optim", "precision"), [("adamw", "fp16"), ("muon", "bf16")])
def test_a_run_moves_between_offloaded_and_not_bit_for_bit(optim, precision):
    run = {"data": ragged_file(), "optim": optim, "precision": precision, "micro_tokens": 128, "max_steps": 4}
    train("plain", **run)
    train("moved", offload=True, stop_after_steps=1, **run)
    train("moved", offload=False, stop_after_steps=1, **run)
    train("moved", offload=True, **run)
    assert_identical("moved", "plain")


def test_in_half_precision_the_device_keeps_6_bytes_of_a_linear_map_also_on_a_resume(monkeypatch):
    monkeypatch.setattr(CpuMeter, "is_apart_from_host", True)
    run, seen = {"data": ragged_file(), "precision": "bf16", "offload": True, "max_steps": 2}, {}

    def count(_, engine):
        parameters = list(engine.network.parameters())
        seen["weights"] = sum(each.nbytes for each in [*parameters, *engine.network.accumulators.casts.values()])
        seen["gradients"], seen["host"] = sum(total_of(each).nbytes for each in parameters), held_bytes()

    train("run", stop_after_steps=1, **run)
    gc.collect()
    before = held_bytes()
    with on_step("before", count):
        train("run", **run)
    weights = {name: tensor.numel() for name, tensor in tensors(pointed("run")).items() if ":" not in name}
    whole, linear = sum(weights.values()), sum(count for name, count in weights.items() if "_proj" in name)
    norms, parts = sum(count for name, count in weights.items() if "norm" in name), read_json("run/probe.json")["parts"]
    assert seen["host"] - before == 8 * whole + 4 * linear
    assert seen["weights"] + 2 * norms == parts["weights"] == 6 * whole - 4 * linear
    assert (seen["gradients"], parts["optimizer_state"]) == (parts["gradients"], 0)
