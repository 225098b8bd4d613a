"""No sample is touched by its neighbours: not a packed document, and not a row whose rotary scaling is by length."""

import itertools

import pytest
import torch

from plimsoll.cli.main import main
from plimsoll.data.sampling.batches import CutRules, RankShare, collate, cut, synthetic_samples
from plimsoll.data.sampling.pools import InMemory
from plimsoll.data.shards.corpus import BEGINS, Entry, Sample, joined
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.network import KernelSet, Network
from plimsoll.objectives.base import CausalLm
from plimsoll.training.probe.trials import BatchShape
from support.compiler import without_code_generation
from support.models import save_model, tiny_model
from support.reference import loss_per_target
from support.runs import id_rows, train, write_jsonl

ROWS = id_rows([9, 3, 30, 2, 17, 2, 21, 12], masked=lambda _: 0)
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [6.0] * 4}
DYNAMIC = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 9.0}}


def assert_is_each_alone(rows, capsys, family, options, **settings):
    """In training, in validation and in `plimsoll eval`. Each row has a model that has seen no other."""
    save_model("model", family, **options)
    data, targets = write_jsonl("rows.jsonl", ROWS), sum(len(row["labels"]) - 1 for row in rows)
    loss, gradient = 0, 0
    for row in (row for row in rows if row["labels"][1:]):
        model = tiny_model(family, **options)
        (share := loss_per_target(model, [row]) * (len(row["labels"]) - 1) / targets).backward()
        loss, gradient = loss + share.item(), gradient + torch.cat([p.grad.flatten() for p in model.parameters()])
    (line,) = train("run", model="model", data=data, val_data=data, max_steps=1, lr=1e-12, **settings)
    assert line["targets"] == line["val_targets"] == targets
    assert (line["loss"], line["val_loss"]) == pytest.approx((loss, loss), rel=1e-5)
    assert line["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert "Going on without" not in capsys.readouterr().err
    assert main(["eval", "run", "--data", "rows.jsonl"]) == 0
    assert f"{loss:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {}),
        ("gpt2", {"batching": "pad", "micro_tokens": 40}),
        ("lowrank_alibi", {"micro_tokens": 11}),
        ("llama", {"torch_compile": True, "micro_tokens": 64}),
        ("lfm2", {}),
    ],
    ids=str,
)
def test_packed_documents_equal_plain_transformers_on_each_alone(family, settings, capsys):
    ids = [token for row in ROWS for token in row["input_ids"]]
    edges = sorted({*itertools.accumulate(len(row["input_ids"]) for row in ROWS), *range(0, len(ids), 32)})
    parts = [dict.fromkeys(("input_ids", "labels"), ids[start:stop]) for start, stop in itertools.pairwise(edges)]
    with without_code_generation("eager"):
        assert_is_each_alone(parts, capsys, family, {}, pack=True, seq_len=32, **settings)


@pytest.mark.parametrize(
    ("family", "options", "settings"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}, {}),
        ("llama", DYNAMIC, {"batching": "pad"}),
        ("olmoe", DYNAMIC | {"head_dim": 8}, {}),
    ],
    ids=["longrope", "dynamic", "dynamic, own forward"],
)
def test_a_rotary_scaling_takes_each_samples_own_length(family, options, settings, capsys):
    assert_is_each_alone(ROWS, capsys, family, options, **settings)


def network_and_batches(family, batching, lengths, budget):
    """Of one window that has documents of these lengths."""
    network = Network(tiny_model(family), CausalLm().loss)
    network.use(KernelSet.fastest(network.model, torch.device("cpu"), torch.float32, accumulates=False, compiled=False))
    documents = [(each.tokens, each.labels, each.tokens.astype("u1") * 0) for each in synthetic_samples(lengths, 256)]
    corpus = InMemory([joined([Sample(*each).as_a_start() for each in documents])], packed=True)
    assert (corpus.samples[0].seams == BEGINS).sum() == len(lengths)
    share = RankShare(corpus, corpus.entries([0]), 1, budget, network.cut_rules)
    return network, [share.load(piece, batching)[0] for piece in share.cut(budget, batching)]


@pytest.mark.parametrize(("family", "batching"), [("llama", "flat"), ("llama", "pad"), ("mamba", "pad")])
def test_no_gradient_crosses_from_one_document_to_another(family, batching):
    network, (batch,) = network_and_batches(family, batching, [12, 9], 128)
    embedded = []
    network.model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[2]))
    outputs = network.target_states(batch) if network.family else network.target_logits(batch)
    (gradient,) = torch.autograd.grad(outputs[11:, 0].sum(), embedded[0])
    sizes = gradient.flatten(0, 1).abs().amax(dim=1)
    assert len(outputs) == 11 + 8 and sizes[:12].max() == 0 < sizes[12:20].min()


@pytest.mark.parametrize(
    ("family", "batching"), [("llama", "flat"), ("llama", "pad"), ("qwen3_5", "flat"), ("lfm2", "flat")]
)
def test_a_trial_bounds_the_memory_of_any_documents(family, batching):
    def peak(network, batch):
        network.zero_grad()
        with AllocationTracker() as tracker:
            network(batch).backward()
        return tracker.peak

    trial = collate(synthetic_samples(BatchShape(2, 64).uneven_lengths(batching, is_varlen=False), 256), batching)
    for lengths in ([64, 40, 24], [64, *[2] * 32], [3] * 40):
        network, batches = network_and_batches(family, batching, lengths, 128)
        assert max(peak(network, batch) for batch in batches) <= 1.01 * peak(network, trial)


def test_short_samples_are_limited_where_each_takes_more_than_its_tokens():
    entries = [Entry(number, length, length - 1) for number, length in enumerate([512, *[1] * 100])]
    trial = BatchShape(2, 512).uneven_lengths("flat", is_varlen=True)
    assert [len(piece) for piece in cut(entries, 1024, "flat")] == [len(trial), 101 - len(trial)]
    assert max(map(len, cut(entries, 200, "pad", CutRules(chunk=64)))) == 3
