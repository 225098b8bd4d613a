"""A pretrained model's tensors one at a time, as transformers would load them. It can itself only load them all."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from plimsoll.errors import InputError, first_line
from plimsoll.memory.meter import is_oom

# What has been read of a mapped file stays resident, so the files are mapped anew this often.
_MAPPINGS = 64


class _Source(NamedTuple):
    """What some of the model's tensors are made from: one stored tensor, or several and their converter."""

    first_name: str
    converter: WeightConverter | None
    patterns: dict[str, str | None]
    """By the stored tensors' keys, the pattern of the converter that each matches."""


class PretrainedTensors(Mapping[str, Tensor]):
    """Those that the files hold, by the names in the model."""

    def __init__(self, skeleton: PreTrainedModel, map_files: Callable[[], Mapping[str, Any]]) -> None:
        """`map_files` gives all that the files hold, by their keys. Each value is read by indexing it."""
        self._skeleton, self._map_files, self._mapped = skeleton, map_files, map_files()
        self._sources = _sources(skeleton, self._mapped)
        self._most_read, self._read = skeleton.num_parameters() // _MAPPINGS, 0

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, name: str) -> Tensor:
        """On the host, in the precision that it is stored in."""
        if self._read > self._most_read:
            self._mapped, self._read = self._map_files(), 0
        tensor = self._made(self._sources[name], name)
        self._read += tensor.numel()
        return tensor.contiguous()

    def _made(self, source: _Source, name: str) -> Tensor:
        stored: dict[str, Tensor] = {key: self._mapped[key][...] for key in source.patterns}
        if source.converter is None:
            return stored.popitem()[1]
        converter = copy.deepcopy(source.converter)
        for key, pattern in source.patterns.items():
            converter.add_tensor(source.first_name, key, pattern, stored.pop(key))
        try:
            made = converter.convert(source.first_name, model=self._skeleton, config=self._skeleton.config)[name]
        except (RuntimeError, ValueError, KeyError) as error:
            if is_oom(error):
                raise
            raise InputError(
                f"The tensors in the model's files do not make up {name}: {first_line(error)}",
                "Check that all its files are there, and that its config.json belongs to them.",
            ) from None
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor


def _sources(skeleton: PreTrainedModel, keys: Collection[str]) -> dict[str, _Source]:
    """By the model's names. A tied tensor may be stored under any of its own."""
    conversions, state = get_model_conversion_mapping(skeleton), skeleton.state_dict(keep_vars=True)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources: dict[str, _Source] = {}
    # Experts are stacked in this order.
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        source = sources.setdefault(name, _Source(name, by_pattern.get(pattern), {}))
        source.patterns[key] = pattern
        first, *others = source.converter.target_patterns if source.converter else [name]
        sources |= {name.replace(first, other): source for other in others}
    by_tensor = {state[name]: sources[name] for name in state if name in sources and not sources[name].converter}
    return {name: found for name, tensor in state.items() if (found := sources.get(name) or by_tensor.get(tensor))}
