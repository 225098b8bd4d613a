"""Named models, and the tokenizers that they are sized for."""

from dataclasses import dataclass

from plimsoll.config.geometry import OUNCE_100M, Geometry

BYTE_TOKENIZER = "bytes"
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_VOCABULARY = 49_152


@dataclass(frozen=True)
class Preset:
    geometry: Geometry
    tokenizer: str


DEFAULT_PRESET = "tiny"
PRESETS = {
    "tiny": Preset(Geometry(layers=2, hidden=128, heads=4, kv_heads=4, ffn=384), BYTE_TOKENIZER),
    "ounce100m": Preset(OUNCE_100M, DEFAULT_TOKENIZER),
}
