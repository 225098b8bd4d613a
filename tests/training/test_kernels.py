"""Before step 1, a kernel of the tuned route that fails on this machine is found, named and left out."""

import re
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from plimsoll import InputError
from plimsoll.config.parsing import load_settings
from plimsoll.engine import ddp, precision
from plimsoll.model.network import Kernel
from plimsoll.model.ops import layers, varlen
from plimsoll.training.job import run_training
from plimsoll.training.notes import Notes
from plimsoll.training.oom import RestartNeededError
from plimsoll.training.probe import compiling
from support.compiler import without_code_generation
from support.curves import assert_follows_its_curve, curve_settings, write_inputs
from support.kernels import as_on_a_gpu, choosing_as_for_a_gpu
from support.models import save_model
from support.runs import metrics, ragged_file, settings_for, train

RUN = curve_settings("fine-tuning", "fp32")


def left_out(capsys):
    return dict(re.findall(r"Going on without (.*?)(?:: | too, )(.*)\.", capsys.readouterr().err))


@contextmanager
def keys_without_a_gradient():
    with as_on_a_gpu(7), choosing_as_for_a_gpu():
        real = varlen._sum_repeats
        with mock.patch.object(varlen, "_sum_repeats", lambda *call: 0 * real(*call)):
            yield


def wrong_activation():
    return mock.patch.object(layers._Gated, "backward", lambda _, upstream: (upstream, upstream, None))


def no_accumulation():
    return mock.patch.object(layers._Embedding, "backward", staticmethod(lambda *_: (None,) * 3))


def compiled_as(module, stand_in):
    return mock.patch.object(module, "compiled", stand_in)


def doubled(function):
    return lambda *arguments: 2 * function(*arguments)


def failing(_):
    def fail(*_):
        raise RuntimeError("no kernel image is available\nand much more")

    return fail


@pytest.mark.parametrize(
    ("fault", "compile_", "kernel", "reason"),
    [
        (keys_without_a_gradient, False, Kernel.VARLEN_KERNEL, r"it gave a gradient norm|the gradient of .* off"),
        (wrong_activation, False, Kernel.FUSED_LAYERS, "it gave a gradient norm"),
        (no_accumulation, False, Kernel.ACCUMULATION, r"it gave a gradient norm|the gradient of .* off"),
        (
            lambda: compiled_as(layers, failing),
            True,
            Kernel.COMPILED_LOSS,
            "RuntimeError: no kernel image is available$",
        ),
        (lambda: compiled_as(ddp, doubled), True, Kernel.COMPILED_CLIPPING, "it gave a gradient norm"),
    ],
    ids=lambda each: each.name if isinstance(each, Kernel) else "",
)
def test_only_the_kernel_that_fails_is_left_out(fault, compile_, kernel, reason, capsys):
    write_inputs()
    with without_code_generation("eager"), fault():
        rows = train("run", torch_compile=compile_, **RUN)
    ((name, said),) = left_out(capsys).items()
    assert name == kernel.value and re.search(reason, said), said
    assert_follows_its_curve(rows, "fine-tuning", "fp32")


def test_a_small_parameters_wrong_gradient_is_found_though_the_norm_agrees(capsys):
    write_inputs()
    real = layers._RmsNorm.backward
    with mock.patch.object(layers._RmsNorm, "backward", lambda *call: (real(*call)[0], None, None)):
        train("run", **RUN | {"precision": "bf16", "max_steps": 1})
    assert re.match(r"the gradient of \S+norm.weight was 100% off", left_out(capsys)[Kernel.FUSED_LAYERS.value])


def test_a_matmul_that_the_device_lacks_leaves_the_rest(capsys):
    """A CPU really has none with an fp32 output."""
    write_inputs()
    with as_on_a_gpu(8) as calls, choosing_as_for_a_gpu():
        rows = train("run", **RUN | {"precision": "bf16"})
    assert list(left_out(capsys)) == [Kernel.FP32_OUTPUT.value]
    assert set(calls) == {("flash forward", 2), ("flash backward", 2)}
    assert_follows_its_curve(rows, "fine-tuning", "bf16")


