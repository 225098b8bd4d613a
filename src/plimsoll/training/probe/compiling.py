"""Whether compiling repays a run. It is arithmetic and not a timing, so that the same command makes the same choice."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from plimsoll.config.units import format_duration
from plimsoll.console import announce
from plimsoll.engine.base import Engine
from plimsoll.model.ops.compile import compilable_blocks
from plimsoll.training.spec import RunSpec

# Assumptions: neither has been measured on a GPU.
COMPILE_SECONDS = 45
_LAUNCH_SECONDS = 8e-6
# What compiling spares one block, forward and backward, as `probes/kernel_counts.py` counts it.
_LAUNCHES_SPARED = 70
_BYTES_SPARED_PER_ACTIVATION = 310
_SECONDS_BETWEEN_LINES = 15


@dataclass(frozen=True)
class RunSize:
    """On one rank."""

    steps: int
    tokens_per_step: float
    layers: int
    width: int

    def seconds_spared(self, bytes_per_second: float) -> float:
        """A step is bound by its launches or by its memory traffic, and not by both at once."""
        traffic = _BYTES_SPARED_PER_ACTIVATION * self.width * self.tokens_per_step / bytes_per_second
        return self.steps * self.layers * max(_LAUNCHES_SPARED * _LAUNCH_SECONDS, traffic)


def should_compile(spec: RunSpec, engine: Engine) -> bool:
    """By the whole run's length, so that a resume chooses as the first launch did."""
    if spec.settings.torch_compile != "auto":
        return spec.settings.torch_compile
    bandwidth, blocks = _bytes_per_second(engine.ranks.device), compilable_blocks(engine.network.model)
    if bandwidth is None or not engine.spec.can_compile or not blocks:
        return False
    feed, width = spec.data.steps, spec.blueprint.skeleton.get_input_embeddings().weight.shape[1]
    tokens = feed.typical_samples * feed.mean_length / engine.ranks.world_size
    size = RunSize(spec.schedule.total_steps, tokens, len(blocks), width)
    # The least, since cards may differ, and all ranks must come to one choice.
    spared = min(engine.ranks.together(lambda: size.seconds_spared(bandwidth)))
    choice = "on" if spared > COMPILE_SECONDS else "off"
    estimate = f"it would spare about {format_duration(spared)}, and take about {format_duration(COMPILE_SECONDS)}"
    announce("Compile", f"{choice}: by an estimate, {estimate}")
    return choice == "on"


@contextmanager
def announcing_compilation(what: str) -> Iterator[None]:
    started, done = time.monotonic(), threading.Event()

    def tick() -> None:
        while not done.wait(_SECONDS_BETWEEN_LINES):
            announce("Compiling", f"{what}: {math.floor(time.monotonic() - started)} s so far")

    announce("Compiling", f"{what}; the code is kept, so a later launch is quicker")
    thread = threading.Thread(target=tick, name="plimsoll-compile-progress")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _bytes_per_second(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    # The clock is in kHz, the bus in bits, and data moves on both edges. A card that reports neither counts as a T4.
    return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8 or 320e9
