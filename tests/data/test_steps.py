"""The order, the steps and the cut."""

import math
from collections import Counter
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plimsoll.data.sampling import steps as steps_module
from plimsoll.data.sampling.batches import Cost, cut, deal, positions
from plimsoll.data.sampling.growth import Growing, Growth
from plimsoll.data.sampling.steps import Permutation, Skip, Steps, epoch_order
from plimsoll.data.shards.corpus import Corpus, Entry

lengths = st.lists(st.integers(2, 50), min_size=1, max_size=60)
quick = settings(deadline=None, max_examples=60, database=None)


class Listed(Corpus):
    packed, fingerprint = False, "listed"

    def __init__(self, lengths):
        self._lengths, self.size, self.longest = lengths, len(lengths), max(lengths)
        self.lookups = 0

    def entries(self, positions):
        self.lookups += len(positions)
        return [Entry(n, self._lengths[n], self._lengths[n] - 1) for n in positions]

    def read(self, entry):
        raise AssertionError("planning a step must not read samples")

    @property
    def tokens(self):
        return sum(self._lengths)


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


@quick
@given(lengths, st.integers(1, 36), st.booleans())
def test_lengths_are_exact_through_cycles_of_orders_and_across_slabs(lengths, quarters, cycles):
    with mock.patch.multiple(steps_module, _MOST_ORDERS=3, _COUNTED_AT_ONCE=7):
        steps, samples = Steps(Listed(lengths), 1, None, 90, cycles), max(1, round(quarters / 4 * len(lengths)))
        last = walk(steps, steps.count_for_epochs(quarters / 4))[-1]
        assert last.first_position < samples <= last.after.samples_consumed
        assert steps.count_for_tokens(last.after.tokens_consumed) == last.number
        assert steps.count_for_tokens(last.after.tokens_consumed + 1) == last.number + 1


def test_counting_the_steps_of_a_longer_run_takes_no_more_work(monkeypatch):
    steps, real, shuffled = Steps(Listed([20, 30, 45] * 10_000), 0, None, 100), Permutation.array_at, []
    monkeypatch.setattr(Permutation, "array_at", lambda self, at: shuffled.append(len(at)) or real(self, at))
    for count, length in [(steps.count_for_tokens, 5 * 10**7), (steps.count_for_epochs, 50)]:
        for times in (1, 10_000):
            shuffled.clear()
            assert count(times * length) > times * 500_000
            assert sum(shuffled) < 20 * 30_000


def test_only_batches_in_tokens_come_back_to_an_order():
    def opening(steps, epoch):
        return steps.after(steps.start(64).model_copy(update={"samples_consumed": 40 * epoch})).entries

    corpus = Listed([5] * 40)
    cycling = Steps(corpus, 0, None, 50)
    assert len({tuple(opening(cycling, epoch)) for epoch in range(300)}) == 256
    for steps in (Steps(corpus, 0, 10), Steps(corpus, 0, None, 50, cycles=False)):
        assert opening(steps, 255) == opening(cycling, 255)
        assert [entry.number for entry in opening(steps, 256)] == epoch_order(40, 0, 256).at(range(10))


@quick
@given(st.integers(2, 300), st.integers(1, 9), st.integers(1, 3000))
def test_growing_steps_are_counted_as_a_walk_counts_them(epoch, every, tokens):
    steps = used = 0
    while used < tokens:
        used += min(2 * (3, 7, 20)[min(steps // every, 2)], epoch - used % epoch)
        steps += 1
    assert Growing(Steps(Listed([epoch]), 0, 1), Growth((3, 7, 20), every), 2, None).count_for_tokens(tokens) == steps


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
