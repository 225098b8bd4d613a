"""`torch.compile` as Plimsoll uses it: whole graphs, in which the number of tokens is the only thing that varies."""

import hashlib
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from plimsoll.model.families import blocks_of, family_of
from plimsoll.model.mixtures import has_4bit_experts
from plimsoll.model.ops.attention import Boundaries
from plimsoll.model.ops.shared_keys import shared_tensors

F = TypeVar("F", bound=Callable[..., Any])

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# Blocks that differ in a constant, such as their window, get a graph each. At worst that is all of them.
_MOST_GRAPHS = 256
_OPTIONS = {
    # As on a GPU: the halves that a rotary embedding swaps are read where they lie.
    "force_pointwise_cat": True,
    # This fusion holds for a range of sizes only, so a larger batch would be compiled again.
    "triton.mix_order_reduction": False,
}


def keep_compiled_code_in(cache: Path) -> None:
    """Unless the user has chosen a place. torch's own is among the temporary files, which a reboot clears."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's keys name a custom operator, and do not cover its code.
    source = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()
    # torch sets the variable itself, when it first looks.
    if os.environ.get(_CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():
        os.environ[_CACHE_VARIABLE] = str(_plainly_named(cache / "compiled" / source[:16], Path(default_cache_dir())))


def _plainly_named(folder: Path, home: Path) -> Path:
    """torch passes the name to the C++ compiler unquoted, so one with a space is reached by a link in `home`."""
    if shlex.quote(str(folder)) == str(folder):
        return folder
    link = home / hashlib.sha256(bytes(folder)).hexdigest()[:16]
    for each in (folder, home):
        each.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(folder)
    return link


def compiled(function: F) -> F:
    """Its sizes are fixed, but for those that are marked with `may_vary`."""
    from torch._inductor import list_options

    # torch keeps graphs with a function's code. With a copy, a program that trains again starts with none.
    own = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    options: dict[str, Any] = {name: _OPTIONS[name] for name in _OPTIONS.keys() & list_options()}
    return cast(F, torch.compile(own, fullgraph=True, dynamic=False, options=options))


def root_cause(error: BaseException) -> BaseException:
    """The compiler wraps what went wrong in errors of its own, whose first lines say nothing."""
    inner = getattr(error, "inner_exception", None)
    return error if inner is None else root_cause(inner)


def may_vary(tensor: Tensor, dimension: int) -> Tensor:
    torch._dynamo.mark_dynamic(tensor, dimension)
    return tensor


def compilable_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """A mixer looks at the samples' lengths, and 4-bit experts at their loads, so no one graph serves their blocks."""
    if (family := family_of(model)) is None or not family.compiles:
        return []

    def varies(layer: nn.Module) -> bool:
        return type(layer).__name__ == (family.mixer and family.mixer.layer) or has_4bit_experts(layer)

    return [block for block in blocks_of(model) if not any(map(varies, block.modules()))]


class CompiledBlocks:
    """One graph for all blocks, which differ only in the weights that they pass to it. No parameter is renamed."""

    def __init__(self) -> None:
        self._forward = compiled(_own_forward)

    def forward(self, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Recomputation goes around this and not into the graph, so turning it on after an OOM compiles nothing."""
        # Validation is not worth a graph of its own, and torch makes one for a size of 1.
        if not torch.is_grad_enabled() or hidden.shape[1] == 1:
            return _own_forward(block, hidden, args, kwargs)
        # On frozen embeddings, the first block would otherwise need a graph of its own too.
        if not hidden.requires_grad and any(parameter.requires_grad for parameter in block.parameters()):
            hidden = hidden.detach().requires_grad_()
        for leaf in tree_leaves((hidden, args, kwargs), lambda each: isinstance(each, Boundaries)):
            if isinstance(leaf, Boundaries):
                for tensor in (leaf.on_device, leaf.on_host, *(leaf.shared or ())):
                    may_vary(tensor, 0)
            elif isinstance(leaf, Tensor):
                may_vary(leaf, 1)
        for tensor in shared_tensors(kwargs):
            may_vary(tensor, 2)
        # Backward runs without autocast. Traced with it, the backward of a part in fp32 would be in fp16.
        with (
            torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
            torch._functorch.config.patch(backward_pass_autocast="off"),
        ):
            return self._forward(block, hidden, args, kwargs)


def _own_forward(block: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(block).forward(block, hidden, *args, **kwargs)
