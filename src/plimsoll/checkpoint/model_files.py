"""What a checkpoint and an export hold beside the tensors: the config, the tokenizer, and the versions."""

import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.checkpoint.state import RECORD_FILES
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.errors import InputError
from plimsoll.model.lora import ADAPTER_CONFIG
from plimsoll.storage.contents import entry_of
from plimsoll.storage.files import write_atomically
from plimsoll.store.catalogue import Verified
from plimsoll.store.layout import GENERATION_CONFIG, TRIAL
from plimsoll.version import __version__

_VERSIONS = "versions.json"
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
        (folder / _VERSIONS).write_text(json.dumps({"format": 1, **_versions()}, indent=2) + "\n")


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


def read_model_files(checkpoint: Verified) -> dict[str, bytes]:
    """The config and the tokenizer, which are all that a resume needs of the model beside the tensors."""
    others = (*RECORD_FILES, ADAPTER_CONFIG, TRIAL, _VERSIONS)
    names = [name for name in checkpoint.manifest.files if name not in others and not name.endswith(".safetensors")]
    return {name: (checkpoint.folder / name).read_bytes() for name in sorted(names)}


def read_adapter_config(checkpoint: Verified) -> dict[str, Any] | None:
    is_adapter = ADAPTER_CONFIG in checkpoint.manifest.files
    return json.loads((checkpoint.folder / ADAPTER_CONFIG).read_bytes()) if is_adapter else None


def cached_copy(files: Mapping[str, bytes], cache: Path) -> Path:
    """A folder of them that outlasts the checkpoint, since a tokenizer may read its files again when it is saved."""
    folder = cache / "model-files" / fingerprint_of({name: entry_of(each).sha256 for name, each in files.items()})[:32]
    try:
        for name, content in files.items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise InputError(f"Cannot write to {cache}: {error.strerror}.", "Give another --cache-dir.") from None
    return folder
