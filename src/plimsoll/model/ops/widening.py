"""The parts of a model that compute in fp32 while the rest is in fp16, and how they are found.

A part is one module's own arithmetic, without that of the modules that it calls. So a block in fp32 is its residual
stream, a feed-forward layer in fp32 is the product of its gate, and a matmul is widened only if it overflows itself.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plimsoll.memory.meter import is_oom
from plimsoll.model.families import text_tower

FP16_MAX = torch.finfo(torch.float16).max
_MARGIN = 2
_RESIDUAL_STREAM = "the residual stream"

Forward = Callable[..., Any]


class Fp32Parts:
    """While there are none, the model is untouched."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.names: tuple[str, ...] = ()
        self._covered: dict[nn.Module, Forward | None] = {}

    def widen_for(
        self,
        run: Callable[[], object],
        gather: Callable[[str | None], Iterable[str | None]] = lambda own: [own],
        margin: float = _MARGIN,
    ) -> bool:
        """Add parts until the forward in `run` fits. If it never does, fp16 is not to blame, and none is added.

        One part at a time, since what comes after an overflow says nothing. `gather` gives every rank's finding.
        """
        before = self.names
        while True:
            try:
                own = first_beyond(FP16_MAX / margin, self._model, run, self.names)
            except RuntimeError as error:
                if is_oom(error) or self.names == before:
                    raise
                # The model's own code cannot take fp32 there.
                own = self.names[-1]
            found = sorted({name for name in gather(own) if name is not None})
            if not found:
                return True
            if not set(found).isdisjoint(self.names):
                self.keep(before)
                return False
            self.keep([*self.names, *found])

    def keep(self, names: Iterable[str]) -> None:
        self.remove()
        self.names = tuple(names)
        self.install()

    def install(self) -> None:
        """Around the forward that each layer has now."""
        for layer, wrapper in _wrappers(self._model, self.names).items():
            self._covered[layer] = inner = vars(layer).get("forward")
            forward = _bound(wrapper, layer, inner)
            # `generate` reads the signature.
            layer.forward = update_wrapper(forward, layer.forward) if layer is self._model else forward

    def remove(self) -> None:
        while self._covered:
            layer, inner = self._covered.popitem()
            del layer.forward
            if inner is not None:
                layer.forward = inner

    def __str__(self) -> str:
        return in_words(self.names)


def in_words(names: Iterable[str]) -> str:
    """Each kind of part once, by its name within a block."""
    kinds = Counter(re.sub(r"^.*?\.\d+(\.|$)", "", name or "the logits") or _RESIDUAL_STREAM for name in names)
    return ", ".join(
        kind + f" in {count} blocks" * (count > 1 and kind != _RESIDUAL_STREAM) for kind, count in kinds.items()
    )


