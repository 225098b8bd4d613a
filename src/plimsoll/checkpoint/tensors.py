"""A checkpoint's tensors in safetensors files, written and read a few at a time.

A weight is stored under its parameter's name, and the optimizer's state for it under `name:key`. Nothing in a name or a
shape says which engine, or how many ranks, the tensor came from.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from plimsoll.errors import CheckpointError, DivergedError
from plimsoll.store.catalogue import Manifest, Verified
from plimsoll.store.layout import FILES_PER_CHECKPOINT

_SEPARATOR = ":"
_SMALLEST_FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class Slice:
    """Consecutive elements of a stored tensor, in row-major order."""

    name: str
    shape: tuple[int, ...]
    """Of the whole."""
    start: int
    values: Tensor
    """Of one dimension, on any device."""


def state_name(parameter: str, key: str) -> str:
    return f"{parameter}{_SEPARATOR}{key}"


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], expected_bytes: int, buffers: Collection[str]
) -> dict[str, str]:
    """Returns the file of each tensor. Weights come first, and never share a file with the optimizer's state.

    They have to be finite, but one of the `buffers` may be a bound that starts at infinity.
    """
    file_bytes = max(_SMALLEST_FILE_BYTES, expected_bytes // FILES_PER_CHECKPOINT)
    index: dict[str, str] = {}
    written: Counter[str] = Counter()
    pending: dict[str, Tensor] = {}
    pending_bytes = 0

    def flush() -> None:
        kind = _kind(next(iter(pending)))
        file = f"{kind}-{written[kind]:03d}.safetensors"
        save_file(pending, folder / file, metadata={"format": "pt"})
        written[kind] += 1
        index.update(dict.fromkeys(pending, file))
        pending.clear()

    for name, tensor in tensors:
        if pending and (pending_bytes + tensor.nbytes > file_bytes or _kind(name) != _kind(next(iter(pending)))):
            flush()
            pending_bytes = 0
        on_host = tensor.cpu().contiguous()
        if name not in buffers or on_host.isnan().any():
            _require_finite(name, on_host)
        # safetensors refuses aliases, such as the one quantisation table in every state of an 8-bit optimizer.
        is_alias = any(other.data_ptr() == on_host.data_ptr() for other in pending.values())
        pending[name] = on_host.clone() if is_alias else on_host
        pending_bytes += tensor.nbytes
    flush()
    return index


def weight_files(manifest: Manifest) -> set[str]:
    return {file for name, file in manifest.tensors.items() if _kind(name) == "model"}


def optimizer_files(manifest: Manifest) -> set[str]:
    return set(manifest.tensors.values()) - weight_files(manifest)


class StoredTensors:
    def __init__(self, checkpoint: Verified) -> None:
        self._folder = checkpoint.folder
        self._files, self._weight_files = checkpoint.manifest.tensors, weight_files(checkpoint.manifest)
        self._state_keys: dict[str, list[str]] = {}
        for name in self._files:
            if _kind(name) == "optimizer":
                parameter, key = name.rsplit(_SEPARATOR, 1)
                self._state_keys.setdefault(parameter, []).append(key)

    def state_keys(self, parameter: str) -> list[str]:
        return self._state_keys.get(parameter, [])

    def read(self, name: str) -> Tensor:
        """On the host. The file is opened for each tensor, so that no more than one stays mapped."""
        with safe_open(self._folder / self._files[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def check_shapes(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        stored: dict[str, tuple[int, ...]] = {}
        for file_name in self._weight_files:
            with safe_open(self._folder / file_name, framework="pt") as file:
                stored |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        differing = sorted(name for name in stored.keys() | expected.keys() if stored.get(name) != expected.get(name))
        if differing:
            name = differing[0]
            raise CheckpointError(
                f"{self._folder} is not a checkpoint of this model: {len(differing)} tensors differ, such as {name}, "
                f"which is {stored.get(name, 'absent')} there and {expected.get(name, 'absent')} here.",
                "Give the --model that the run began with, or start a new run in another --out.",
            )


def _kind(name: str) -> str:
    return "optimizer" if _SEPARATOR in name else "model"


def _require_finite(name: str, tensor: Tensor) -> None:
    # A sum allocates nothing, where `isfinite` would take a mask of the tensor's size.
    if _kind(name) == "model" and tensor.is_floating_point() and torch.isnan(tensor.sum() * 0):
        raise DivergedError(
            f"The weights are no longer finite ({name}), so they are not saved.",
            "Run again with a lower --lr. Any earlier checkpoint is intact.",
        )
