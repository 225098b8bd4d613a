"""What the probe found: where the memory goes, and whether that fits."""

from plimsoll.config.settings import Batching
from plimsoll.config.units import format_size
from plimsoll.storage.files import Frozen, Record


class Parts(Frozen):
    runtime: int
    """Python, the libraries and the engine's buffers: all that is resident beside the next three."""
    weights: int
    gradients: int
    optimizer_state: int
    activations: int = 0
    optimizer_scratch: int = 0
    reduction_buffers: int = 0

    @property
    def total(self) -> int:
        """Activations are gone by the time that gradients are reduced, and those buffers before the optimizer steps."""
        resident = self.runtime + self.weights + self.gradients + self.optimizer_state
        return resident + max(self.activations, self.optimizer_scratch, self.reduction_buffers)

    def table(self, limit: int, headroom: float) -> str:
        rows = {name.replace("_", " "): size for name, size in self.model_dump().items()}
        rows["needed (only the largest of the last three counts)"] = self.total
        rows[f"allowed ({format_size(limit)}, less {headroom:.0%} headroom)"] = round(limit * (1 - headroom))
        return "\n".join(f"  {format_size(size):>11}  {name}" for name, size in rows.items())


class Verdict(Record):
    micro_tokens: int
    estimate_bytes: int
    limit_bytes: int
    headroom: float
    batching: Batching
    grad_ckpt: bool
    loss_chunk: int
    longest_sample: int
    parts: Parts
    trials: int
    seconds: float

    def __str__(self) -> str:
        checkpointing = ", activation checkpointing" if self.grad_ckpt else ""
        return (
            f"fits: {format_size(self.estimate_bytes)} of {format_size(self.limit_bytes)} per rank, with "
            f"micro-batches of up to {self.micro_tokens:,} tokens, --batching {self.batching}{checkpointing}"
        )
