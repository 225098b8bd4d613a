"""The processes of a run, and how they agree."""

import atexit
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from plimsoll.errors import InputError, PlimsollError

T = TypeVar("T")

# A rank that dies closes its sockets, which ends the wait at once. So the wait for slow work needs no real limit.
_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Team:
    """The ranks that have one copy of a model between them. Each has some rows of every tensor, as FSDP2 cuts them."""

    size: int
    index: int
    group: dist.ProcessGroup
    counterparts: dist.ProcessGroup | None = None
    """Where there are other teams, their ranks that have the same rows."""
    is_first: bool = True

    def padded(self, shape: torch.Size) -> tuple[int, ...]:
        """With as many rows for each rank."""
        height, *rest = shape or (1,)
        return (self.size * math.ceil(height / self.size), *rest)

    def rows(self, shape: torch.Size, index: int | None = None) -> slice:
        """Of this rank, or of the one at `index`. A scalar counts as one row."""
        height, each = (shape or (1,))[0], self.padded(shape)[0] // self.size
        start = each * (self.index if index is None else index)
        return slice(min(start, height), min(start + each, height))


@dataclass(frozen=True)
class Ranks:
    """Agreement goes over gloo in host memory, so it still works when a GPU has none left."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    on_node: int = 1
    _prompt: dist.ProcessGroup | None = None
    _patient: dist.ProcessGroup | None = None

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. For use within a step: it fails at the collective timeout."""
        return self._gather(value, self._prompt)

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`, however long it takes. An expected failure on one is raised on all."""
        outcome: T | PlimsollError
        try:
            outcome = work()
        except PlimsollError as error:
            outcome = error
        outcomes = self._gather(outcome, self._patient)
        for each in outcomes:
            if isinstance(each, PlimsollError):
                raise each
        return cast(list[T], outcomes)

    def each(self, work: Callable[[], T]) -> T:
        """As `together`, but each rank keeps its own result, which need not be small."""
        results: list[T] = []
        self.together(lambda: results.append(work()))
        return results[0]

    def on_lead(self, work: Callable[[], T]) -> T:
        return cast(T, self.together(lambda: work() if self.is_lead else None)[0])

    def once_per_node(self, work: Callable[[], T]) -> T:
        return cast(T, self.together(lambda: work() if self.local_rank == 0 else None)[self.rank - self.local_rank])

    def from_lead(self, load: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A host tensor that only the lead can load."""
        loaded: list[torch.Tensor] = []

        def describe() -> tuple[torch.Size, torch.dtype]:
            loaded.append(load())
            return loaded[0].shape, loaded[0].dtype

        shape, dtype = self.on_lead(describe)
        tensor = loaded[0] if loaded else torch.empty(shape, dtype=dtype)
        if self.world_size > 1:
            dist.broadcast(tensor.view(-1).view(torch.uint8), src=0, group=self._patient)
        return tensor

    def send(self, to: int, label: object, values: torch.Tensor) -> None:
        """A tensor of one dimension, through host memory. It waits until that rank calls `receive`."""
        dist.send_object_list([label, len(values), values.dtype], to, self._patient)
        if len(values):
            dist.send(values.cpu().contiguous().view(torch.uint8), to, self._patient)

    def receive(self, sender: int) -> tuple[Any, torch.Tensor]:
        header: list[Any] = [None] * 3
        dist.recv_object_list(header, sender, self._patient)
        label, length, dtype = header
        values = torch.empty(length, dtype=dtype)
        if length:
            dist.recv(values.view(torch.uint8), sender, self._patient)
        return label, values

    def team_of(self, size: int, timeout_seconds: float) -> Team:
        """This rank's, when all are split into teams of neighbours. All ranks call it together."""
        if size == self.world_size:
            return Team(size, self.rank, cast(dist.ProcessGroup, dist.group.WORLD))
        own, counterparts = _subgroups(dist.group.WORLD, size, timedelta(seconds=timeout_seconds))
        return Team(size, self.rank % size, own, counterparts, is_first=self.rank < size)

    def _gather(self, value: T, group: dist.ProcessGroup | None) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=group)
        return values


@cache
def _subgroups(world: dist.ProcessGroup, size: int, timeout: timedelta) -> list[dist.ProcessGroup]:
    """They last as long as `world`. NCCL destroys a group only with all its ranks, and one with an OOM leaves alone."""
    grid = torch.arange(world.size()).view(-1, size)
    return [dist.new_subgroups_by_enumeration(each.tolist(), timeout)[0] for each in (grid, grid.T)]


@contextmanager
def connect(timeout_seconds: float) -> Iterator[Ranks]:
    """Join the ranks that torchrun started, or stand alone."""
    device = _own_device()
    if "RANK" not in os.environ:
        yield Ranks(device)
        return
    timeout = timedelta(seconds=timeout_seconds)
    if not dist.is_initialized():
        _join(device, timeout)
    patient, prompt = (dist.new_group(backend="gloo", timeout=limit) for limit in (_PATIENCE, timeout))
    world_size = dist.get_world_size()
    local_rank, on_node = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    try:
        yield Ranks(device, dist.get_rank(), world_size, local_rank, on_node, prompt, patient)
    finally:
        for group in (prompt, patient):
            dist.destroy_process_group(group)


def _own_device() -> torch.device:
    # Read when CUDA first allocates. Without it, micro-batches of changing shapes fragment the cache.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, visible = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > visible:
        raise InputError(f"There are more ranks here than the {visible} visible GPUs.", f"Start {visible} at most.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _join(device: torch.device, timeout: timedelta) -> None:
    """The group stays up for the life of the process, so that a program can train more than once."""
    store, rank, world_size = next(dist.rendezvous("env://", timeout=max(timeout, timedelta(minutes=30))))
    # torchrun's store outlives a restart, and the dead workers' addresses in it would be dialled again.
    store = dist.PrefixStore(f"plimsoll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store.set(f"present/{rank}", "")
    # Ranks may start minutes apart. Only once all are present is a short timeout fair.
    store.wait([f"present/{other}" for other in range(world_size)])
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
