"""A checkpoint's tensors in safetensors files, written and read a few at a time.

A weight is stored under its parameter's name, and the optimizer's state for it under `name:key`. One that no rank holds
whole is stored in slices, which are joined as it is read. So a reader need not know the engine, or the number of ranks.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from plimsoll.errors import CheckpointError, DivergedError
from plimsoll.storage.files import FileEntry, Record, RelativePath, sync
from plimsoll.store.catalogue import Manifest, Slicing
from plimsoll.store.layout import slice_key

_SEPARATOR = ":"


@dataclass(frozen=True)
class Slice:
    """Consecutive elements of a stored tensor, in row-major order."""

    name: str
    shape: tuple[int, ...]
    """Of the whole."""
    start: int
    values: Tensor
    """Of one dimension, on any device."""

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, tuple(tensor.shape), 0, tensor.detach().reshape(-1))

    @property
    def is_whole(self) -> bool:
        return len(self.values) == math.prod(self.shape)


class _Placed(NamedTuple):
    name: str
    start: int
    stop: int
    shape: tuple[int, ...]
    file: RelativePath


class Written(Record):
    """One rank's part of a checkpoint. Its files have been synced, and read back."""

    files: dict[RelativePath, FileEntry]
    slices: tuple[_Placed, ...]


def state_name(parameter: str, key: str) -> str:
    return f"{parameter}{_SEPARATOR}{key}"


def is_state(name: str) -> bool:
    return _SEPARATOR in name


def write_slices(
    folder: Path, slices: Iterable[Slice], rank: int, file_bytes: int, buffers: Collection[str]
) -> Written:
    """Weights are stored in fp32, and never share a file with the optimizer's state.

    They have to be finite, but one of the `buffers` may be a bound that starts at infinity.
    """
    # An even split of few elements leaves the last ranks none.
    needed = (each for each in slices if len(each.values) or each.is_whole)
    placed: list[_Placed] = []
    counts: Counter[str] = Counter()
    for kind, group in itertools.groupby(needed, _kind):
        stem = f"{kind}-r{rank:02d}" if rank else kind
        while in_file := _fill(folder / f"{stem}-{counts[kind]:03d}.safetensors", group, file_bytes, buffers):
            counts[kind] += 1
            placed += in_file
    files = {file: FileEntry.of(folder / file) for file in sorted({each.file for each in placed})}
    for file, entry in files.items():
        sync(folder / file)
        entry.check(folder / file)
    return Written(files=files, slices=tuple(placed))


def _fill(path: Path, slices: Iterator[Slice], file_bytes: int, buffers: Collection[str]) -> list[_Placed]:
    """Write the next of `slices` to one file, if there are any."""
    tensors, placed, addresses, size = dict[str, Tensor](), list[_Placed](), set[int](), 0
    for each in slices:
        values = each.values.cpu().contiguous()
        if not is_state(each.name) and values.is_floating_point():
            values = values.float()
            _require_finite(each.name, values, may_be_infinite=each.name in buffers)
        # safetensors refuses aliases, such as the one quantisation table in every state of an 8-bit optimizer.
        values = values.clone() if values.data_ptr() in addresses else values
        addresses.add(values.data_ptr())
        tensors |= {each.name: values.view(each.shape)} if each.is_whole else {slice_key(each.name, each.start): values}
        placed.append(_Placed(each.name, each.start, each.start + len(values), each.shape, path.name))
        if (size := size + values.nbytes) >= file_bytes:
            break
    if tensors:
        save_file(tensors, path, metadata={"format": "pt"})
    return placed


