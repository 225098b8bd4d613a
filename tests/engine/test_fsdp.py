"""Both forms of `--engine fsdp` on real ranks, against one process."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from plimsoll.checkpoint.tensors import Slice
from plimsoll.model.ops import layers
from plimsoll.training.oom import RestartNeededError
from support.compiler import without_code_generation
from support.executions import only
from support.faults import gradients_times, injected, on_step, rank, several
from support.models import edit_config, save_model
from support.overflowing import at_a_low_loss_scale, rare_file, save_with_a_rare_overflow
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

FORMS = {"sharded": {"engine": "fsdp"}, "kept": {"engine": "fsdp", "keeps_weights": True}}
# Step 4 has one sample, so some ranks have none.
RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 2, "micro_tokens": 64, "batch_size": 11, "max_steps": 4}
SHORT = {"data": "ragged.jsonl", "micro_tokens": 48, "batch_size": 4, "max_steps": 2}
LORA = SHORT | {"model": "tied", "lora_rank": 2, "add_tokens": "<a>,<b>"}
SAME_AS_ONE_PROCESS = {
    "new": RUN,
    # Tied, stored in bf16, and grown. SGD's update shows an error in a gradient's size, which Adam's hides.
    "tuned": SHORT | {"model": "tied", "add_tokens": "<a>", "optim": "sgd", "weight_decay": 0.1, "grad_ckpt": True},
    # Many experts get no token on some rank.
    "experts": SHORT | {"model": "experts", "balance_weight": 1, "optim": "muon", "weight_decay": 0.1},
    "lora": LORA,
    "own-code": SHORT | {"model": "own", "trust_remote_code": True, "optim": "sgd"},
}
ONLY_SHARDED = {
    "lora-also": LORA | {"lora_also": "embeddings", "optim": "muon", "grad_ckpt": True},
    "warm": SHORT | {"warmstart_from": "tied", "layers": None, "x2": True},
    "hybrid": SHORT | {"model": "hybrid"},
    "shared-keys": SHORT | {"model": "gemma4", "grad_ckpt": True, "optim": "sgd"},
}
ROLLBACK = RUN | {"on_divergence": "rollback", "divergence_patience": 1, "save_every_steps": 1, "layers": 1}
RARE = {"model": "rare", "data": "rare.jsonl", "max_steps": 3, "lr": 1e-5, "batch_size": 4, "micro_tokens": 20}
MANY = {"data": "same.jsonl", "batch_size": 32, "micro_tokens": 8, "max_steps": 1, "layers": 1, "precision": "bf16"}
RELAY = RUN | {"stop_after_steps": 1}
HALVED = {"data": "text.txt", "seq_len": 200, "batch_size": 3, "micro_batch": 1, "max_steps": 2, "halve_on_oom": True}
# A scalar, a parameter with no elements, and a layer that only some ranks use in a step.
OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

class Config(LlamaConfig):
    model_type = "own"

class Choosy(LlamaMLP):
    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.nothing = torch.nn.Parameter(torch.empty(32, 0))
        self.seldom = torch.nn.Linear(32, 32)

    def forward(self, hidden):
        output, is_chosen = super().forward(hidden) * self.gain, hidden[..., :1] > 1.5
        return torch.where(is_chosen, self.seldom(hidden), output) if is_chosen.any() else output

class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Choosy(config)
"""

# Three ranks get shards of unequal sizes. What is not about the shards runs on two.
two, three, four = Cases(), Cases(), Cases()


def case(name, placement, fault=nullcontext, cases=three, **settings):
    def run():
        with only(placement), nullcontext() if name.endswith("-kernel") else comparing_kernels_once(), fault():
            train(name.partition("+")[0], **settings)

    cases.add(run, name)


def a_bad_step():
    return injected("backward", 3, lambda: float("nan"), micro_batch=1)


def an_overflow_at_a_low_loss_scale():
    return several(at_a_low_loss_scale(), gradients_times(float("inf"), {2}, on_rank=1))


def a_kernel_that_fails_in_backward():
    return mock.patch.object(layers._Gated, "backward", side_effect=RuntimeError("no such kernel"))


@contextmanager
def a_kernel_that_needs_a_restart():
    fault = mock.patch.object(layers._Gated, "backward", side_effect=torch.OutOfMemoryError)
    with fault, pytest.raises(RestartNeededError, match="Out of memory in the check of all kernels"):
        yield


@contextmanager
def on_two_machines():
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(rank() % 2)):
        yield


