"""What a checkpoint and an export hold beside the tensors: the config, the tokenizer, and the versions."""

import json
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.data.reading.rows import PromptFormat
from plimsoll.model.lora import ADAPTER_CONFIG
from plimsoll.store.layout import GENERATION_CONFIG
from plimsoll.version import __version__

_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "deepspeed", "bitsandbytes", "peft", "torchao")


@dataclass(frozen=True)
class ModelFiles:
    config: PreTrainedConfig
    generation_config: GenerationConfig
    tokenizer: PreTrainedTokenizerBase
    adapter_config: dict[str, Any] | None
    prompts: PromptFormat

    def write(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        if self.adapter_config is not None:
            (folder / ADAPTER_CONFIG).write_text(json.dumps(self.adapter_config, indent=2) + "\n")
        # Not `save_pretrained`, which refuses combinations that published models do have.
        self.generation_config.to_json_file(folder / GENERATION_CONFIG)
        self.tokenizer.save_pretrained(folder)
        (folder / PromptFormat.FILE).write_bytes(self.prompts.to_bytes())
        (folder / "versions.json").write_text(json.dumps({"format": 1, **_versions()}, indent=2) + "\n")


def _versions() -> dict[str, object]:
    installed = {name: dist.version for name in _LIBRARIES for dist in metadata.distributions(name=name)}
    cudnn = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return {
        "plimsoll": __version__,
        "python": platform.python_version(),
        **installed,
        "cuda": torch.version.cuda,
        "cudnn": cudnn,
    }
