"""Host memory that a GPU can copy to and from while it computes.

torch's own pinned allocator rounds each size up to a power of two, and keeps what is dropped.
"""

import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_held: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def host_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Beside `device`: page-locked at its exact size for a GPU, and plain for a CPU. It is freed when it is dropped."""
    n_bytes = math.prod(shape) * dtype.itemsize
    memory: Tensor = HOST_BYTES(n_bytes, device.type == "cuda" and n_bytes > 0)
    return memory.view(dtype).view(tuple(shape))


def held_bytes() -> int:
    """Of the tensors from `host_empty` that are alive."""
    return sum(storage.nbytes() for storage in _held)


def _allocate(n_bytes: int, is_locked: bool) -> Tensor:
    memory = _locked(n_bytes) if is_locked else torch.empty(n_bytes, dtype=torch.uint8, device="cpu")
    _held.add(memory.untyped_storage())
    return memory


def _locked(n_bytes: int) -> Tensor:
    # A mapping of its own, so that no page is locked twice.
    pages = mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), n_bytes, 0))
    unlocking = weakref.finalize(
        memory.untyped_storage(), _unlock, pages, memory.data_ptr(), torch.cuda.current_device()
    )
    unlocking.atexit = False
    return memory


def _unlock(_still_mapped: mmap.mmap, address: int, device: int) -> None:
    # A copy may be under way.
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


# As an operator, it takes no memory among fake tensors, and what counts a device's allocations can tell it apart.
torch.library.define("plimsoll::host_bytes", "(SymInt n_bytes, bool is_locked) -> Tensor")
torch.library.impl("plimsoll::host_bytes", "default", _allocate)
torch.library.register_fake("plimsoll::host_bytes", lambda n_bytes, _: torch.empty(n_bytes, dtype=torch.uint8))
HOST_BYTES = torch.ops.plimsoll.host_bytes.default
