"""What a run on GPUs holds in host memory. Linux answers too much of that with a kill, and no word of why."""

from dataclasses import dataclass
from typing import Self

from plimsoll.config.settings import Precision
from plimsoll.config.units import FP32_BYTES, format_size
from plimsoll.engine.specs import ModelSize, ModelState, width
from plimsoll.memory.machine import Host
from plimsoll.store.layout import full_file_bytes


@dataclass(frozen=True)
class HostState:
    """Over all ranks of one machine."""

    runtime: int
    loading: int
    offloaded_state: int
    saving: int
    block_inputs: int = 0
    frozen_originals: int = 0

    @classmethod
    def of(
        cls, host: Host, model: ModelSize, state: ModelState, precision: Precision, warm_starts: bool, shards: int
    ) -> Self:
        """`shards` is the number of ranks over which each weight is spread."""
        largest = FP32_BYTES * model.largest_trained
        on_each = max(largest, width(precision) * model.largest, state.loading)
        # The lead alone reads an earlier model.
        earlier = FP32_BYTES * (model.n_trained + model.n_frozen) * warm_starts
        # Snapshots are taken only where there is room. Otherwise each rank holds one file, which a slice overfills.
        stored = FP32_BYTES * (model.n_trained + model.n_frozen) + model.optimizer_bytes
        saving = min(stored, host.ranks * (full_file_bytes(stored, host.ranks) + largest // shards))
        return cls(host.runtime * host.ranks, on_each * host.ranks + earlier, state.offloaded * host.ranks, saving)

    @property
    def total(self) -> int:
        """What was loaded is on the GPUs before the optimizer is built."""
        return self.runtime + max(
            self.loading, self.offloaded_state + self.block_inputs + self.frozen_originals + self.saving
        )

    def __str__(self) -> str:
        parts = ", ".join(f"{name.replace('_', ' ')} {format_size(size)}" for name, size in vars(self).items() if size)
        return f"{parts}; what loading takes is free again for the rest"
