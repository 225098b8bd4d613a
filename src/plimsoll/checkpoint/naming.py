"""A tensor's name and form in a model's files, which need not be those in the model.

transformers renames tensors as it loads them, and stacks a layer's experts. Several layouts load as the same model, and
other programs read only the published one, so an export follows the files of its base.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from plimsoll.model.families import is_wrapper


class StoredForm(NamedTuple):
    dtype: str
    shape: Sequence[int]


Layout = Mapping[str, StoredForm]
"""By the names in the files."""


def layout_of(stored: Mapping[str, Tensor]) -> Layout:
    return {key: StoredForm(str(each.dtype).removeprefix("torch."), list(each.shape)) for key, each in stored.items()}


class Renamer:
    """Between a whole model and files of this `layout`. What that lacks is stored as transformers would store it."""

    def __init__(self, model: PreTrainedModel, layout: Layout | None = None) -> None:
        self._model, self._layout, self._state = model, layout or {}, model.state_dict()
        self.converts = bool(get_model_conversion_mapping(model, add_legacy=False))
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._keys = {self._renamed(key, [])[0]: key for key in self._layout}
        largest = max(self._layout.values(), key=lambda form: math.prod(form.shape), default=None)
        self._is_narrow = largest is not None and largest.dtype != "float32"

    def in_the_model(self, key: str) -> str:
        return self._renamed(key, self._converters)[0]

    def is_kept_in_fp32(self, name: str) -> bool:
        """Among weights of 16 bits, as a router or a recurrence's decay may be."""
        return self._is_narrow and name in self._keys and self._layout[self._keys[name]].dtype == "float32"

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = {self._keys[name]: each for name, each in tensors.items() if self._is_only_renamed(name)}
        others = {name: each for name, each in tensors.items() if not self._is_only_renamed(name)}
        for usual, tensor in revert_weight_conversion(self._model, others).items():
            key = self._keys.get(self._renamed(usual, [])[0], usual)
            stored[key] = tensor.mT if key in self._layout and _is_turned(tensor.shape, self._layout[key]) else tensor
        return {key: tensor.contiguous() for key, tensor in stored.items()}

    def _is_only_renamed(self, name: str) -> bool:
        return name in self._keys and self._renamed(self._keys[name], self._converters)[1] is None

    def _renamed(self, key: str, converters: list[WeightConverter]) -> tuple[str, str | None]:
        """With the pattern of the converter that takes it, if one does."""
        # The export of a causal LM has the prefix of its base model, also where the base's files leave that out.
        prefix = self._model.base_model_prefix if is_wrapper(self._model.config) else None
        name, pattern = rename_source_key(key, self._renamings, converters, prefix, self._state)
        return (key, None) if name not in self._state and key in self._state else (name, pattern)


def restore_fp32_tensors(model: PreTrainedModel, stored: Iterable[tuple[str, Tensor]]) -> None:
    """transformers loads in one precision, and so rounds the few that files of 16 bits keep in fp32."""
    renamer, state = Renamer(model), model.state_dict(keep_vars=True)
    for key, tensor in stored:
        own = state.get(renamer.in_the_model(key)) if tensor.dtype == torch.float32 else None
        if own is not None and own.dtype != tensor.dtype and own.shape == tensor.shape:
            own.data = tensor


def _is_turned(shape: torch.Size, form: StoredForm) -> bool:
    """transformers transposes some stacked experts as it loads them, and does not turn them back."""
    return len(shape) == 3 and list(shape) != list(form.shape) == [shape[0], shape[2], shape[1]]
