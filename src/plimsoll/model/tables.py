"""The embeddings and the head, which have a row for each token: what they are called, and what a model's files hold."""

import errno
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
)

from plimsoll.errors import CheckpointError, first_line

_ROWS_AT_ONCE = 4096
# As shares of an ordinary row's length, and of its distance from the mean. In SmolLM2-135M the chat markers are within
# 0.03 of another row, in its Instruct model 0.17 away, and ordinary tokens 0.4 or more.
_VANISHED, _ALIKE = 0.25, 0.1


class Tables(NamedTuple):
    """The names of the two modules."""

    embeddings: str
    head: str

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        names = {module: name for name, module in model.named_modules()}
        return cls(names[model.get_input_embeddings()], names.get(model.get_output_embeddings(), "lm_head"))


def is_tied(model: PreTrainedModel) -> bool:
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def untie(model: PreTrainedModel) -> None:
    """The two still share their memory, so neither may be changed in place."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.data, requires_grad=False)


@dataclass(frozen=True)
class StoredTables:
    """Mapped from a pretrained model's files. Of a model on the Hub, only the shards that hold them are downloaded."""

    skeleton: PreTrainedModel
    source: str
    revision: str | None

    def get(self, module: str) -> Tensor | None:
        """`None` if it is not there as a plain matrix. A tied pair may be stored under either name."""
        names = [module, *Tables.of(self.skeleton)] if is_tied(self.skeleton) else [module]
        return next((table for table in map(self._read, names) if table is not None), None)

    @property
    def are_two(self) -> bool:
        """The files hold two different matrices, which transformers then loads whatever the config says."""
        tables = Tables.of(self.skeleton)
        if not all(map(self._key, tables)):
            return False
        embeddings, head = map(self._read, tables)
        return embeddings is not None and head is not None and not torch.equal(embeddings, head)

    def everything(self) -> Iterator[tuple[str, Tensor]]:
        """All tensors of all its files, under their names there."""
        for file in sorted({*self._files.values()}):
            yield from read_tensors(self._path(file)).items()

    def _read(self, module: str) -> Tensor | None:
        if (key := self._key(module)) is None:
            return None
        table = read_tensors(self._path(self._files[key]))[key]
        width = self.skeleton.get_submodule(module).weight.shape[1]
        return table if table.shape[1:] == (width,) and table.element_size() > 1 else None

    def _key(self, module: str) -> str | None:
        """Files may have older names, and may leave out the prefix of the base model or add to it."""
        (stored,) = revert_weight_conversion(self.skeleton, {f"{module}.weight": torch.empty(0, 0, device="meta")})
        ends = tuple("." + ".".join(name.split(".")[-2:]) for name in (stored, f"{module}.weight"))
        matching = [key for key in self._files if f".{key}".endswith(ends)]
        return stored if stored in matching else min(matching, key=len, default=None)

    @cached_property
    def _files(self) -> dict[str, str]:
        for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME):
            try:
                path = self._path(name)
            except OSError:  # If none is there, loading the model says why.
                continue
            if path and name.endswith(".json"):
                return dict(json.loads(Path(path).read_bytes())["weight_map"])
            if path:
                return dict.fromkeys(read_tensors(path), name)
        return {}

    def _path(self, file: str) -> str:
        path: str = cached_file(self.source, file, revision=self.revision)
        return path


def read_tensors(file: str | Path) -> dict[str, Tensor]:
    with naming_damage(file):
        return (load_file if Path(file).suffix == ".safetensors" else load_state_dict)(str(file))


@contextmanager
def naming_damage(where: object) -> Iterator[None]:
    """Around the reading of weights."""
    fix = "Export or download it again. A git clone needs `git lfs pull`, and `hf cache rm` drops a copy from the Hub."
    try:
        yield
    except SafetensorError as error:
        raise CheckpointError(f"{where} is damaged: {first_line(error)}.", fix) from None
    except (UnpicklingError, EOFError, RuntimeError, OSError) as error:
        # Which of them torch raises depends on where the file ends.
        is_archive = "PytorchStreamReader" in str(error) or getattr(error, "errno", None) == errno.EINVAL
        if isinstance(error, RuntimeError | OSError) and not is_archive:
            raise
        raise CheckpointError(f"{where} is damaged: it is cut off, or not a file of plain tensors.", fix) from None


def rows_of(table: Tensor, ids: Sequence[int]) -> Tensor:
    """In fp32. A token beyond the table gets the mean of its rows, which barely moves the model's predictions."""
    wanted = torch.tensor(ids)
    rows = table[wanted.clamp(max=len(table) - 1)].float()
    if (is_new := wanted >= len(table)).any():
        rows[is_new] = sum(part.float().sum(dim=0) for part in table.split(_ROWS_AT_ONCE)) / len(table)
    return rows


@torch.no_grad()
def grow_tables(model: PreTrainedModel, rows: int) -> None:
    """New rows are the mean. transformers' own way to that takes two fp32 copies of a table, where the table lies."""
    before = _shapes(model)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for name, shape in _shapes(model).items():
        if shape != before.get(name, shape):
            table, held = model.get_parameter(name), before[name][0]
            table[held:] = rows_of(table[:held], [held])


def _shapes(model: PreTrainedModel) -> dict[str, torch.Size]:
    """Under ZeRO-3 a parameter is empty, unless it has just been resized."""
    return {name: getattr(parameter, "ds_shape", parameter.shape) for name, parameter in model.named_parameters()}


def never_trained(table: Tensor, ids: Sequence[int], initial_std: float | None) -> set[int]:
    """Those whose rows show that training never saw their token.

    Weight decay shrinks such a row to nothing. A head pushes all of them the same way, so they end up alike. With
    neither, it keeps the length that it was drawn with, which ordinary rows have left behind.
    """
    if not (ids := [each for each in ids if each < len(table)]):
        return set()
    rows, ordinary = rows_of(table, ids), table[:: math.ceil(len(table) / _ROWS_AT_ONCE)].float()
    lengths, usual_lengths = rows.norm(dim=1), ordinary.norm(dim=1)
    distances = torch.cat([torch.cdist(rows, part.float()) for part in table.split(_ROWS_AT_ONCE)], dim=1)
    distances[range(len(ids)), ids] = math.inf
    found = lengths <= _VANISHED * usual_lengths.median()
    found |= distances.amin(dim=1) <= _ALIKE * (ordinary - ordinary.mean(dim=0)).norm(dim=1).median()
    if initial_std and not _is_as_drawn(usual_lengths.median(), initial_std, table.shape[1]):
        found |= _is_as_drawn(lengths, initial_std, table.shape[1])
    return {each for each, is_found in zip(ids, found.tolist(), strict=True) if is_found}


def _is_as_drawn(lengths: Tensor, std: float, width: int) -> Tensor:
    """Within four standard deviations of the length of a normal vector."""
    return (lengths / std - math.sqrt(width)).abs() < 4 * math.sqrt(0.5)