def keeping_slices(name):
    def keep(_, engine):
        torch.save([vars(each) for each in engine.slices()], f"{name}-slices-{rank()}.pt")

    return on_step("after", keep)


for form, placement in FORMS.items():
    for name, settings in SAME_AS_ONE_PROCESS.items():
        case(f"{form}-{name}", placement, partial(keeping_slices, f"{form}-{name}"), **settings)
    # Where the optimizer's state lies changes no bit.
    case(f"{form}-resumed", placement, stop_after_steps=2, **RUN)
    case(f"{form}-resumed+again", placement | {"offload": True}, **RUN)
    # Only sharded weights come and go between a graph's forward and its backward.
    compiler = partial(without_code_generation, "aot_eager" if form == "sharded" else "eager")
    case(f"{form}-compiled", placement, compiler, two, torch_compile=True, **SHORT | {"model": "windows"})
    case(f"{form}-fp16", placement, an_overflow_at_a_low_loss_scale, two, precision="fp16", **RARE)
    case(f"{form}-many", placement | {"offload": True}, cases=two, optim="adamw_bf16", **MANY)
    case(f"{form}-one", placement, cases=two, optim="adamw_bf16", **MANY | {"batch_size": 2})
for name, settings in ONLY_SHARDED.items():
    case(f"sharded-{name}", FORMS["sharded"], **settings)
case("sharded-lora-resumed", FORMS["sharded"], stop_after_steps=1, **LORA)
case("sharded-lora-resumed+again", FORMS["sharded"], **LORA)
case("sharded-rollback", FORMS["sharded"], a_bad_step, two, **ROLLBACK)
case("sharded-bad-kernel", FORMS["sharded"], a_kernel_that_fails_in_backward, two, **SAME_AS_ONE_PROCESS["tuned"])
case("sharded-large-kernel", FORMS["sharded"], a_kernel_that_needs_a_restart, two, **SHORT)
case("kept-oom", FORMS["kept"], partial(injected, "backward", 3, on_rank=1), two, **RUN | {"micro_tokens": 200})
case("kept-halved", FORMS["kept"], partial(injected, "forward", 2, on_rank=1, times=2), two, **HALVED)
case("relay+sharded", FORMS["sharded"], **RELAY)
case("relay+kept", FORMS["kept"], on_two_machines, four, **RELAY)
if find_spec("deepspeed"):
    case("relay+zero", {"engine": "zero1"}, cases=four, **RELAY)
for name, placement in (("within", FORMS["sharded"]), ("across", FORMS["sharded"] | {"across_machines": True})):
    fault = partial(lambda name: several(on_two_machines(), keeping_slices(name)), f"{name}-experts")
    case(f"{name}-experts", placement, fault, four, **SAME_AS_ONE_PROCESS["experts"])


def save_own_code(folder):
    save_model(folder)
    (folder / "own.py").write_text(OWN_CODE)
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    added = {"gain": torch.tensor(0.7), "seldom.weight": torch.randn(32, 32) / 8}
    added |= {"seldom.bias": torch.zeros(32), "nothing": torch.empty(32, 0)}
    state = {f"model.layers.{n}.mlp.{name}": each.clone() for n in (0, 1) for name, each in added.items()}
    torch.save(tensors(folder) | state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, warm_python):
    folder = tmp_path_factory.mktemp("fsdp")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHON_EXEC", warm_python)
        ragged_file()
        Path("text.txt").write_text(" ".join(map(str, range(900))))
        write_jsonl("same.jsonl", id_rows([8]) * 32)
        rare_file("rare.jsonl", 3)
        save_with_a_rare_overflow(folder / "rare")
        save_model("tied", dtype=torch.bfloat16, tie_word_embeddings=True)
        save_model("experts", "qwen3_moe", num_experts=32, moe_intermediate_size=4)
        for name, family in (("hybrid", "lfm2"), ("gemma4", "gemma4"), ("windows", "qwen3")):
            save_model(name, family)
        save_own_code(folder / "own")
        train("relay", **RELAY)
        outcomes = two.launch(__file__, "two", 2, folder) | three.launch(__file__, "three", 3, folder)
        outcomes |= four.launch(__file__, "four", 4, folder)
    assert {name: outcome for name, outcome in outcomes.items() if any(outcome)} == {}
    return folder


@pytest.fixture(autouse=True)
def _in_the_ranks_folder(folder, _in_own_folder, monkeypatch):
    monkeypatch.chdir(folder)


