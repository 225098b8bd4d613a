"""ZeRO through real DeepSpeed, on real ranks."""

import json
import os
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from plimsoll.memory.meter import CpuMeter
from plimsoll.model.ops.cheap_parts import _Recipe
from support.compiler import without_code_generation
from support.executions import only
from support.faults import (
    gradients_times,
    injected,
    live_tensor_bytes,
    memory_ceiling,
    on_step,
    rank,
    several,
    watching,
)
from support.models import save_model
from support.overflowing import at_a_low_loss_scale, rare_file, save_overflowing, save_with_a_rare_overflow
from support.ranks import Cases
from support.runs import (
    assert_identical,
    assert_matches,
    assert_same_tensors,
    column,
    id_rows,
    metrics,
    pointed,
    ragged_file,
    read_json,
    tensors,
    train,
    write_jsonl,
)
from support.shortcuts import comparing_kernels_once

pytestmark = pytest.mark.slow
pytest.importorskip("deepspeed")

STAGES = ("zero1", "zero2", "zero3")
RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 3, "micro_tokens": 48, "batch_size": 11}
RUN |= {"max_steps": 4}
TUNE = RUN | {"model": "grown", "weight_decay": 0.1}
RELAY = RUN | {"max_steps": 8, "stop_after_steps": 2}
LORA = RUN | {"model": "base", "lora_rank": 4, "grad_ckpt": True, "add_tokens": "<a>,<b>"}
# ZeRO-3 spends its time on each module, and an adapter adds three.
LORA |= {"lora_targets": "q_proj,down_proj"}
WHOLE = LORA | {"lora_also": "embeddings", "max_steps": 2}
WARM = RUN | {"warmstart_from": "base", "layers": None, "x2": True, "head_rank": 8, "kv_heads": None}
WARM |= {"max_steps": 2}
ROLLBACK = RUN | {"on_divergence": "rollback", "divergence_patience": 2, "save_every_steps": 1}
ROLLBACK |= {"max_steps": 6, "layers": 1}
MANY = {"data": "same.jsonl", "batch_size": 128, "micro_tokens": 8, "max_steps": 1, "layers": 1}
# Many experts get no token, and the ranks' shares are unequal.
EXPERTS = RUN | {"model": "experts", "balance_weight": 1, "batch_size": 3, "max_steps": 3}
OWN_FORWARD = RUN | {"model": "olmoe", "balance_weight": 1, "max_steps": 2}
HYBRID = {"model": "hybrid", "data": "ragged.jsonl", "micro_tokens": 48, "batch_size": 11, "max_steps": 1}
HYBRIDS = {"hybrid": HYBRID, "hybrid-lora": HYBRID | {"lora_rank": 2}}
# The ranks have unequal numbers of tiles, and some micro-batches are within one.
MEASURES = {"cheap_parts": True, "blocks": 1, "tile_tokens": 16, "offloaded_inputs": 1}
SHORT = {"data": "ragged.jsonl", "micro_tokens": 48, "batch_size": 5, "max_steps": 2}
RECOMPUTED = {
    "dense": SHORT | {"model": "base"},
    "adapter": SHORT | {"model": "base", "lora_rank": 2, "lora_targets": "up_proj"},
    "mixture": SHORT | {"model": "shared-experts", "balance_weight": 1},
    "shared-keys": SHORT | {"model": "shared-keys", "max_steps": 1},
}
OVERFLOW = RUN | {"layers": 1}
BEYOND_FP16 = {
    "gemma": {"model": "gemma", "data": "ragged.jsonl", "max_steps": 2, "lr": 1e-5, "grad_ckpt": True},
    "rare": {"model": "rare", "data": "rare.jsonl", "max_steps": 3, "lr": 1e-5, "batch_size": 4, "micro_tokens": 20},
}
# Stages 1 and 2 are one optimizer in DeepSpeed, and stage 3 is another. So most features are tried under both of those.
OFFLOADED, TUNED, ADAPTED = ("zero2", "zero3"), ("zero2", "zero3"), ("zero1", "zero3")
SKIPPING = [("zero1", "fp16"), ("zero2", "fp32"), ("zero2", "bf16"), ("zero3", "fp16")]
ACCUMULATING = [("zero1", "fp16"), ("zero2", "bf16"), ("zero3", "bf16")]
WIDENING = [("zero1", "rare"), ("zero3", "rare"), ("zero3", "gemma")]
RECOMPUTING = [("zero2", "dense"), ("zero2", "mixture"), ("ddp", "adapter"), ("ddp", "shared-keys")]
RECOMPUTING += [("zero3", name) for name in RECOMPUTED]

