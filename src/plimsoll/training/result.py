"""What a launch returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    out: Path
    """The run's folder."""
    step: int = 0
    total_steps: int | None = None
    loss: float | None = None
    val_loss: float | None = None
    checkpoint: Path | None = None
    """The verified checkpoint of `step`. `None` if `prune` has left it to the Hub."""
    final: Path | None = None
    """The trained model for transformers. `None` until the run is complete."""

    def __fspath__(self) -> str:
        """It stands for its run wherever a path does."""
        return str(self.out)