def reference(name, settings):
    """One process under ddp, which takes each step in one piece."""
    return metrics(f"one-{name}") or train(f"one-{name}", **settings | {"micro_tokens": 10_000})


def assert_same_run(out, name, settings):
    assert_matches(metrics(out), reference(name, settings))
    assert_same_tensors(pointed(out), pointed(f"one-{name}"), tolerance=2e-5)


RUNS = [(form, name) for form in FORMS for name in SAME_AS_ONE_PROCESS] + [("within", "experts"), ("across", "experts")]


@pytest.mark.parametrize(("form", "name"), RUNS + [("sharded", name) for name in ONLY_SHARDED])
def test_it_is_the_run_of_one_process(form, name):
    assert_same_run(f"{form}-{name}", name, (SAME_AS_ONE_PROCESS | ONLY_SHARDED)[name])


@pytest.mark.parametrize(("form", "name"), RUNS)
def test_the_ranks_slices_hold_each_element_once(form, name):
    reference(name, SAME_AS_ONE_PROCESS[name])
    by_rank = [[Slice(**each) for each in torch.load(file)] for file in sorted(Path().glob(f"{form}-{name}-slices-*"))]
    # The second machine has a copy of the first's shards.
    assert [*map(bool, by_rank)] == {"within": [True, True, False, False], "across": [True] * 4}.get(form, [True] * 3)
    joined = {}
    for each in sorted((each for slices in by_rank for each in slices), key=lambda each: each.start):
        held = joined.get(each.name, each.values[:0]).flatten()
        assert each.start == len(held)
        held = torch.cat([held, each.values])
        joined[each.name] = held.view(each.shape) if len(held) == torch.Size(each.shape).numel() else held
    torch.testing.assert_close(joined, tensors(pointed(f"one-{name}")), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("out", "unbroken"), [(f"{f}-resumed", f"{f}-new") for f in FORMS] + [("sharded-lora-resumed", "sharded-lora")]
)
def test_a_resume_is_bit_identical(out, unbroken):
    assert_identical(out, unbroken)


def test_one_run_through_every_engine_and_three_world_sizes():
    train("relay", **RUN)
    assert_same_run("relay", "new", RUN)


def test_a_rank_that_keeps_its_weights_recovers_from_an_oom_alone():
    assert column(metrics("kept-oom"), "oom_retries") == [0, 0, 1, 0]
    assert_same_run("kept-oom", "new", RUN)


def test_halved_windows_do_not_add_to_the_gradients_of_a_rank_that_had_room():
    with only(), injected("forward", 2, times=2):
        assert_matches(metrics("kept-halved"), train("one-halved", **HALVED))
    assert read_json(pointed("kept-halved") / "cursor.json")["events"]


def test_a_rollback():
    with a_bad_step():
        assert_same_run("sharded-rollback", "rollback", ROLLBACK)
    assert read_json(pointed("sharded-rollback") / "cursor.json")["events"]


def test_blocks_that_differ_compile_and_only_a_kernel_that_fails_is_left_out():
    for form in FORMS:
        assert_matches(metrics(f"{form}-compiled"), reference("windows", SHORT | {"model": "windows"}))
    assert_same_run("sharded-bad-kernel", "tuned", SAME_AS_ONE_PROCESS["tuned"])
    printed = "".join(path.read_text() for path in Path().glob("output-*.log"))
    assert printed.count("compiled (blocks, loss)") == len(FORMS)
    assert printed.count("Going on without") == printed.count("Going on without the fused norms") == 1


@pytest.mark.parametrize("form", FORMS)
def test_fp16_widens_on_all_ranks_and_skips_on_all(form):
    with nullcontext() if metrics("one-rare") else gradients_times(float("inf"), {2}):
        expected = reference("rare", RARE)
    rows = metrics(f"{form}-fp16")
    assert_matches(rows, expected, tolerance=1e-2)
    assert column(rows, "skipped") == [False, True, False]
    assert rows[2]["loss_scale"] == rows[1]["loss_scale"] / 2
    assert {tensor.dtype for tensor in tensors(pointed(f"{form}-fp16")).values()} == {torch.float32}


@pytest.mark.parametrize("form", FORMS)
def test_micro_batches_accumulate_in_fp32(form):
    """All rows are one row, so 16 equal gradients must add up to the single one. In bf16 they would not."""
    (many,), (one,) = (metrics(f"{form}-{count}") for count in ("many", "one"))
    assert many["micro_batches"] == 32
    assert many["grad_norm"] == pytest.approx(one["grad_norm"], rel=2e-5)