two, three = Cases(), Cases()


@contextmanager
def fp16_on_cpu():
    import deepspeed

    with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True):
        yield


def two_bad_steps():
    return several(*(injected("backward", step, lambda: float("nan"), micro_batch=1) for step in (3, 4)))


@two.add
def live_bytes_over_ten_saves():
    seen = []

    def note(moment):
        if (moment.phase, moment.micro_batch) == ("forward", 1) and moment.step in (3, 12):
            seen.append(live_tensor_bytes())

    with watching(note), mock.patch.object(CpuMeter, "host_has_room", lambda *_: False):
        train("saves", engine="zero3", data="same.jsonl", save_every_steps=1, max_steps=12, batch_size=2, layers=1)
    Path(f"live-{rank()}.json").write_text(json.dumps(seen))


@two.add
def cheap_parts_are_made_again_under_zero3():
    with (
        only(recomputation={"cheap_parts": True}),
        mock.patch.object(_Recipe, "follow", autospec=True, side_effect=_Recipe.follow) as follow,
        on_step("before", lambda *_: follow.reset_mock()),
    ):
        train("zero3-cheap", engine="zero3", data="same.jsonl", batch_size=2, max_steps=1)
    assert follow.call_count == 6, "two norms and a gate in each block"


def case(name, fault=nullcontext, cases=two, **settings):
    def run():
        with fp16_on_cpu(), comparing_kernels_once(), fault():
            train(name.partition("+")[0], **settings)

    cases.add(run, name)


for stage in STAGES:
    case(stage, engine=stage, **RUN)
    case(f"{stage}-resumed", engine=stage, stop_after_steps=2, **RUN)
    case(f"{stage}-resumed+again", engine=stage, **RUN)
for stage in OFFLOADED:
    case(f"{stage}-offload", engine=stage, offload=True, **RUN)
for stage in TUNED:
    case(f"{stage}-sgd", engine=stage, optim="sgd", stop_after_steps=2, grad_ckpt=True, **TUNE)
    case(f"{stage}-sgd+resumed", engine=stage, optim="sgd", **TUNE)
for stage in ADAPTED:
    case(f"{stage}-lora", engine=stage, stop_after_steps=2, **LORA)
    case(f"{stage}-lora+resumed", engine=stage, **LORA)
for stage, precision in SKIPPING:
    overflow = partial(gradients_times, float("inf"), {2}, on_rank=1)
    case(f"{stage}-{precision}", overflow, engine=stage, precision=precision, stop_after_steps=2, **OVERFLOW)
    case(f"{stage}-{precision}+resumed", engine=stage, precision=precision, offload=True, **OVERFLOW)
for stage, precision in ACCUMULATING:
    case(f"{stage}-{precision}-64", engine=stage, precision=precision, **MANY)
    case(f"{stage}-{precision}-1", engine=stage, precision=precision, **MANY | {"batch_size": 2})
for phase in ("forward", "backward", "validation"):
    case(f"zero1-oom-{phase}", partial(injected, phase, 3, on_rank=1), engine="zero1", **RUN | {"micro_tokens": 200})
for engine, name in WIDENING:
    case(f"{engine}-{name}", at_a_low_loss_scale, engine=engine, precision="fp16", **BEYOND_FP16[name])
case("zero1-shrinks", partial(memory_ceiling, 45, from_step=2), engine="zero1", **RUN | {"micro_tokens": 200})
case("zero2-compiled", without_code_generation, engine="zero2", torch_compile=True, grad_ckpt=True, **RUN)
case("zero1-lora-compiled", partial(without_code_generation, "eager"), engine="zero1", torch_compile=True, **LORA)
case("zero3-own-forward", engine="zero3", **OWN_FORWARD)
for stage in ("zero2", "zero3"):
    case(f"{stage}-experts", engine=stage, grad_ckpt=True, **EXPERTS)
for name, settings in HYBRIDS.items():
    case(f"zero3-{name}", engine="zero3", **settings)
