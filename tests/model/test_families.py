"""Every family, in the shape that it is published in, trains as its own forward in plain transformers does."""

from dataclasses import replace

import peft
import pytest
import torch
from torch._dynamo.utils import counters

from plimsoll.cli.main import main
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.model.families import FAMILIES, Family, family_of
from plimsoll.model.network import KernelSet, Network
from plimsoll.model.ops import attention
from plimsoll.model.ops.compile import compilable_blocks
from plimsoll.objectives.base import CausalLm
from support.compiler import without_code_generation
from support.models import FAST, OWN_FORWARD, PUBLISHED, WRAPPERS, auto_class, save_model, tiny_model
from support.reference import decay_groups, loss_per_target, train_plainly
from support.runs import column, id_rows, read_json, train, write_jsonl

ROWS = id_rows([3, 9, 9, 17, 30, 75])
IDS = torch.tensor([ROWS[-2]["input_ids"]])
CPU = torch.device("cpu")


def two_steps(**settings):
    run = {"data": write_jsonl("rows.jsonl", ROWS), "seq_len": 80, "max_steps": 2, "schedule": "constant"}
    # Plain transformers has no balancing loss unless it is asked.
    return train("run", model="model", weight_decay=0.1, balance_weight=0, **run | settings)


def assert_is_plain_training(family, rows):
    model = tiny_model(family)
    optimizer = torch.optim.AdamW(decay_groups(model.parameters(), 0.1), lr=1e-3)
    losses, norms = zip(*train_plainly(model, ROWS, [optimizer], steps=2), strict=True)
    assert column(rows, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(rows, "grad_norm") == pytest.approx(norms, rel=3e-4)
    exported = auto_class(family).from_pretrained("run/final", attn_implementation="eager")
    assert read_json("run/final/config.json")["architectures"] == [type(model).__name__]
    torch.testing.assert_close(exported(IDS).logits, model(IDS).logits, rtol=0, atol=5e-3)


def train_both(family, **settings):
    save_model("model", family)
    assert_is_plain_training(family, two_steps(**settings))


def test_every_listed_family_is_tested():
    assert FAST.keys() == FAMILIES.keys()
    for model in map(tiny_model, PUBLISHED):
        assert bool(compilable_blocks(model)) == family_of(model).compiles
    assert {each for family in FAMILIES.values() for each in family.wrappers} == {*WRAPPERS, "gemma3n"}


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_run_that_resumes_under_another_cut_equals_plain_transformers(family, capsys):
    save_model("model", family)
    (first,) = two_steps(stop_after_steps=1)
    assert first["padding"] == 0
    rows = two_steps(batching="pad", micro_tokens=160, grad_ckpt=True)
    assert rows[1]["micro_batches"] > 1 and rows[1]["padding"] > 0
    assert_is_plain_training(family, rows)
    printed = capsys.readouterr()
    assert printed.out.count(": the fused loss") == 2 and "the fused loss, flat batches" in printed.out
    assert "Going on without" not in printed.err


@pytest.mark.parametrize("family", PUBLISHED)
@pytest.mark.slow
def test_an_adapter_loads_on_the_published_class_and_gives_the_logits_of_its_merge(family, capsys):
    save_model("model", family)
    rows = two_steps(lora_rank=2, lr=1e-2, max_steps=3, schedule="constant")
    assert "Going on without" not in capsys.readouterr().err
    base = tiny_model(family).eval()
    assert rows[0]["loss"] == pytest.approx(loss_per_target(base, ROWS).item(), rel=1e-5)
    assert main(["export", "run", "--merge", "--out", "merged"]) == 0
    merged, before = auto_class(family).from_pretrained("merged", attn_implementation="eager"), base(IDS).logits
    adapted = peft.PeftModel.from_pretrained(base, "run/final")(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, adapted, rtol=0, atol=1e-3)
    assert (adapted - before).abs().max() > 0.02


@pytest.mark.parametrize("family", [each for each in PUBLISHED if FAMILIES[WRAPPERS.get(each, [each])[0]].compiles])
@pytest.mark.slow
def test_blocks_compile_whole_and_once_for_any_lengths(family):
    def gradient(lengths):
        network.zero_grad()
        network(collate(synthetic_samples(lengths, 256), "flat")).backward()
        return torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])

    network = Network(tiny_model(family), CausalLm().loss)
    expected = gradient([23])
    kernels = KernelSet.fastest(network.model, CPU, torch.float32, accumulates=False, compiled=True)
    before = counters["stats"]["unique_graphs"]
    with without_code_generation("eager"):
        network.use(replace(kernels, attention="sdpa"))
        gradient([12, 7, 7])
        graphs = counters["stats"]["unique_graphs"]
        assert (gradient([23]) - expected).norm() < 1e-4 * expected.norm()
    assert before + 1 < graphs == counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("family", "kinds_of_block"), [("llama", 1), ("gemma2", 2), ("qwen3_5", 1)])
