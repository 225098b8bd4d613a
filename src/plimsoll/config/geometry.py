"""The shape of a new model, from the sizes that were given and a preset's proportions."""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace

from plimsoll.config.presets import DEFAULT_PRESET, OUNCE_100M, PRESETS, Geometry
from plimsoll.config.settings import GEOMETRY, MOST_LAYERS, WIDEST_LAYER, Settings
from plimsoll.errors import InputError

_HEAD_WIDTH = OUNCE_100M.hidden // OUNCE_100M.heads


def given_geometry(settings: Settings) -> dict[str, int]:
    return {name: getattr(settings, name) for name in GEOMETRY if getattr(settings, name) is not None}


def geometry_of(settings: Settings) -> Geometry:
    sizes, preset = given_geometry(settings), PRESETS[settings.preset or DEFAULT_PRESET]
    shape = sizes if settings.preset is None and sizes else asdict(preset.geometry) | sizes
    if not (settings.head_rank or preset.head_rank):
        return derive_geometry(**shape)
    geometry = derive_geometry(**shape | {"kv_heads": 1})
    if settings.kv_heads not in (None, geometry.heads):
        raise InputError("Each head of the ALiBi decoder has its own keys and values.", "Drop --kv-heads.")
    return replace(geometry, kv_heads=geometry.heads)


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
    layers = layers or max(1, round(OUNCE_100M.layers * scale))
    ffn = ffn or _round_to(OUNCE_100M.ffn * scale, 64)
    if layers > MOST_LAYERS or max(hidden, ffn) > WIDEST_LAYER:
        raise InputError(
            f"With the sizes that are derived, this is --layers {layers:,} --hidden {hidden:,} --ffn {ffn:,}, "
            "which is beyond Plimsoll's limits.",
            f"Give --layers up to {MOST_LAYERS}, and --hidden and --ffn up to {WIDEST_LAYER:,}.",
        )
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
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads or _nearest(_divisors(heads), heads * OUNCE_100M.kv_heads / OUNCE_100M.heads),
        ffn=ffn,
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
