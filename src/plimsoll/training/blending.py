"""A run's several sources: how much it sees of each, and which of the validation samples are whose."""

from collections.abc import Sequence
from typing import NamedTuple

from plimsoll.config.settings import Settings
from plimsoll.config.units import counted
from plimsoll.data.sampling.blend import Blend
from plimsoll.data.sampling.by_source import by_source
from plimsoll.data.sampling.growth import Blocks
from plimsoll.data.shards.corpus import Corpus, SourceEnd
from plimsoll.errors import InputError


class SourceShare(NamedTuple):
    name: str
    amount: str
    """In words."""
    tokens: int
    """Of one pass over it."""


def shares_in_words(sources: Sequence[SourceShare], weights: Sequence[float], of: str = "the tokens") -> list[str]:
    """A line for each source, unless there is only one and it has no weight."""
    if len(sources) < 2 and not weights:
        return []
    pairs = list(zip(sources, weights or [1] * len(sources), strict=True))
    total = sum(each.tokens * weight for each, weight in pairs)
    lines = []
    for source, weight in pairs:
        times = f", x {round(weight, 3):g}" * bool(weights)
        lines.append(f"{source.name}: {source.amount}{times}: {source.tokens * weight / total:.1%} of {of}")
    return lines


def weighted(corpus: Corpus, ends: Sequence[SourceEnd], settings: Settings, in_blocks: bool) -> Corpus:
    """What an epoch is a shuffle of. `corpus` has lost its held-out rows already, so none of those is repeated."""
    whole = Blocks(corpus) if in_blocks else corpus
    if not settings.data_weights:
        return whole
    sources = by_source(corpus, ends)
    if empty := next((end for end, source in zip(ends, sources, strict=True) if not source.size), None):
        raise InputError(
            f"{empty.name} has a weight, and no row of its own to train on: each is empty, is validated on, or is in "
            "a file of an earlier --data.",
            "Drop it from --data, and its weight from --data-weights.",
        )
    parts = [Blocks(source) if in_blocks else source for source in sources]
    return Blend(whole, parts, settings.data_weights, settings.data_seed or 0)


def described(corpus: Corpus, epoch: Corpus, ends: Sequence[SourceEnd], unit: str) -> list[str]:
    """`epoch` is what `weighted` has made of `corpus`."""
    weights, shares = epoch.weights if isinstance(epoch, Blend) else (), []
    if len(ends) < 2 and not weights:
        return []
    for end, source in zip(ends, by_source(corpus, ends), strict=True):
        read = f"{counted(end.rows_read, 'row')} read, " * (corpus.packed or end.rows_read != source.size)
        # Two sources may share a window, so counts of those would not add up.
        amount = counted(source.tokens, "token") if corpus.packed else counted(source.size, unit)
        shares.append(SourceShare(end.name, f"{read}{amount} to train on", source.tokens))
    return shares_in_words(shares, weights)


def validated_apart(corpus: Corpus | None, ends: Sequence[SourceEnd], settings: Settings) -> dict[str, Corpus]:
    """Dividing a window whose documents see each other would change the overall loss, so those stay together."""
    if corpus is None or len(ends) < 2 or settings.split_version == 1 or (corpus.packed and settings.cross_document):
        return {}
    return {end.name: each for end, each in zip(ends, by_source(corpus, ends), strict=True) if each.size}
