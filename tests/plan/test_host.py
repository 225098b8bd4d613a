"""Host memory beside GPUs. The GPUs are named or stood in for: nothing here runs on one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig

from plimsoll.cli.main import main
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import DoesNotFitError
from plimsoll.plan.arithmetic import GB
from plimsoll.plan.host import Host, ModelSize
from plimsoll.preflight.dry_run import outline
from plimsoll.training.memory_use import require_room_for_model

# 4B parameters in two layers, so that the fake passes are short.
FOUR_B = "--layers 2 --hidden 12288 --ffn 38912 --tokenizer bytes --seq-len 128 --batch-size 2"
KAGGLE = Host("Kaggle", 29 * GB, ranks=2, world_size=2, gpu_limit=15 * GB)
ONE_B = ModelSize(GB, GB, largest=GB // 100, stored_in="bf16")
ADAPTED = replace(ONE_B, n_trained=0)
A_TENSOR_EACH = 0.08


def state(model=ONE_B, precision="fp16", host=KAGGLE, resumes=False, **settings):
    return host.state(
        with_defaults(parse_settings({"model": "a/b", "dry_run": True} | settings), 2), model, precision, resumes
    )


@pytest.mark.parametrize(
    ("case", "gigabytes"),
    [
        ({}, 8),
        ({"model": replace(ONE_B, stored_in="fp32")}, A_TENSOR_EACH),
        ({"resumes": True}, A_TENSOR_EACH),
        ({"engine": "zero2"}, 4),
        ({"engine": "zero2", "precision": "bf16"}, A_TENSOR_EACH),
        ({"engine": "zero2", "host": replace(KAGGLE, gpu_limit=3 * GB)}, 8),
        ({"engine": "zero3"}, A_TENSOR_EACH),
        ({"model": ADAPTED, "lora_rank": 8}, A_TENSOR_EACH),
        ({"model": ADAPTED, "lora_rank": 8, "engine": "zero2", "resumes": True}, 4),
    ],
)
def test_each_rank_holds_what_it_converts_while_it_loads(case, gigabytes):
    assert state(**case).loading == gigabytes * GB


def test_a_frozen_table_is_loaded_in_16_bits_and_never_saved():
    gemma = ModelSize(8 * GB, 0, largest=3 * GB, stored_in="bf16", largest_trained=1000)
    held = state(gemma, lora_rank=8)
    assert (held.loading, held.saving) == (2 * 6 * GB, 2 * 4000) and KAGGLE.holds(held, headroom=0.15)


@pytest.mark.parametrize(
    ("case", "gigabytes"),
    [
        ({"engine": "zero2"}, 20),
        ({"engine": "zero2", "optim": "sgd"}, 16),
        ({"engine": "zero3"}, 22),
        ({"engine": "zero3", "host": replace(KAGGLE, world_size=4)}, 11),
        ({"engine": "zero3", "model": ADAPTED, "lora_rank": 8}, 2),
    ],
)
def test_a_machine_holds_its_ranks_share_of_what_is_offloaded(case, gigabytes):
    counted = state(offload=True, **case)
    assert counted.offloaded_state == gigabytes * GB
    assert counted.total == 4 * GB + gigabytes * GB + counted.saving


def test_a_save_needs_room_for_a_file_and_not_for_a_snapshot():
    assert state().saving == 12 * GB // 48 + 4 * ONE_B.largest


def test_plan_advises_offloading_only_where_the_host_holds_it(ask, capsys):
    on_kaggle = ask(f"{FOUR_B} --gpu T4 --gpus 2")
    assert (on_kaggle["fits"], on_kaggle["host_limit_bytes"]) == (False, 29 * GB)
    assert "recommended_flags" not in on_kaggle
    assert main(f"plan {FOUR_B} --gpu T4 --gpus 2 --engine zero3 --offload".split()) == 0
    assert "take a host with" in capsys.readouterr().out
    roomy = ask(f"{FOUR_B} --gpu T4 --gpus 2 --host-memory 128GB")
    assert roomy["fits"] and "--offload" in roomy["recommended_flags"]
    assert 80 * GB < roomy["host_estimate_bytes"] < 0.85 * 128 * GB


def test_a_plan_for_this_machines_gpu_goes_by_its_available_memory(ask, monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, total_memory=15 * GB)
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, get_device_properties=lambda _: card)
    monkeypatch.setattr("plimsoll.preflight.machine.torch", SimpleNamespace(cuda=cuda, device=torch.device))
    monkeypatch.setattr("plimsoll.preflight.machine.available_bytes", lambda: GB)
    answer = ask("--layers 1 --hidden 64 --tokenizer bytes --seq-len 16")
    assert (answer["fits"], answer["host_limit_bytes"]) == (False, GB)


def test_host_memory_is_refused_where_nothing_would_follow_from_it(capsys):
    assert main(["plan", "--params", "7B", "--host-memory", "64GB"]) == 2
    assert "Nothing follows from --host-memory" in capsys.readouterr().err


@pytest.fixture
def start_on_two_gpus():
    """The check before loading, for a pretrained model of 0.4B parameters in bf16."""
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 2, "vocab_size": 257}
    LlamaConfig(**shape, dtype="bfloat16").save_pretrained("base")

    def start(gpu_gb, host_gb, resumes=False, **given):
        settings, blueprint, _ = outline(
            with_defaults(parse_settings({"model": "base", "tokenizer": "bytes", "dry_run": True} | given), 2)
        )
        meter = SimpleNamespace(limit=gpu_gb * GB, host_bytes=host_gb * GB, used=lambda: 0, release=lambda: None)
        ranks = Ranks(torch.device("cuda"), world_size=2, on_node=2)
        spec = SimpleNamespace(settings=settings, blueprint=blueprint, precision="fp16")
        return require_room_for_model(spec, 8 * blueprint.n_stored, ranks, meter, resumes)

    return start


def test_a_start_is_refused_before_loading_and_its_advice_works(start_on_two_gpus):
    with pytest.raises(DoesNotFitError, match=r"host memory \(loading 3\.\d+ GiB.*\n.*--lora-rank 16.*--engine zero3"):
        start_on_two_gpus(15, 3)
    for mended in ({"lora_rank": 16}, {"engine": "zero3"}, {"resumes": True}):
        assert start_on_two_gpus(15, 3, **mended).total < 15 * GB
    with pytest.raises(DoesNotFitError, match=r"offloaded state 8\.\d+ GiB.*\n.*--no-offload"):
        start_on_two_gpus(15, 8, engine="zero3", offload=True)


@pytest.mark.parametrize(("host_gb", "is_advised"), [(8, False), (16, True)])
def test_a_full_gpu_is_told_to_offload_only_where_the_host_holds_it(start_on_two_gpus, host_gb, is_advised):
    with pytest.raises(DoesNotFitError, match="before any activations") as refusal:
        start_on_two_gpus(2, host_gb)
    assert ("--offload" in refusal.value.fix) == is_advised