def _parts(layer: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield name, layer
    if not _is_adapted(layer):
        for own_name, child in layer.named_children():
            # A parametrization makes a weight, and no activation.
            if own_name != "parametrizations":
                yield from _parts(child, f"{name}.{own_name}".lstrip("."))


def _is_adapted(layer: nn.Module) -> bool:
    """A layer is one part with its adapter. Beside large outputs the gradients are small, and would vanish in fp16."""
    return hasattr(layer, "base_layer")


def _wrappers(model: PreTrainedModel, names: Collection[str]) -> dict[nn.Module, Forward]:
    if not names:
        return {}
    parts = [model.get_submodule(name) for name in names]
    wide = [each for part in parts for each in (part.modules() if _is_adapted(part) else [part])]
    # As under a GPU's autocast. A CPU's would refuse an input in fp32 for weights in fp16.
    wide += [layer for layer in model.modules() if isinstance(layer, nn.LayerNorm)]
    narrow = [each for part in parts for _, each in _parts(part)]
    narrow += [layer for layer in model.modules() if _is_in_4bit(layer)]
    # A model with weights in fp16 runs without autocast otherwise, and its matmuls would refuse an input in fp32.
    entries = [model, text_tower(model), *filter(None, [model.get_output_embeddings()])]
    return dict.fromkeys(entries, _autocast) | dict.fromkeys(narrow, _in_fp16) | dict.fromkeys(wide, _in_fp32)


def _is_in_4bit(layer: nn.Module) -> bool:
    return hasattr(layer, "compute_dtype")


def _bound(wrapper: Forward, layer: nn.Module, inner: Forward | None) -> Forward:
    """The compiler shares a graph between closures of one function, and would make one for each `partial`."""
    return lambda *args, **kwargs: wrapper(layer, inner, *args, **kwargs)


def _in_fp32(layer: nn.Module, inner: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
    """A weight that is held in fp16 is widened for this call alone, so an engine still finds it as it left it."""
    own = layer._parameters
    narrow = {name: weight for name, weight in own.items() if weight is not None and weight.dtype == torch.float16}
    computes_in = getattr(layer, "compute_dtype", None)
    try:
        for name, weight in narrow.items():
            own[name] = _widened(weight)
        if computes_in is not None:
            layer.compute_dtype = torch.float32  # type: ignore[assignment]
        with torch.autocast(_device_type(args, kwargs), enabled=False):
            return _call(layer, inner, _widened(args), {name: _widened(each) for name, each in kwargs.items()})
    finally:
        for name, weight in narrow.items():
            own[name] = weight
        if computes_in is not None:
            layer.compute_dtype = computes_in


def _in_fp16(layer: nn.Module, inner: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
    """It answers in fp32 to a caller that is in fp32."""
    if _is_in_4bit(layer):
        # It answers in the dtype of its input, which would put the attention after it in fp32.
        args = (args[0].half(), *args[1:])
    if torch.is_autocast_enabled(_device_type(args, kwargs)):
        return _call(layer, inner, args, kwargs)
    return _widened(_autocast(layer, inner, *args, **kwargs))


def _autocast(layer: nn.Module, inner: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(_device_type(args, kwargs), torch.float16):
        return _call(layer, inner, args, kwargs)


def _call(layer: nn.Module, inner: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _widened(value: Any) -> Any:
    """Not what is in a dict or a cache, which layers share and write to."""
    if type(value) is tuple:
        return tuple(_widened(each) for each in value)
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value


def _device_type(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            return each.device.type
    return "cpu"


class _Reading(NamedTuple):
    part: str
    largest: Tensor
    is_narrow: bool


def first_beyond(limit: float, model: nn.Module, run: Callable[[], object], wide: Collection[str] = ()) -> str | None:
    """The first part in which `run` gives a value that is not finite, or that is beyond `limit` and in fp16."""
    readings = _read(model, run)
    values = torch.stack([each.largest for each in readings]).tolist()
    for (part, _, is_narrow), value in zip(readings, values, strict=True):
        if not math.isfinite(value) or (value > limit and is_narrow and part not in wide):
            return part
    return None


def largest_value(model: nn.Module, run: Callable[[], object]) -> float:
    """Of all that passes between its modules."""
    return torch.stack([each.largest for each in _read(model, run)]).max().item()


def _read(model: nn.Module, run: Callable[[], object]) -> list[_Reading]:
    """What goes into and comes out of each module, in order. An input is its caller's work."""
    readings: list[_Reading] = []
    running: list[tuple[str, bool]] = []

    def read(part: str, multiplies: bool, values: Iterable[Any]) -> None:
        # The hidden states come first. What follows may be a mask, with infinities of its own.
        tensor = next((each for each in values if isinstance(each, Tensor) and each.is_floating_point()), None)
        if tensor is not None and tensor.numel():
            largest = torch.linalg.vector_norm(tensor, math.inf).float()
            readings.append(_Reading(part, largest, multiplies or tensor.dtype == torch.float16))

    def enter(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if running:
            read(running[-1][0], False, (*args, *kwargs.values()))
        # Autocast narrows whatever is multiplied by a matrix.
        multiplies = _is_adapted(layer) or any(weight.ndim > 1 for weight in layer.parameters(recurse=False))
        running.append((name, multiplies))
        if multiplies:
            read(name, True, (*args, *kwargs.values()))

    def leave(_layer: nn.Module, _args: object, output: Any) -> None:
        values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
        read(*running.pop(), values)

    with ExitStack() as stack, torch.no_grad():
        for name, layer in {layer: (name, layer) for name, layer in _parts(model)}.values():
            stack.enter_context(layer.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(leave))
        run()
    return readings