def listing(draft: Manifest, parts: Sequence[Written]) -> Manifest:
    """With what all ranks have written. Whether their slices fit together is for `require_whole` to say."""
    by_name: defaultdict[str, list[_Placed]] = defaultdict(list)
    for each in sorted(each for part in parts for each in part.slices):
        by_name[each.name].append(each)
    tensors: dict[str, str | int] = {}
    numbers: dict[Slicing, int] = {}
    for name, (first, *others) in by_name.items():
        slicing = Slicing(
            shape=first.shape, slices=tuple((each.start, each.stop, each.file) for each in (first, *others))
        )
        is_whole = slicing.is_exact and (not others or not first.stop)
        tensors[name] = first.file if is_whole else numbers.setdefault(slicing, len(numbers))
    files = {name: entry for part in parts for name, entry in part.files.items()}
    return draft.model_copy(update={"files": files, "tensors": tensors, "slicings": tuple(numbers)})


def weight_names(manifest: Manifest) -> list[str]:
    return [name for name in manifest.tensors if not is_state(name)]


def optimizer_files(manifest: Manifest) -> set[str]:
    return manifest.files_of(filter(is_state, manifest.tensors))


class StoredTensors:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._files: dict[str, Any] = {}
        self._state_keys: dict[str, list[str]] = {}
        for name in filter(is_state, manifest.tensors):
            parameter, key = name.rsplit(_SEPARATOR, 1)
            self._state_keys.setdefault(parameter, []).append(key)

    def state_keys(self, parameter: str) -> list[str]:
        return self._state_keys.get(parameter, [])

    def read(self, name: str) -> Tensor:
        """Whole, and on the host."""
        place = self._manifest.tensors[name]
        if isinstance(place, str):
            tensor: Tensor = self._open(place).get_tensor(name)
            return tensor
        slicing = self._manifest.slicings[place]
        whole: Tensor | None = None
        for start, stop, file in slicing.slices:
            values = self._open(file).get_tensor(slice_key(name, start))
            whole = values.new_empty(slicing.shape) if whole is None else whole
            whole.view(-1)[start:stop] = values
        assert whole is not None
        return whole

    def identity(self) -> list[tuple[int, int, int]] | None:
        """It is equal on two machines if they see the very same files. A copy has other inodes and times of change."""
        try:
            found = [(self._folder / name).stat() for name in self._manifest.files]
        except OSError:
            return None
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]

    def check_shapes(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        stored = {name: self._shape(name) for name in weight_names(self._manifest)}
        differing = sorted(name for name in stored.keys() | expected.keys() if stored.get(name) != expected.get(name))
        if differing:
            name = differing[0]
            raise CheckpointError(
                f"{self._folder} is not a checkpoint of this model: {len(differing)} tensors differ, such as {name}, "
                f"which is {stored.get(name, 'absent')} there and {expected.get(name, 'absent')} here.",
                "Give the --model that the run began with, or start a new run in another --out.",
            )

    def close(self) -> None:
        """An open file would keep its space on the disk after it is pruned."""
        self._files.clear()

    def _shape(self, name: str) -> tuple[int, ...]:
        place = self._manifest.tensors[name]
        if isinstance(place, int):
            return self._manifest.slicings[place].shape
        return tuple(self._open(place).get_slice(name).get_shape())

    def _open(self, file: str) -> Any:
        """Not mapped, so that what has been read does not stay in memory."""
        if file not in self._files:
            self._files[file] = safe_open(self._folder / file, framework="pt", backend="pread")
        return self._files[file]


class StoredWeights(StoredTensors, Mapping[str, Tensor]):
    """Each is read as it is asked for. All files are mapped at once, since a run that goes on may prune them."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self._names = weight_names(manifest)
        self._files = {file: safe_open(folder / file, framework="pt") for file in manifest.files_of(self._names)}

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _kind(each: Slice) -> str:
    return "optimizer" if is_state(each.name) else "model"


def _require_finite(name: str, tensor: Tensor, may_be_infinite: bool) -> None:
    # A sum allocates nothing, where `isfinite` would take a mask of the tensor's size.
    if (tensor if may_be_infinite else tensor.sum() * 0).isnan().any():
        raise DivergedError(
            f"The weights are no longer finite ({name}), so they are not saved.",
            "Run again with a lower --lr. Any earlier checkpoint is intact.",
        )
