"""On a real GPU, against the same run on the CPU and against the model's own layers."""

import sys

import pytest

from support.overflowing import save_overflowing
from support.processes import PLIMSOLL, run
from support.runs import assert_matches, column, flags, metrics, ragged_file, read_json, settings_for, train


@pytest.fixture(scope="module")
def on_gpu(gpu_environment, tmp_path_factory):
    check = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    if run(check, environment=gpu_environment, cwd=tmp_path_factory.mktemp("cuda")).status:
        pytest.skip("there is no GPU")
    return gpu_environment


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("fp16", False), ("auto", False), ("auto", True)])
def test_training_and_resuming_match_the_cpu(on_gpu, precision, compiled):
    settings = {"data": ragged_file(), "val_frac": 0.15, "hidden": 64}
    on_the_gpu = {"precision": precision, "torch_compile": compiled, "stop_after_steps": 3}
    command = [*PLIMSOLL, "train", *flags(settings_for("run", **settings | on_the_gpu))]
    for _ in range(2):
        finished = run(command, environment=on_gpu)
        assert finished.status == 0, finished.output
        assert "on cuda" in finished.output
        assert "variable-length attention" in finished.output and "Going on without" not in finished.output
    assert_matches(metrics("run"), train("reference", **settings), 1e-2)
    assert read_json("run/probe.json")["batching"] == "flat"


def test_every_kind_of_attention_equals_its_definition(on_gpu):
    finished = run([sys.executable, "-m", "support.attention", "cuda"], environment=on_gpu)
    assert finished.status == 0, finished.output


def test_inputs_in_host_memory_and_every_other_recomputation_leave_the_gradients(on_gpu):
    finished = run([sys.executable, "-m", "support.recomputation", "cuda"], environment=on_gpu)
    assert finished.status == 0, finished.output


@pytest.mark.parametrize("more", [{}, {"lora_rank": 4, "torch_compile": True}, {"lora_rank": 4, "load_in_4bit": True}])
def test_a_model_that_overflows_fp16_trains_as_in_fp32(on_gpu, more):
    settings = {"model": save_overflowing("model", "residual", hidden_size=64), "data": ragged_file(), "lr": 1e-5}
    finished = run(
        [*PLIMSOLL, "train", *flags(settings_for("run", precision="fp16", **settings | more))], environment=on_gpu
    )
    assert finished.status == 0 and "In fp32" in finished.output, finished.output
    assert "Going on without" not in finished.output
    expected = train("reference", **settings | more | {"torch_compile": False})
    assert column(metrics("run"), "loss") == pytest.approx(column(expected, "loss"), rel=1e-2)


def test_the_fused_layers_equal_the_models_own(on_gpu):
    finished = run([sys.executable, "-m", "support.layers", "cuda"], environment=on_gpu)
    assert finished.status == 0, finished.output


@pytest.mark.parametrize("optim", ["adamw", "muon", "adamw_bf16"])
def test_an_offloaded_optimizer_trains_and_resumes_as_one_on_the_card(on_gpu, optim):
    # Wide enough for a matrix to go in pieces, and for a copy to outlast an update.
    settings = {"data": ragged_file(), "optim": optim, "hidden": 1024, "ffn": 12288, "torch_compile": False}
    for out, more in (("plain", {}), *[("run", {"offload": True, "stop_after_steps": 3})] * 2):
        finished = run([*PLIMSOLL, "train", *flags(settings_for(out, **settings | more))], environment=on_gpu)
        if "no bf16 hardware" in finished.output:
            pytest.skip("this GPU has no bf16")
        assert finished.status == 0, finished.output
    assert_matches(metrics("run"), metrics("plain"), 1e-2)
    assert read_json("run/probe.json")["parts"]["optimizer_state"] == 0