def test_alike_blocks_share_a_graph_and_are_recomputed_beside_those_with_a_mixer(family, kinds_of_block, capsys):
    before = counters["stats"]["unique_graphs"]
    with without_code_generation("eager"):
        train_both(family, torch_compile=True, grad_ckpt=True)
    assert "compiled (blocks, loss, clipping)" in capsys.readouterr().out
    assert counters["stats"]["unique_graphs"] - before == kinds_of_block + 2


@pytest.mark.parametrize("family", OWN_FORWARD)
def test_other_families_take_their_own_forward_and_say_so(family, capsys):
    train_both(family, batching="flat", micro_tokens=160)
    printed = capsys.readouterr()
    assert f"{family}, not a known one: its own forward" in printed.out
    assert "batches are padded" in printed.err


def test_an_adapter_on_the_head_costs_the_fused_loss_alone(capsys):
    save_model("model", "gemma2", tie_word_embeddings=False)
    rows = two_steps(lora_rank=2, lora_targets="q_proj,lm_head")
    assert rows[0]["loss"] == pytest.approx(
        loss_per_target(tiny_model("gemma2", tie_word_embeddings=False), ROWS).item()
    )
    assert rows[0]["padding"] == 0
    assert "Gemma 2: flat batches, the fused norms and activations; without the fused loss" in capsys.readouterr().out


def test_unusual_attention_costs_flat_batches_alone(capsys):
    save_model("model", "gpt2", reorder_and_upcast_attn=True)
    assert_is_plain_training("gpt2", two_steps())
    assert "GPT-2: the fused loss" in (out := capsys.readouterr().out) and "without flat batches: it sets" in out


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_eager_attention_and_activation_checkpointing(family):
    train_both(family, attn="eager", grad_ckpt=True)


def test_groups_of_like_length_as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(attention._SHORTEST_SHARE, "cpu", 0.5)
    groups = attention.SampleLengths([31, 30, 17, 9, 9, 3], CPU).groups
    assert [group.lengths for group in groups] == [(31, 30, 17), (9, 9), (3,)]
    train_both("mistral", batching="flat")


def test_start_up_comparison_catches_a_family_that_has_changed(monkeypatch, capsys):
    monkeypatch.setitem(FAMILIES, "gemma2", Family("Gemma 2"))
    train_both("gemma2")
    assert "Going on without the fused loss: it gave a loss of" in capsys.readouterr().err


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("family", PUBLISHED)
def test_no_gradient_crosses_from_one_sample_to_another(family, kernel):
    network = Network(tiny_model(family), CausalLm().loss)
    fastest = KernelSet.fastest(network.model, CPU, torch.float32, accumulates=False, compiled=False)
    network.use(replace(fastest, attention=kernel))
    embedded = []
    network.model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[2]))
    first, second, third = synthetic_samples([12, 11, 11], 256)
    first, third = (replace(each, labels=each.labels * 0 - 100) for each in (first, third))

    packed_loss = network(collate([first, second, third], "flat"))
    (gradient,) = torch.autograd.grad(packed_loss, embedded[0])

    assert gradient[0, :12].abs().max() == 0 == gradient[0, 23:].abs().max()
    assert gradient[0, 12:22].abs().amax(dim=1).min() > 0
    assert packed_loss.item() == pytest.approx(network(collate([second], "flat")).item(), rel=1e-5)
