"""The uses of torch's dispatcher from within: fake tensors, what operators allocate, and autograd inside one."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plimsoll.memory.pinned import HOST_BYTES


@contextmanager
def fake_tensors(earlier: FakeTensorMode | None = None) -> Iterator[FakeTensorMode]:
    """Tensors made in here have shapes and devices, and no memory. They can be used with those of an `earlier` one."""
    # The mode logs a traceback for every error that it also raises.
    noisy = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, noisy.disabled = noisy.disabled, True
    try:
        with earlier or FakeTensorMode() as mode:
            yield mode
    finally:
        noisy.disabled = was_disabled


@contextmanager
def autograd_inside_an_operator() -> Iterator[None]:
    """The dispatcher turns it off there, and `enable_grad` alone does not bring it back."""
    keys, exclusion = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclusion(keys.AutogradFunctionality, False), exclusion(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


class AllocationTracker(TorchDispatchMode):
    """Counts the bytes of the tensors, real or fake, that operators create on the device while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        existing = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in existing and func is not HOST_BYTES:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, n_bytes: int) -> None:
        self.live += n_bytes
        self.peak = max(self.peak, self.live)


def _storages(tree: object) -> dict[int, torch.UntypedStorage]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return {id(storage): storage for storage in storages}
