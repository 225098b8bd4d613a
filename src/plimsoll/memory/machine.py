"""The hardware that a run is fitted to: this launch's, or one that a plan names."""

from dataclasses import dataclass

from plimsoll.config.settings import Precision

RANK_RUNTIME_BYTES = 2 * 10**9
"""An allowance, not a measurement, for Python, torch and CUDA's libraries in one process."""


@dataclass(frozen=True)
class Host:
    """The memory beside one machine's GPUs."""

    name: str
    limit: int
    ranks: int
    runtime: int = RANK_RUNTIME_BYTES
    """What each rank is yet to take of the limit before the model is there."""


@dataclass(frozen=True)
class Machine:
    name: str
    device: str
    """Its type, as torch names it."""
    precision: Precision
    limit: int
    """Of one rank."""
    world_size: int = 1
    on_node: int = 1
    """The ranks of each machine, or 1 if the machines differ in that."""
    runtime: int = 0
    """What counts against the limit before the model is there."""
    host: Host | None = None
    """`None` where `limit` is of host memory, so that nothing is gained by moving a tensor there."""
