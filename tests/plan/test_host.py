"""Host memory beside GPUs. The GPUs are named or stood in for: nothing here runs on one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig

from plimsoll.cli.main import main
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.engine.specs import ModelSize, spec_of
from plimsoll.memory.execution import Placement
from plimsoll.memory.machine import Host, Machine
from plimsoll.plan.arithmetic import GB
from plimsoll.plan.host import HostState
from plimsoll.preflight.dry_run import outline
from plimsoll.training.order import CostOrder, Workload
from plimsoll.training.probe.refusal import model_refusal

# 4B parameters in two layers, so that the fake passes are short.
FOUR_B = "--layers 2 --hidden 12288 --ffn 38912 --tokenizer bytes --seq-len 128 --batch-size 2"
KAGGLE = Machine("T4", "cuda", "fp16", 15 * GB, world_size=2, on_node=2, host=Host("Kaggle", 29 * GB, ranks=2))
ONE_B = ModelSize(GB, GB, GB // 100, GB // 100, optimizer_bytes=8 * GB, is_loaded=True, stored_in="bf16")
ADAPTED = replace(ONE_B, n_trained=0, optimizer_bytes=0, frozen_bytes=2 * GB)
A_TENSOR_EACH = 0.08


def state(model=ONE_B, machine=KAGGLE, **placement):
    placement = Placement(**placement)
    held = spec_of(placement).memory(model, placement, machine)
    return HostState.of(machine.host, model, held, machine.precision, warm_starts=False, shards=1)


@pytest.mark.parametrize(
    ("case", "gigabytes"),
    [
        ({}, A_TENSOR_EACH),
        ({"engine": "zero2"}, 4),
        ({"engine": "zero2", "model": replace(ONE_B, is_loaded=False)}, A_TENSOR_EACH),
        ({"engine": "zero2", "machine": replace(KAGGLE, precision="bf16")}, A_TENSOR_EACH),
        ({"engine": "zero2", "machine": replace(KAGGLE, limit=3 * GB)}, 8),
        ({"engine": "zero3"}, A_TENSOR_EACH),
        ({"engine": "fsdp"}, 0.12),
        ({"model": ADAPTED}, A_TENSOR_EACH),
        ({"model": ADAPTED, "engine": "zero2"}, 4),
    ],
)
def test_each_rank_holds_what_it_converts_while_it_loads(case, gigabytes):
    assert state(**case).loading == gigabytes * GB


def test_the_host_holds_an_exact_copy_of_frozen_weights_that_16_bits_would_round():
    def held(flags):
        settings = with_defaults(parse_settings({"layers": 1, "tokenizer": "bytes", "dry_run": True} | flags), 2)
        blueprint = outline(settings)[1]
        order = CostOrder.of(settings, blueprint, KAGGLE, Workload(128, 256), None)
        return order.on_host(order.rungs[0]).frozen_originals, 4 * (blueprint.n_params - blueprint.n_trained)

    copy, frozen_in_fp32 = held({"engine": "fsdp", "freeze": "*.mlp.*"})
    assert copy == frozen_in_fp32 > 0
    assert held({"engine": "ddp", "freeze": "*.mlp.*"})[0] == 0


def test_a_frozen_table_is_loaded_in_16_bits_and_never_saved():
    held = state(replace(ADAPTED, n_params=8 * GB, largest=3 * GB, largest_trained=1000))
    assert held.loading == 2 * 6 * GB and held.saving < 10**5


@pytest.mark.parametrize(
    ("case", "gigabytes"),
    [
        ({"engine": "zero2"}, 20),
        ({"engine": "zero2", "model": replace(ONE_B, optimizer_bytes=4 * GB)}, 16),
        ({"engine": "zero3"}, 22),
        ({"engine": "zero3", "machine": replace(KAGGLE, world_size=4)}, 11),
        ({"engine": "zero3", "model": ADAPTED}, 2),
        ({"engine": "fsdp"}, 8),
        ({"engine": "fsdp", "machine": replace(KAGGLE, world_size=4)}, 8),
        ({"engine": "fsdp", "machine": replace(KAGGLE, world_size=4), "across_machines": True}, 4),
    ],
)
def test_a_machine_holds_its_ranks_share_of_what_is_offloaded(case, gigabytes):
    counted = state(offload=True, **case)
    assert counted.offloaded_state == gigabytes * GB
    assert counted.total == 4 * GB + gigabytes * GB + counted.saving


def test_a_save_needs_room_for_a_file_and_not_for_a_snapshot():
    assert state().saving == 2 * (12 * GB // 48 + 4 * ONE_B.largest)


def test_a_plan_offloads_only_where_the_host_holds_it(ask, capsys):
    assert main(f"plan {FOUR_B} --gpu A100-40GB --gpus 2 --memory-limit 39GB --host-memory 29GB".split()) == 0
    assert "it would on a host with" in capsys.readouterr().out
    roomy = ask(f"{FOUR_B} --gpu A100-40GB --gpus 2 --memory-limit 39GB --host-memory 128GB")
    assert roomy["fits"] and roomy["offload"]
    assert 30 * GB < roomy["host_estimate_bytes"] < 0.85 * 128 * GB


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


def order_on(host_gb, length=128, **given):
    """For a pretrained model of 0.4B parameters in bf16."""
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 2, "vocab_size": 257}
    LlamaConfig(**shape, dtype="bfloat16").save_pretrained("base")
    given = parse_settings({"model": "base", "tokenizer": "bytes", "dry_run": True} | given)
    settings, blueprint, _ = outline(with_defaults(given, 2))
    machine = replace(KAGGLE, host=Host("this machine", host_gb * GB, ranks=2, runtime=0))
    return CostOrder.of(settings, blueprint, machine, Workload(length, length))


def test_what_the_host_cannot_hold_is_refused_with_flags_that_it_can():
    order = order_on(4, engine="zero3", offload=True)
    assert order.rungs == []
    refusal = model_refusal(order)
    assert "offloaded state 8." in refusal.cause and "--lora-rank 16" in refusal.fix


def test_only_as_many_blocks_offload_their_inputs_as_the_host_holds():
    def most_offloaded(host_gb):
        return max(rung.recomputation.offloaded_inputs for rung in order_on(host_gb, 500_000, lora_rank=1).rungs)

    # An input is 4.1 GB on each of the two ranks.
    assert [most_offloaded(host_gb) for host_gb in (8, 12, 24)] == [0, 1, 2]
