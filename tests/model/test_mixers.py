"""The route that a GPU takes where a mixer's kernels are installed, with stand-ins that keep their contracts."""

import inspect
import itertools
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.memory.execution import Recomputation
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import FAMILIES
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.objectives.base import CausalLm
from plimsoll.release.export import export_folder
from plimsoll.release.options import ExportOptions
from plimsoll.training import banner
from plimsoll.training.probe.shapes import BatchShape
from support.executions import fake_model
from support.models import save_model, tiny_model
from support.runs import assert_matches, ragged_file, train

HYBRIDS = [name for name, family in FAMILIES.items() if family.mixer]
FLAT = KernelSet("sdpa", frozenset({Kernel.FUSED_LOSS, Kernel.FLAT_ATTENTION}))
KERNELS = {"causal_conv1d_fn": "seq_idx", "mamba2_chunk_scan": "seq_idx", "torch_chunk_gated_delta_rule": "cu_seqlens"}


def stand_in(plain, name, heeds):
    """Runs transformers' plain torch on each sample, by the one keyword that the real kernel takes."""
    keyword, axis = KERNELS[name], 2 if "conv" in name else 1

    def kernel(*args, **kwargs):
        tokens, given = args[0].shape[axis], kwargs.get(keyword)
        kwargs = {name: value for name, value in kwargs.items() if name not in KERNELS.values()}
        if given is None or not heeds:
            return plain(*args, **kwargs)
        assert given.dtype == torch.int32 and given.ndim == (2 if keyword == "seq_idx" else 1)
        edges = given.tolist() if keyword == "cu_seqlens" else [0, *given[0].bincount().cumsum(0).tolist()]

        def cut(value, start, stop):
            runs_along = torch.is_tensor(value) and value.ndim > 2 and value.shape[axis] == tokens
            return value.narrow(axis, start, stop - start) if runs_along else value

        parts = [
            plain(*(cut(each, *edge) for each in args), **{name: cut(each, *edge) for name, each in kwargs.items()})
            for edge in itertools.pairwise(edges)
        ]
        return (torch.cat([p[0] for p in parts], axis), None) if isinstance(parts[0], tuple) else torch.cat(parts, axis)

    return kernel


def install_kernels(monkeypatch, model, ignoring=()):
    module = sys.modules[type(model).__module__]
    for name in KERNELS.keys() & vars(module):
        monkeypatch.setattr(module, name, stand_in(vars(module)[name], name, heeds=name not in ignoring))
    if hasattr(module, "mamba2_split_conv1d_scan_combined"):
        monkeypatch.setattr(module, "mamba2_split_conv1d_scan_combined", lambda *_, **__: None)


def gradient(network, kernels):
    network.use(kernels)
    network.zero_grad()
    network(collate(synthetic_samples([70, 12, 11, 2], 256), "flat")).backward()
    return torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])


@pytest.mark.parametrize("family", HYBRIDS)
def test_one_call_with_the_boundaries_gives_what_rows_give(family, monkeypatch):
    network = Network(tiny_model(family), CausalLm().loss)
    expected = gradient(network, FLAT)
    install_kernels(monkeypatch, network.model)
    assert (gradient(network, FLAT.adding(Kernel.MIXER_KERNELS)) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("family", "deaf"),
    [
        ("qwen3_5_text", "torch_chunk_gated_delta_rule"),
        ("falcon_h1", "mamba2_chunk_scan"),
        ("lfm2", "causal_conv1d_fn"),
    ],
)
def test_a_kernel_that_ignores_the_boundaries_is_left_out(family, deaf, monkeypatch, capsys):
    run = {"model": save_model("model", family), "data": ragged_file(), "max_steps": 1}
    expected, fastest = train("rows", **run), KernelSet.fastest
    install_kernels(monkeypatch, tiny_model(family), ignoring=[deaf])
    monkeypatch.setattr(KernelSet, "fastest", lambda *args: fastest(*args).adding(Kernel.MIXER_KERNELS))
    assert_matches(train("kernels", **run), expected)
    assert "they let one sample run on into the next" in capsys.readouterr().err


@pytest.mark.parametrize(("device", "is_said"), [("cuda", True), ("cpu", False)])
def test_missing_packages_are_named_where_they_would_help(device, is_said):
    with mock.patch.object(banner.log, "warning") as warning, mock.patch("plimsoll.model.ops.mixers.find_spec") as find:
        find.return_value = None
        banner._announce_family(Network(tiny_model("qwen3_5"), CausalLm().loss), torch.device(device))
    assert [call.args[1] for call in warning.mock_calls] == ["causal-conv1d flash-linear-attention"] * is_said


def test_kernels_that_need_a_gpu_are_passed_by_on_the_cpu(monkeypatch):
    """transformers 5.16 calls them on any device, as later versions do with a package that they do not know."""

    def on_a_gpu_only(*_, **__):
        raise RuntimeError("Expected x.is_cuda() to be true")

    train("run", model=save_model("base", "lfm2"), data=ragged_file(), max_steps=1)
    package, code = ModuleType("causal_conv1d"), sys.modules[type(tiny_model("lfm2")).__module__]
    package.causal_conv1d_fn, package.__spec__ = on_a_gpu_only, ModuleSpec("causal_conv1d", None)
    for name in ("causal_conv1d", "on_any_device"):
        monkeypatch.setitem(sys.modules, name, package)
    with_kernel = use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "on_any_device")
    monkeypatch.setattr(code, "causal_conv1d_fn", with_kernel(inspect.unwrap(code.causal_conv1d_fn)))
    with pytest.raises(RuntimeError, match="is_cuda"):
        tiny_model("lfm2")(torch.arange(8)[None], use_cache=False)
    export_folder("run", Path("model"), ExportOptions(dtype="fp16"))
    fake = fake_model(Blueprint.of_base("model", 0, False), "fp16")
    assert fake.activations(BatchShape(1, 32), Recomputation(blocks=2), loss_chunk=32) > 0
