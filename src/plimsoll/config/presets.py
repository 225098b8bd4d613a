"""New models: the presets, and how the sizes that a user leaves out are derived."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from plimsoll.errors import InputError

BYTE_TOKENIZER = "bytes"
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_VOCABULARY = 49_152
_QWEN3_TOKENIZER = "Qwen/Qwen3-0.6B"
VOCABULARIES = {DEFAULT_TOKENIZER: DEFAULT_VOCABULARY, _QWEN3_TOKENIZER: 151_669}
"""So that a dry run needs no download."""


@dataclass(frozen=True)
class Geometry:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int


OUNCE_100M = Geometry(layers=22, hidden=576, heads=9, kv_heads=3, ffn=1536)
_HEAD_WIDTH = OUNCE_100M.hidden // OUNCE_100M.heads


def derive_geometry(
    layers: int | None = None,
    hidden: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    ffn: int | None = None,
) -> Geometry:
    """Fill in what is missing by the proportions of ounce100m, rounded to what divides."""
    hidden = hidden or _derive_hidden(layers, heads, kv_heads, ffn)
    scale = hidden / OUNCE_100M.hidden
    # Rotary embeddings turn pairs of channels, so a head's width must be even.
    possible_heads = [n for n in _divisors(hidden) if hidden // n % 2 == 0 and n % (kv_heads or 1) == 0]
    if not possible_heads or (heads is not None and heads not in possible_heads):
        raise InputError(
            f"Width {hidden} cannot be split into {heads or 'any number of'} heads of even width"
            + (f" that share {kv_heads} key/value heads." if kv_heads else "."),
            f"Use --heads {' or '.join(map(str, possible_heads))}."
            if possible_heads
            else "Make --hidden an even multiple of --kv-heads.",
        )
    heads = heads or _nearest(possible_heads, OUNCE_100M.heads * scale)
    return Geometry(
        layers=layers or max(1, round(OUNCE_100M.layers * scale)),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads or _nearest(_divisors(heads), heads * OUNCE_100M.kv_heads / OUNCE_100M.heads),
        ffn=ffn or _round_to(OUNCE_100M.ffn * scale, 64),
    )


def _derive_hidden(layers: int | None, heads: int | None, kv_heads: int | None, ffn: int | None) -> int:
    if heads:
        return heads * _HEAD_WIDTH
    if ffn:
        scale = ffn / OUNCE_100M.ffn
    elif layers:
        scale = layers / OUNCE_100M.layers
    else:
        scale = (kv_heads or OUNCE_100M.kv_heads) / OUNCE_100M.kv_heads
    return _round_to(OUNCE_100M.hidden * scale, _HEAD_WIDTH * (kv_heads or 1))


def _round_to(value: float, multiple: int) -> int:
    return max(1, round(value / multiple)) * multiple


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _nearest(candidates: Iterable[int], target: float) -> int:
    return min(candidates, key=lambda n: abs(math.log(n / target)))


@dataclass(frozen=True)
class Preset:
    geometry: Geometry
    tokenizer: str
    head_rank: int | None = None
    data: str | None = None


def _alibi(hidden: int, layers: int, heads: int, rank: int) -> Preset:
    return Preset(derive_geometry(layers, hidden, heads, heads), _QWEN3_TOKENIZER, rank, "HuggingFaceFW/fineweb-edu")


DEFAULT_PRESET = "tiny"
PRESETS = {
    "tiny": Preset(Geometry(layers=2, hidden=128, heads=4, kv_heads=4, ffn=384), BYTE_TOKENIZER),
    "ounce100m": Preset(OUNCE_100M, DEFAULT_TOKENIZER),
    "small": _alibi(hidden=512, layers=8, heads=16, rank=64),
    "smallx2": _alibi(hidden=512, layers=16, heads=16, rank=64),
    "base": _alibi(hidden=768, layers=12, heads=24, rank=96),
}
