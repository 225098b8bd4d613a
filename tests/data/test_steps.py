"""The order, the steps and the cut."""

import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plimsoll.data.sampling.batches import Cost, cut, deal, positions
from plimsoll.data.sampling.steps import Skip, Steps, epoch_order
from plimsoll.data.shards.corpus import Corpus, Entry

lengths = st.lists(st.integers(2, 50), min_size=1, max_size=60)
quick = settings(deadline=None, max_examples=60, database=None)


class Listed(Corpus):
    packed, fingerprint = False, "listed"

    def __init__(self, lengths):
        self.lengths, self.size, self.longest = lengths, len(lengths), max(lengths)
        self.lookups = 0

    def entries(self, positions):
        self.lookups += len(positions)
        return [Entry(n, self.lengths[n], self.lengths[n] - 1) for n in positions]

    def read(self, entry):
        raise AssertionError("planning a step must not read samples")

    @property
    def tokens(self):
        return sum(self.lengths)


def walk(steps, count, cursor=None):
    cursor, taken = cursor or steps.start(64), []
    for _ in range(count):
        taken.append(steps.after(cursor))
        cursor = taken[-1].after
    return taken


@quick
@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_the_order_is_a_permutation(size, seed):
    assert sorted(epoch_order(size, seed, 0).at(range(size))) == list(range(size))


def test_the_order_never_changes():
    """Every stored run depends on these numbers."""
    assert epoch_order(10, 0, 0).at(range(10)) == [6, 1, 7, 2, 5, 9, 3, 0, 8, 4]
    assert epoch_order(10**12, 20260919, 3).at([0, 10**12 - 1]) == [752652457100, 847027543643]


def test_the_order_is_unbiased():
    pairs = Counter(tuple(epoch_order(5, seed, 0).at([0, 1])) for seed in range(1000))
    chi_squared = sum((count - 50) ** 2 / 50 for count in pairs.values())
    assert len(pairs) == 20
    assert chi_squared < 43.8  # p = 0.001 at 19 degrees of freedom


@quick
@given(lengths, st.integers(1, 9), st.integers(50, 200), st.booleans())
def test_each_epoch_uses_every_sample_once(lengths, batch_size, batch_tokens, by_tokens):
    steps = Steps(Listed(lengths), 1, *((None, batch_tokens) if by_tokens else (batch_size, None)))
    taken = walk(steps, steps.count_for_epochs(2))
    numbers = [entry.number for step in taken for entry in step.entries]
    assert sorted(numbers[: len(lengths)]) == sorted(numbers[len(lengths) :]) == list(range(len(lengths)))
    assert taken[-1].after.epoch == 2
    assert all(step.tokens <= batch_tokens if by_tokens else len(step.entries) <= batch_size for step in taken)


@quick
@given(lengths, st.data(), st.sampled_from([(4, None), (None, 90)]))
def test_a_length_in_tokens_takes_the_fewest_steps_that_reach_it(lengths, data, size):
    steps, tokens = Steps(Listed(lengths), 1, *size), data.draw(st.integers(1, 4 * sum(lengths)))
    last = walk(steps, steps.count_for_tokens(tokens))[-1]
    assert last.after.tokens_consumed - last.tokens < tokens <= last.after.tokens_consumed


def test_a_step_costs_the_same_lookups_at_any_position():
    corpus = Listed([5] * 200_000)
    steps = Steps(corpus, 0, 8)
    for position in (100, 100_000, 10**10):
        corpus.lookups = 0
        steps.after(steps.start(64).model_copy(update={"samples_consumed": position}))
        assert corpus.lookups == 8


def test_skipped_samples_are_jumped_over():
    steps = Steps(Listed([5] * 40), 0, 4)
    plain = walk(steps, 6)
    cursor = steps.start(64).model_copy(
        update={"events": (Skip(step=3, start=8, stop=16), Skip(step=2, start=4, stop=12))}
    )
    assert [step.entries for step in walk(steps, 3, cursor)] == [plain[n].entries for n in (0, 4, 5)]


@quick
@given(lengths, st.integers(1, 4), st.integers(1, 200), st.sampled_from(["flat", "pad"]))
def test_dealing_and_cutting_keep_every_sample_and_the_budget(lengths, world_size, budget, batching):
    entries, cost = Listed(lengths).entries(range(len(lengths))), Cost(100, 30, 2)
    shares = deal(entries, world_size, cost)
    pieces = [piece for share in shares for piece in cut(share, budget, batching)]
    assert sorted(entry for piece in pieces for entry in piece) == entries
    assert all(len(piece) == 1 or positions(piece, batching) <= budget for piece in pieces)
    assert all(piece[0].length == max(entry.length for entry in piece) for piece in pieces)
    loads = [sum(map(cost, share)) for share in shares]
    assert max(loads) - min(loads) <= max(map(cost, entries))


@pytest.mark.parametrize(("batching", "expected"), [("flat", [[9, 1], [5, 4]]), ("pad", [[9], [5, 4], [1]])])
def test_a_cut_fills_its_budget(batching, expected):
    pieces = cut(Listed([4, 9, 1, 5]).entries(range(4)), 10, batching)
    assert [[entry.length for entry in piece] for piece in pieces] == expected
    assert len(cut(Listed([3] * 20).entries(range(20)), 10, batching)) == math.ceil(20 / 3)
