"""Convolutions and recurrences in a flat batch, where nothing may run on from one sample into the next.

Their GPU kernels can be told where the samples end. transformers' plain torch cannot, so there a mixer alone is given
rows of like length, padded on the right, and the rest of the model still computes no padding.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plimsoll.model.families import SCAN_CHUNK, Mixer, blocks_of
from plimsoll.model.ops.attention import Boundaries, SampleGroup, lengths_of

_DISTRIBUTIONS = {"causal_conv1d": "causal-conv1d", "fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm"}
_SHORTEST_SHARE = 0.875
_LEAK_TEST_LENGTHS = (5, 3)
# The kernels sum over a chunk that holds both samples, so the first does move the rounding of the second.
_ROUNDING = 0.02


def missing_packages(mixer: Mixer) -> list[str]:
    """As pip knows them."""
    return [_DISTRIBUTIONS[package] for package in mixer.packages if find_spec(package) is None]


def _is_news(record: logging.LogRecord) -> bool:
    """The banner names the missing packages, and only where they would help."""
    return "falling back to its reference" not in str(record.msg)


class Mixers:
    """Those of one model."""

    def __init__(self, model: PreTrainedModel, mixer: Mixer) -> None:
        self.layers = [layer for layer in model.modules() if type(layer).__name__ == mixer.layer]
        self._boundaries: Boundaries | None = None
        self._scans, self._keeps_samples_apart = mixer.scans, False
        self._groups: list[SampleGroup] = []
        if missing_packages(mixer) or not torch.cuda.is_available():
            for layer in filter(lambda layer: hasattr(layer, "chunk_size"), self.layers):
                # Mamba's result does not depend on it. In plain torch, the time and memory of each token grow with it.
                layer.chunk_size = min(layer.chunk_size, SCAN_CHUNK)
        for block in blocks_of(model):
            block.register_forward_pre_hook(self._hand_down, with_kwargs=True)
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_news)

    def begin(self, boundaries: Boundaries) -> None:
        """For a batch's forward and its backward."""
        device, chunk = boundaries.on_device.device, SCAN_CHUNK if self._scans else 1
        self._boundaries = boundaries
        self._groups = [
            SampleGroup(each, device) for each in _alike(lengths_of(boundaries.on_host, device).lengths, chunk)
        ]

    def forwards(self, is_flat: bool, has_kernels: bool) -> dict[nn.Module, Callable[..., Tensor]]:
        self._boundaries = None
        if not is_flat:
            return {}
        return {layer: partial(self._at_once if has_kernels else self._by_group, layer) for layer in self.layers}

    def _hand_down(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """In some versions of transformers, a hybrid does not pass its keywords on to its blocks."""
        return args, kwargs if self._boundaries is None else kwargs | {"boundaries": self._boundaries}

    def _by_group(self, layer: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
        pieces = zip(self._groups, hidden_states[0].split([group.tokens for group in self._groups]), strict=True)
        mixed = [group.to_flat(type(layer).forward(layer, group.to_rectangle(piece))) for group, piece in pieces]
        return torch.cat(mixed)[None]

    def _at_once(self, layer: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
        assert self._boundaries is not None
        mix = partial(_with_boundaries, layer, scans=self._scans)
        if not self._keeps_samples_apart:
            _require_no_leak(mix, hidden_states)
            self._keeps_samples_apart = True
        return mix(hidden_states, self._boundaries.on_device)


def _alike(lengths: list[int], chunk: int) -> list[tuple[int, ...]]:
    """Neighbours that may share a rectangle. A scan pads each row to whole chunks in any case."""
    groups: list[list[int]] = []
    for length in lengths:
        longest = groups[-1][0] if groups else 0
        is_near = length >= _SHORTEST_SHARE * longest or math.ceil(length / chunk) == math.ceil(longest / chunk)
        if length <= longest and is_near:
            groups[-1].append(length)
        else:
            groups.append([length])
    return list(map(tuple, groups))


def _with_boundaries(layer: nn.Module, hidden: Tensor, boundaries: Tensor, scans: bool) -> Tensor:
    """A convolution and Mamba's scan take each token's sample, and the delta rule the boundaries."""
    samples = torch.repeat_interleave(boundaries.diff(), output_size=hidden.shape[1]).int()
    forward: Callable[..., Tensor] = type(layer).forward
    return forward(layer, hidden, seq_idx=samples[None], **{"cu_seq_lens_q": boundaries} if scans else {})


@torch.no_grad()
def _require_no_leak(mix: Callable[[Tensor, Tensor], Tensor], like: Tensor) -> None:
    """Where a package is there and fails to load, some versions of transformers ignore the boundaries in silence."""
    first, second = _LEAK_TEST_LENGTHS
    hidden = torch.randn(1, first + second, like.shape[-1], generator=torch.Generator().manual_seed(0)).to(like)
    # So that a state that runs on outweighs the second sample's own.
    hidden[:, :first] *= 4
    boundaries = torch.tensor([0, first, first + second], dtype=torch.int32, device=like.device)
    together = mix(hidden, boundaries)[:, first:].float()
    alone = mix(hidden[:, first:].contiguous(), boundaries[1:] - first).float()
    if not (together - alone).norm() <= _ROUNDING * alone.norm():
        raise RuntimeError("they let one sample run on into the next")