for engine, name in RECOMPUTING:
    case(f"{engine}-recomputed-{name}", partial(only, recomputation=MEASURES), engine=engine, **RECOMPUTED[name])
case("ddp-experts", partial(injected, "backward", 2, on_rank=1), **EXPERTS | {"micro_tokens": 200})
case("zero3-lora-bf16", engine="zero3", precision="bf16", offload=True, **LORA)
case("zero2-lora", engine="zero2", **LORA)
case("zero3-lora-whole", engine="zero3", **WHOLE)
case("zero3-warm", engine="zero3", **WARM)
case("zero3-rollback", two_bad_steps, engine="zero3", **ROLLBACK)
case("relay", engine="ddp", **RELAY)
case("relay+zero2", engine="zero2", **RELAY)
case("relay+zero3", cases=three, engine="zero3", **RELAY)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, warm_python):
    folder = tmp_path_factory.mktemp("zero")
    ragged_file(folder / "ragged.jsonl")
    write_jsonl(folder / "same.jsonl", id_rows([8]) * 128)
    save_model(folder / "grown", vocab_size=256, eos_token_id=255)
    save_model(folder / "base")
    save_overflowing(folder / "gemma", "residual")
    save_with_a_rare_overflow(folder / "rare")
    rare_file(folder / "rare.jsonl", 3)
    save_model(folder / "olmoe", "olmoe")
    save_model(folder / "experts", "qwen3_moe", num_experts=64)
    save_model(folder / "hybrid", "lfm2")
    save_model(folder / "shared-experts", "qwen3_next")
    save_model(folder / "shared-keys", "gemma4_text")
    with mock.patch.dict(os.environ, PYTHON_EXEC=warm_python):
        outcomes = two.launch(__file__, "two", 2, folder)
    assert {name: outcome for name, outcome in outcomes.items() if any(outcome)} == {}
    return folder


@pytest.fixture(autouse=True)
def _in_the_ranks_folder(folder, _in_own_folder, monkeypatch):
    monkeypatch.chdir(folder)


def reference(name="reference", **settings):
    """One process, which takes each step in one piece."""
    return metrics(name) or train(name, **RUN | settings | {"micro_tokens": 10_000, "stop_after_steps": None})


@pytest.mark.parametrize("out", [*STAGES, *(f"{stage}-offload" for stage in OFFLOADED)])
def test_fp32_matches_one_process(out):
    assert_matches(metrics(out), reference())
    # Step 4 has one sample, so a rank had none. The optimizer's state shows that the probe left no trace.
    assert column(reference(), "samples")[3] == 1
    assert_same_tensors(pointed(out), pointed("reference"), tolerance=2e-5)


def test_compiled_blocks_and_no_part_left_out_at_any_stage():
    assert_matches(metrics("zero2-compiled"), reference())
    assert_matches(metrics("zero1-lora-compiled"), metrics("zero1-lora"))
    printed = min(Path().glob("output-*.log")).read_text()
    assert printed.count("compiled (blocks, loss)") == 2 and "Going on without" not in printed


@pytest.mark.parametrize("stage", STAGES)
def test_resume_is_bit_identical(stage):
    assert_identical(f"{stage}-resumed", stage)


@pytest.mark.parametrize("stage", TUNED)
def test_pretrained_model_with_grown_embeddings_and_sgd(stage):
    assert_matches(metrics(f"{stage}-sgd"), reference("tuned", optim="sgd", **TUNE))


@pytest.mark.parametrize(
    ("name", "tolerance"), [*((f"{stage}-lora", 1e-5) for stage in STAGES), ("zero3-lora-bf16", 5e-2)]
)
def test_lora_with_activation_checkpointing(name, tolerance):
    assert_matches(metrics(name), reference("lora", **LORA), tolerance)
    assert tensors(pointed(name)).keys() == tensors(pointed("lora")).keys()


def test_lora_with_whole_embeddings_under_zero3():
    assert_matches(metrics("zero3-lora-whole"), reference("whole", **WHOLE))


def test_a_warm_start_of_an_alibi_model_under_zero3():
    assert_matches(metrics("zero3-warm"), reference("warm", **WARM))


