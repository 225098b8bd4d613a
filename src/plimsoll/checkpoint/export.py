"""From a checkpoint to a folder that plain transformers loads."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from plimsoll.checkpoint.companions import Companions
from plimsoll.model.blueprint import Blueprint
from plimsoll.store.manifest import Verified


def export(checkpoint: Verified, blueprint: Blueprint, companions: Companions, folder: Path) -> None:
    """The weights are mapped from the checkpoint's files, so this is the same under every engine and needs no GPU."""
    weights: dict[str, Tensor] = {}
    for file in {checkpoint.manifest.tensors[name] for name in blueprint.shapes}:
        weights |= load_file(checkpoint.folder / file)
    # transformers does the writing, because some families are stored under other names than they have in memory.
    blueprint.skeleton.save_pretrained(folder, state_dict=weights, max_shard_size="2GB")
    companions.write(folder)
