"""Every family trains as its own forward in plain transformers does."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.model.families import FAMILIES, Family
from plimsoll.model.network import KernelSet, Network
from plimsoll.model.ops import attention
from plimsoll.objectives.causal_lm import CausalLm
from support.compiler import without_code_generation
from support.models import FAST, OWN_FORWARD, save_model, tiny_model
from support.reference import decay_groups, loss_per_target, train_plainly
from support.runs import column, id_rows, read_json, train, write_jsonl

ROWS = id_rows([3, 9, 9, 17, 30, 31])
CPU = torch.device("cpu")


def train_both(family, **settings):
    save_model("model", family)
    data = write_jsonl("rows.jsonl", ROWS)
    rows = train("run", model="model", data=data, max_steps=2, schedule="constant", weight_decay=0.1, **settings)
    model = tiny_model(family)
    optimizer = torch.optim.AdamW(decay_groups(model.parameters(), 0.1), lr=1e-3)
    losses, norms = zip(*train_plainly(model, ROWS, [optimizer], steps=2), strict=True)
    assert column(rows, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(rows, "grad_norm") == pytest.approx(norms, rel=1e-4)
    exported = AutoModelForCausalLM.from_pretrained("run/final", attn_implementation="eager")
    assert loss_per_target(exported, ROWS).item() == pytest.approx(loss_per_target(model, ROWS).item(), rel=1e-4)


def test_every_listed_family_is_tested():
    assert FAST.keys() == FAMILIES.keys()


@pytest.mark.parametrize("batching", ["flat", "pad"])
@pytest.mark.parametrize("family", FAST)
def test_fast_path_equals_plain_transformers(family, batching, capsys):
    train_both(family, batching=batching, micro_tokens=64)
    printed = capsys.readouterr()
    assert "fused loss" in printed.out and "Going on without" not in printed.err
    assert read_json("run/probe.json")["batching"] == batching


@pytest.mark.parametrize("family", FAST)
def test_blocks_compile_whole_and_alike_ones_share_a_graph(family, capsys):
    before = counters["stats"]["unique_graphs"]
    with without_code_generation("eager"):
        train_both(family, torch_compile=True)
    assert "compiled (blocks, loss, clipping)" in capsys.readouterr().out
    kinds_of_block = 2 if family == "gpt2" or "layer_types" in FAST[family] else 1
    assert counters["stats"]["unique_graphs"] - before == kinds_of_block + 2


@pytest.mark.parametrize("family", OWN_FORWARD)
def test_other_families_take_their_own_forward_and_say_so(family, capsys):
    train_both(family, batching="flat", micro_tokens=64)
    warnings = capsys.readouterr().err
    assert "transformers' own forward" in warnings
    assert "batches are padded" in warnings


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_eager_attention_and_activation_checkpointing(family):
    train_both(family, attn="eager", grad_ckpt=True)


def test_groups_of_like_length_as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(attention._SHORTEST_SHARE, "cpu", 0.5)
    groups = attention.SampleLengths([31, 30, 17, 9, 9, 3], CPU).groups
    assert [group.lengths for group in groups] == [(31, 30, 17), (9, 9), (3,)]
    train_both("mistral", batching="flat")


def test_start_up_comparison_catches_a_family_that_has_changed(monkeypatch, capsys):
    monkeypatch.setitem(FAMILIES, "gemma2", Family())
    train_both("gemma2")
    assert "Going on without the fused loss: it gave a loss of" in capsys.readouterr().err


def test_auxiliary_loss_is_kept():
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    save_model("model", "mixtral", **options)
    (row,) = train("run", model="model", data=write_jsonl("rows.jsonl", ROWS[-1:]), max_steps=1)
    assert row["loss"] == pytest.approx(loss_per_target(tiny_model("mixtral", **options), ROWS[-1:]).item(), rel=1e-5)
    assert row["loss"] > loss_per_target(tiny_model("mixtral"), ROWS[-1:]).item() + 0.1


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAST)
def test_no_gradient_crosses_from_one_sample_to_another(family, kernel):
    network = Network(tiny_model(family), CausalLm().loss)
    fastest = KernelSet.fastest(network.model, CPU, torch.float32, accumulates=False, compiled=False)
    network.use(replace(fastest, attention=kernel))
    embedded = []
    network.model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[2]))
    first, second = synthetic_samples([12, 9], 256)
    first = type(first)(first.tokens, first.labels * 0 - 100)

    packed_loss = network(collate([first, second], "flat"))
    (gradient,) = torch.autograd.grad(packed_loss, embedded[0])

    assert gradient[0, :12].abs().max() == 0
    assert gradient[0, 12:20].abs().amax(dim=1).min() > 0
    assert packed_loss.item() == pytest.approx(network(collate([second], "flat")).item(), rel=1e-6)