def test_a_rollback_under_zero3():
    with two_bad_steps():
        assert_matches(metrics("zero3-rollback"), reference("rollback", **ROLLBACK))
    assert read_json(pointed("zero3-rollback") / "cursor.json")["events"]


def test_zero3_does_not_grow_with_its_saves():
    for early, late in (read_json(f"live-{each}.json") for each in (0, 1)):
        assert late == early > 0


def test_a_model_on_its_own_forward_under_zero3():
    assert_matches(metrics("zero3-own-forward"), reference("moe", **OWN_FORWARD))


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3"])
def test_ranks_balance_their_experts_as_one_process_does(engine):
    rows, expected = metrics(f"{engine}-experts"), reference("one-experts", **EXPERTS)
    assert_matches(rows, expected)
    for name in ("balance_loss", "busiest_expert", "idle_experts"):
        assert column(rows, name) == pytest.approx(column(expected, name), rel=1e-5)
    assert min(column(rows, "idle_experts")) > 0


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_mixer_that_zero_3_gathers_whole_gets_its_gradients(name):
    assert_matches(metrics(f"zero3-{name}"), train(f"one-{name}", **HYBRIDS[name]))


@pytest.mark.parametrize(("engine", "name"), RECOMPUTING)
def test_every_kind_of_recomputation_on_ranks_with_unequal_lengths(engine, name):
    expected = metrics(f"one-{name}") or train(f"one-{name}", **RECOMPUTED[name])
    assert_matches(metrics(f"{engine}-recomputed-{name}"), expected)


@pytest.mark.parametrize(("engine", "name"), WIDENING)
def test_what_overflows_fp16_on_any_rank_is_kept_in_fp32_on_all(engine, name):
    expected = metrics(f"{name}-fp32") or train(f"{name}-fp32", **BEYOND_FP16[name])
    assert_matches(metrics(f"{engine}-{name}"), expected, tolerance=1e-2)


@pytest.mark.parametrize(("stage", "precision"), SKIPPING)
def test_an_overflow_on_one_rank_skips_the_step_on_all(stage, precision):
    with nullcontext() if metrics("overflowed") else gradients_times(float("inf"), {2}):
        expected = reference("overflowed", **OVERFLOW)
    rows = metrics(f"{stage}-{precision}")
    assert column(rows, "skipped") == [False, True, False, False]
    assert_matches(rows, expected, tolerance=1e-5 if precision == "fp32" else 1e-2)
    assert column(rows, "loss_scale") == ([65536] * 2 + [32768] * 2 if precision == "fp16" else [1] * 4)
    assert {str(tensor.dtype) for tensor in tensors(pointed(f"{stage}-{precision}")).values()} == {"torch.float32"}


@pytest.mark.parametrize(("stage", "precision"), ACCUMULATING)
def test_64_micro_batches_accumulate_in_fp32(stage, precision):
    """All rows are one row, so 64 equal gradients must add up to the single one. In half precision they would not."""
    (many,), (one,) = (metrics(f"{stage}-{precision}-{count}") for count in (64, 1))
    assert many["micro_batches"] == 128
    assert many["grad_norm"] == pytest.approx(one["grad_norm"], rel=2e-5)


@pytest.mark.parametrize("name", ["oom-forward", "oom-backward", "oom-validation", "shrinks"])
def test_zero1_recovers_in_place(name):
    rows = metrics(f"zero1-{name}")
    assert sum(column(rows, "oom_retries")) >= 1
    assert_matches(rows, reference())


def test_one_run_through_three_engines_and_three_world_sizes(folder, warm_ranks):
    assert three.launch(__file__, "three", 3, folder) == {"relay+zero3": [None] * 3}
    assert read_json("relay/latest.json")["step"] == 6
    assert_matches(train("relay", **RELAY), reference("unbroken", **RELAY))
    assert_same_tensors(pointed("relay"), pointed("unbroken"), tolerance=2e-5)


@pytest.mark.parametrize("stage", STAGES)
def test_saved_tensors_are_whole_and_carry_no_wrapper_names(stage):
    reference()
    for part in (pointed, lambda out: f"{out}/final"):
        shapes = [{name: tensor.shape for name, tensor in tensors(part(out)).items()} for out in (stage, "reference")]
        assert shapes[0] == shapes[1]
        assert "model.layers.0.mlp.up_proj.weight" in shapes[0]
