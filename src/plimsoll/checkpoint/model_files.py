"""What a checkpoint and an export hold beside what trains: configs, the tokenizer, the processor, the versions."""

import json
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.checkpoint.carried import Carried
from plimsoll.checkpoint.state import RECORD_FILES
from plimsoll.data.encoding.tokenizer import PROCESSOR_TEMPLATE, optional_file
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import is_wrapper
from plimsoll.model.lora.adapters import ADAPTER_CONFIG
from plimsoll.storage.contents import entry_of
from plimsoll.storage.files import write_atomically
from plimsoll.store.catalogue import Manifest, Verified
from plimsoll.store.layout import GENERATION_CONFIG, MANIFEST, MODEL_CONFIG, PROCESSOR_CONFIGS, TRIAL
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
    processor: Mapping[str, bytes]
    tower_configs: Mapping[str, Any]
    carried: Callable[[], Carried]
    """It opens them at its first call, since that may download the base's weights."""

    def open(self) -> None:
        """From then on, the base and the checkpoint that the run resumes from may go."""
        self.carried()

    def write(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        if self.tower_configs:
            values = json.loads((folder / MODEL_CONFIG).read_bytes()) | self.tower_configs
            (folder / MODEL_CONFIG).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
        if self.adapter_config is not None:
            (folder / ADAPTER_CONFIG).write_text(json.dumps(self.adapter_config, indent=2) + "\n")
        # Not `save_pretrained`, which refuses combinations that published models do have.
        self.generation_config.to_json_file(folder / GENERATION_CONFIG)
        self.tokenizer.save_pretrained(folder)
        for name, content in self.processor.items():
            (folder / name).write_bytes(content)
        self.carried().write(folder)
        (folder / PromptFormat.FILE).write_bytes(self.prompts.to_bytes())
        (folder / _VERSIONS).write_text(json.dumps({"format": 1, **_versions()}, indent=2) + "\n")


def tower_configs(blueprint: Blueprint, source: str) -> dict[str, Any]:
    """The other towers', as `source` spells them. An earlier transformers may not know this one's spelling."""
    if not is_wrapper(config := blueprint.config):
        return {}
    values, _ = PreTrainedConfig.get_config_dict(source, revision=blueprint.revision)
    others = [name for name in config.sub_configs if getattr(config, name) is not config.get_text_config()]
    return {name: values[name] for name in others if values.get(name)}


def processor_files(blueprint: Blueprint, source: str, chat_template: object = None) -> dict[str, bytes]:
    """Those in `source`. A processor would prefer its own template to the tokenizer's, so that goes if they differ."""
    if not is_wrapper(blueprint.config):
        return {}
    names = (*PROCESSOR_CONFIGS, PROCESSOR_TEMPLATE)
    files = {name: path.read_bytes() for name in names if (path := optional_file(source, name, blueprint.revision))}
    # Without a network, transformers reports a file as absent. The cache remembers which ones really are.
    is_unknown = not files and not Path(source).is_dir()
    if is_unknown and try_to_load_from_cache(source, names[0], revision=blueprint.revision) is None:
        raise InputError(f"The processor files of {source} cannot be fetched.", f"With a network: hf download {source}")
    if PROCESSOR_TEMPLATE in files and json.loads(files[PROCESSOR_TEMPLATE]).get("chat_template") != chat_template:
        del files[PROCESSOR_TEMPLATE]
    return files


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


def read_adapter_config(checkpoint: Path) -> dict[str, Any] | None:
    is_adapter = ADAPTER_CONFIG in Manifest.read(checkpoint / MANIFEST).files
    return json.loads((checkpoint / ADAPTER_CONFIG).read_bytes()) if is_adapter else None


def cached_copy(files: Mapping[str, bytes], cache: Path) -> Path:
    """A folder of them that outlasts the checkpoint, since a tokenizer may read its files again when it is saved."""
    folder = cache / "model-files" / fingerprint_of({name: entry_of(each).sha256 for name, each in files.items()})[:32]
    try:
        for name, content in files.items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise InputError(f"Cannot write to {cache}: {error.strerror}.", "Give another --cache-dir.") from None
    return folder
