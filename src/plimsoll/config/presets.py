"""Named models, and the tokenizers that they are sized for."""

from dataclasses import dataclass

from plimsoll.config.geometry import OUNCE_100M, Geometry, derive_geometry

BYTE_TOKENIZER = "bytes"
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_VOCABULARY = 49_152
_QWEN3_TOKENIZER = "Qwen/Qwen3-0.6B"
VOCABULARIES = {DEFAULT_TOKENIZER: DEFAULT_VOCABULARY, _QWEN3_TOKENIZER: 151_669}
"""So that a dry run needs no download."""
FORMER_DATA = "cerebras/SlimPajama-627B"
"""What the presets once streamed. It is in the folder names of the runs that began then."""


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
