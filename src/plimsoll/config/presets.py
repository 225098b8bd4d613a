"""New models: their presets and tokenizers."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Preset:
    geometry: Geometry
    tokenizer: str
    head_rank: int | None = None
    data: str | None = None


def _alibi(hidden: int, layers: int, heads: int, ffn: int, rank: int) -> Preset:
    return Preset(Geometry(layers, hidden, heads, heads, ffn), _QWEN3_TOKENIZER, rank, "HuggingFaceFW/fineweb-edu")


DEFAULT_PRESET = "tiny"
PRESETS = {
    "tiny": Preset(Geometry(layers=2, hidden=128, heads=4, kv_heads=4, ffn=384), BYTE_TOKENIZER),
    "ounce100m": Preset(OUNCE_100M, DEFAULT_TOKENIZER),
    "small": _alibi(hidden=512, layers=8, heads=16, ffn=1344, rank=64),
    "smallx2": _alibi(hidden=512, layers=16, heads=16, ffn=1344, rank=64),
    "base": _alibi(hidden=768, layers=12, heads=24, ffn=2048, rank=96),
}
