"""One rank's memory, in the terms of its limit (resident on a CPU, reserved on a GPU), and how an OOM shows."""

import gc
import logging
import resource
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import torch

from plimsoll.config.units import format_size
from plimsoll.memory import host, malloc

log = logging.getLogger(__name__)

# Only CUDA's caching allocator has an exception type of its own. The others raise a plain RuntimeError.
_MESSAGES = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
)


class Meter(ABC):
    limit: int
    is_apart_from_host = False
    """Whether a tensor in host memory is outside the limit."""

    def __init__(self) -> None:
        self.host_bytes = host.available_bytes()
        """What was available before the model was loaded."""

    @abstractmethod
    def used(self) -> int: ...

    @abstractmethod
    def peak(self) -> int:
        """The most that was used since `reset_peak`."""

    @abstractmethod
    def reset_peak(self) -> None: ...

    def release(self, thoroughly: bool = False) -> None:
        """Give back what is not in use. Only after an exception is it worth the search for tensors in cycles."""
        if thoroughly:
            gc.collect()
        self._empty_cache()

    @abstractmethod
    def _empty_cache(self) -> None: ...

    @abstractmethod
    def settle(self, estimate: int) -> None:
        """The probe is over, and a step will need about `estimate` bytes."""

    @abstractmethod
    def host_has_room(self, n_bytes: int) -> bool:
        """Whether host memory can hold this much more while steps go on."""


class CpuMeter(Meter):
    def __init__(self, requested_limit: int | None, ranks_on_node: int) -> None:
        super().__init__()
        malloc.return_freed_memory()
        # Starts the thread pool now: libgomp ends the process if it cannot do so later, under a limit.
        torch.ones(256, 256).matmul(torch.ones(256, 256)).sum()
        rlimit_room = _rlimit_room()
        room = host.available_bytes() // ranks_on_node
        self.limit = _lower(requested_limit, self.used() + (room if rlimit_room is None else min(room, rlimit_room)))
        self._strict = requested_limit is not None or rlimit_room is not None
        self._spare = 0

    def used(self) -> int:
        return process_bytes("VmRSS")

    def peak(self) -> int:
        return process_bytes("VmHWM")

    def reset_peak(self) -> None:
        # Some sandboxes forbid this. The peak then only rises, which errs on the safe side.
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def _empty_cache(self) -> None:
        malloc.trim()

    def settle(self, estimate: int) -> None:
        # A heap that keeps freed blocks fragments, so it is only used with room for twice the estimate.
        self._spare = 0 if self._strict else max(0, self.limit - 2 * estimate)
        if self._spare:
            malloc.reuse_freed_memory()

    def host_has_room(self, n_bytes: int) -> bool:
        return n_bytes <= self._spare


class CudaMeter(Meter):
    is_apart_from_host = True

    def __init__(self, device: torch.device, requested_limit: int | None) -> None:
        super().__init__()
        self._device = device
        free, total = torch.cuda.mem_get_info(device)
        self.limit = _lower(requested_limit, free + self.used())
        if requested_limit is not None:
            torch.cuda.set_per_process_memory_fraction(self.limit / total, device)

    def used(self) -> int:
        return torch.cuda.memory_reserved(self._device)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def _empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def settle(self, estimate: int) -> None:
        self.release()

    def host_has_room(self, n_bytes: int) -> bool:
        return 2 * n_bytes <= host.available_bytes()


def open_meter(device: torch.device, requested_limit: int | None, ranks_on_node: int) -> Meter:
    if device.type == "cuda":
        return CudaMeter(device, requested_limit)
    return CpuMeter(requested_limit, ranks_on_node)


def process_bytes(field: str) -> int:
    """A field of /proc/self/status, such as `VmRSS`."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def _rlimit_room() -> int | None:
    """What this process may still map, if an rlimit bounds that."""
    rooms = [
        limit - process_bytes(field)
        for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(rooms, default=None)


def _lower(requested: int | None, available: int) -> int:
    if requested is not None and requested > available:
        log.warning("Only %s of --memory-limit %s is there to be had.", format_size(available), format_size(requested))
    return min(requested or available, available)


def is_oom(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)