def test_without_a_c_compiler_the_run_goes_on_uncompiled(capsys):
    write_inputs()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        rows = train("run", torch_compile=True, **RUN)
    reasons = left_out(capsys)
    assert len(reasons) == 3 and all("compiler" in reason for reason in reasons.values()), reasons
    assert_follows_its_curve(rows, "fine-tuning", "fp32")


def test_a_part_that_ends_the_process_is_left_out_by_the_restarts(capsys):
    write_inputs()
    notes, settings = Notes(), load_settings(None, settings_for("run", **RUN))
    notes.put("started", time.monotonic())
    with mock.patch.object(layers._Gated, "forward", side_effect=SystemExit):
        # The first start dies on all kernels at once, and the second on the one that is to blame.
        for _ in range(2):
            with pytest.raises(SystemExit):
                run_training(settings, notes)
        run_training(settings, notes)
    assert left_out(capsys) == {Kernel.FUSED_LAYERS.value: "the workers died while they tried it"}
    assert_follows_its_curve(metrics("run"), "fine-tuning", "fp32")


def test_a_part_that_leaves_the_device_of_no_use_has_no_other_blamed(capsys, monkeypatch):
    write_inputs()
    notes, settings = Notes(), load_settings(None, settings_for("run", **RUN))
    notes.put("started", time.monotonic())
    monkeypatch.setattr("plimsoll.training.probe.kernels._still_works", lambda _: False)
    with mock.patch.object(layers._Gated, "forward", side_effect=RuntimeError("an illegal memory access")):
        for where in ("all kernels", Kernel.FUSED_LAYERS.value):
            with pytest.raises(RestartNeededError, match=f"lost in the check of {where}: .* illegal memory"):
                run_training(settings, notes)
        run_training(settings, notes)
    assert left_out(capsys) == {Kernel.FUSED_LAYERS.value: "it failed with RuntimeError: an illegal memory access"}


def test_a_model_with_dropout_is_compared_without_it(capsys):
    train("run", model=save_model("model", "gpt2", resid_pdrop=0.3, attn_pdrop=0.3), data=ragged_file(), max_steps=1)
    assert left_out(capsys) == {}


@pytest.mark.parametrize("precision_", ["fp16", "bf16"])
def test_a_model_that_amplifies_rounding_raises_no_false_alarm(precision_, capsys):
    """Queries and keys with large biases, as in Pythia and Qwen2. Their product overflows an eager attention."""
    model = scale_weights(scale_weights(save_model("model", "qwen2"), "q_proj.bias", 1000), "k_proj.bias", 1000)
    (row,) = train("run", model=model, data=ragged_file(), max_steps=1, precision=precision_)
    assert left_out(capsys) == {} and row["loss"] < 20


def scale_weights(model, name, factor):
    weights = load_file(f"{model}/model.safetensors")
    scaled = {key: tensor * (factor if name in key else 1) for key, tensor in weights.items()}
    save_file(scaled, f"{model}/model.safetensors", {"format": "pt"})
    return model


def test_a_t4_is_not_advised_to_use_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert precision.wider_precisions(torch.device("cuda")) == "fp32"


def test_weights_that_are_not_finite_are_refused():
    with pytest.raises(InputError, match="Check its weights"):
        train("run", model=scale_weights(save_model("model"), "o_proj", torch.nan), data=ragged_file())


def test_a_long_compilation_keeps_saying_so(monkeypatch):
    lines, ticked = [], threading.Semaphore(0)
    monkeypatch.setattr(compiling, "_SECONDS_BETWEEN_LINES", 0.001)
    monkeypatch.setattr(compiling, "announce", lambda *line: (lines.append(line), ticked.release()))
    with compiling.announcing_compilation("the blocks"):
        assert all(ticked.acquire(timeout=60) for _ in range(3))
    assert re.fullmatch(r"the blocks: \d+ s so far", lines[2][1])
