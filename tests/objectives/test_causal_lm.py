"""The objective, against transformers' own loss."""

import math

import pytest
import torch

from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.data.shards.corpus import Sample
from plimsoll.model.network import Network
from plimsoll.objectives.base import CausalLm
from plimsoll.objectives.text_score import TextScore
from support.models import tiny_model


def test_micro_batches_of_any_cut_add_up_to_the_mean_over_all_targets():
    objective, model = CausalLm(), tiny_model()
    samples = [Sample(each.tokens, each.tokens.copy()) for each in synthetic_samples([9, 7, 4], 256)]
    samples[0].labels[:5] = -100
    ids, labels = torch.zeros(3, 9, dtype=torch.long), torch.full((3, 9), -100)
    for row, sample in enumerate(samples):
        ids[row, : len(sample)], labels[row, : len(sample)] = torch.tensor(sample.tokens), torch.tensor(sample.labels)
    divisor = objective.divisor([sample.entry(number) for number, sample in enumerate(samples)])
    assert divisor == 4 + 6 + 3
    for cut in ([samples], [samples[:1], samples[1:]]):
        sums = sum(Network(model, objective.score)(collate(piece, "pad")).sums for piece in cut)
        metrics = objective.end_step(sums.tolist(), divisor, None)
        assert metrics["loss"] == pytest.approx(model(ids, labels=labels).loss.item())


def test_a_uniform_guess_at_bytes_has_8_bits_a_byte():
    figures = TextScore(total=10 * math.log(256), targets=10, text_bytes=10).figures()
    assert figures == pytest.approx({"loss": math.log(256), "perplexity": 256, "bits_per_byte": 8})


def test_a_huge_loss_and_no_targets_raise_nothing():
    assert TextScore(1e6, 1, 1).perplexity == math.inf
    assert math.isnan(TextScore(0.0, 0, 0).loss)
