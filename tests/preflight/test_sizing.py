import runpy
import sys
from contextlib import nullcontext

import pytest

from plimsoll.config.settings import Settings
from plimsoll.memory.execution import Execution, Recomputation
from plimsoll.memory.machine import Machine
from plimsoll.model.blueprint import Blueprint
from plimsoll.training.order import CostOrder, Workload
from plimsoll.training.probe import fake_pass
from plimsoll.training.probe.estimate import Estimate
from plimsoll.training.probe.shapes import BatchShape
from support.executions import fake_model
from support.models import save_model
from support.processes import ROOT, run
from support.runs import id_rows, read_json, write_jsonl

LONGEST_SAMPLE = Estimate.longest_sample
SMALL = "--layers 2 --hidden 256 --tokenizer bytes --seq-len 512 --batch-size 4"
# 0.4B parameters in few layers, so that the fake passes are short.
LARGE = "--layers 2 --hidden 4096 --ffn 12288 --tokenizer bytes --seq-len 2048 --batch-size 64"


def test_the_estimate_is_what_the_probe_then_measures():
    write_jsonl("full.jsonl", id_rows([512] * 4))
    program = (
        "import contextlib\n"
        "from plimsoll.cli.main import main\n"
        "with open('plan.json', 'w') as file, contextlib.redirect_stdout(file):\n"
        f"    main('plan --json {SMALL}'.split())\n"
        f"main('train --data full.jsonl --max-steps 1 --probe-only --out run {SMALL}'.split())"
    )
    finished = run([sys.executable, "-c", program])
    assert finished.status == 0, finished.output
    planned, probed = read_json("plan.json"), read_json("run/probe.json")
    assert planned["micro_tokens"] == probed["micro_tokens"] == 2048
    assert planned["estimate_bytes"] == pytest.approx(probed["estimate_bytes"], rel=0.1)
    # Most of a small run's memory is Python's, so the part that is estimated has to hold by itself.
    assert planned["activations_bytes"] == pytest.approx(probed["parts"]["activations"], rel=0.1)


def test_a_smaller_card_gets_smaller_micro_batches_and_then_sharding(ask):
    def chosen(flags):
        answer = ask(f"{LARGE} {flags}")
        assert answer["fits"] and answer["estimate_bytes"] <= 0.85 * answer["limit_bytes"]
        return answer["engine"], answer["precision"], answer["grad_ckpt"], answer["micro_tokens"]

    engine, precision, grad_ckpt, tokens = chosen("--gpu T4")
    assert (engine, precision, grad_ckpt, 2048 < tokens < 32768) == ("ddp", "fp16", False, True)
    assert chosen("--gpu L4 --gpus 4 --memory-limit 8GB")[:3] == ("fsdp", "bf16", False)


def test_the_longest_sample_fits_and_one_a_little_longer_does_not(ask, monkeypatch):
    monkeypatch.setattr(Estimate, "longest_sample", LONGEST_SAMPLE)
    flags = "--layers 1 --hidden 4096 --tokenizer bytes --batch-size 1 --gpu T4 --no-grad-ckpt --no-offload"
    longest = ask(f"{flags} --seq-len 64")["longest_sample"]
    monkeypatch.setattr(Estimate, "longest_sample", lambda _: 0)
    assert [ask(f"{flags} --seq-len {round(longest * factor)}")["fits"] for factor in (1, 1.02)] == [True, False]


def test_the_recommended_flags_make_the_run_fit(ask):
    flags = f"{LARGE} --gpu T4 --micro-batch 32"
    mended = ask(f"{flags} {ask(flags)['recommended_flags']}")
    assert mended["fits"] and "recommended_flags" not in mended and mended["effective_batch"] == 64


def test_what_changes_the_mathematics_is_offered_only_where_it_fits_and_never_taken(ask):
    flags = f"{LARGE} --gpu L4 --memory-limit 5.5GB --no-offload"
    answer = ask(flags)
    assert not answer["fits"] and not answer["offload"]
    assert answer["would_fit_with"] == ["--offload", "--optim adamw_bf16", "--optim adafactor"]
    assert ask(f"{flags} --optim adamw_bf16")["fits"] and not ask(f"{flags} --optim adamw_8bit")["fits"]


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        ("llama", {"cheap_parts": True, "blocks": 4}),
        ("gemma2", {"cheap_parts": True, "blocks": 8, "tile_tokens": 512, "offloaded_inputs": 7}),
    ],
)
def test_skipping_repeated_blocks_and_extrapolating_give_what_a_whole_pass_does(family, plan, monkeypatch):
    blueprint = Blueprint.of_base(save_model("model", family, num_hidden_layers=8, layer_types=None), 0, False)

    def activations():
        model = fake_model(blueprint, "bf16")
        return model.activations(BatchShape(1, 3072), Recomputation(**plan), loss_chunk=256)

    with monkeypatch.context() as patch:
        patch.setattr(fake_pass, "_LONGEST_TRACED", 2048)
        quick = activations()
    for shortcut in ("_skipping_repeats", "_skipping_tiles"):
        monkeypatch.setattr(fake_pass, shortcut, lambda *_: nullcontext())
    assert quick == pytest.approx(activations(), rel=0.02)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "bloom"])
def test_a_models_folder_needs_no_weights(family, ask, tmp_path):
    save_model("model", family)
    (tmp_path / "model" / "model.safetensors").unlink()
    stored, recomputed = (ask(f"--model model --seq-len 256 --gpu L4 {flag}") for flag in ("", "--grad-ckpt"))
    assert 0 < recomputed["activations_bytes"] < stored["activations_bytes"]


def test_cheap_parts_are_not_counted_on_where_blocks_may_be_compiled():
    blueprint, card = Blueprint.of_base(save_model("model"), 0, False), Machine("any", "cuda", "bf16", 2**40)

    def need(torch_compile, cheap_parts):
        order = CostOrder.of(Settings(torch_compile=torch_compile), blueprint, card, Workload(64, 64))
        plan = Recomputation(cheap_parts=cheap_parts)
        execution = Execution(micro_tokens=64, batching="pad", loss_chunk=8, recomputation=plan)
        return Estimate(order).need(execution, BatchShape(1, 64)).activations

    assert need(False, True) < need(False, False) == need("auto", True)


def test_a_recurrence_that_runs_token_by_token_is_not_traced_at_ever_longer_lengths(ask):
    answer = ask(f"--model {save_model('model', 'mamba')} --seq-len 4 --batch-size 1 --gpu L4")
    assert answer["fits"] and "longest_sample" not in answer


def test_lora_trains_little_and_keeps_its_base_in_half_precision(ask):
    full, lora = (ask(f"--model {save_model('model')} --gpu L4 {flag}") for flag in ("", "--lora-rank 1"))
    assert lora["gradients_bytes"] < full["gradients_bytes"] / 10
    assert lora["weights_bytes"] < 0.6 * full["weights_bytes"]


def test_param_count_proves_a_range(capsys):
    count = runpy.run_path(str(ROOT / "config" / "param_count.py"))["main"]
    assert count(["--model", str(ROOT / "config" / "olmo3-32b.json"), "--min", "32B", "--max", "33B"]) == 0
    assert "32,233,522,176  parameters, within" in capsys.readouterr().out
    assert count(["--preset", "ounce100m", "--max", "100M"]) == 1
    assert "106,194,240  parameters, NOT within" in capsys.readouterr().out
