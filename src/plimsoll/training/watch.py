"""Watching a run from its lead rank: the progress line, and the trackers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from plimsoll.config.resolve import storable
from plimsoll.data.sampling.steps import Step
from plimsoll.plan.gpus import find_gpu
from plimsoll.training.console import ProgressView, Status
from plimsoll.training.rig import Rig
from plimsoll.training.trackers import Row, TrackedRun, tracking

# A product is a multiplication and an addition, and backward has two for each of forward's.
_FLOPS_PER_PRODUCT = 6


class Watch:
    def __init__(self, rig: Rig, out: Path, run_id: str, first_step: int, total_steps: int) -> None:
        self._rig = rig
        self._view = ProgressView(first_step, total_steps, rig.meter.limit, visible=rig.ranks.is_lead)
        self._tracked = TrackedRun(run_id, out.absolute(), first_step, storable(rig.settings))
        self._peak_flops = _peak_flops(rig)
        self._send: Callable[[int, Row], None] | None = None

    @contextmanager
    def showing(self) -> Iterator[None]:
        trackers = self._rig.settings.report_to if self._rig.ranks.is_lead else ()
        with tracking(trackers, self._tracked) as self._send, self._view.showing():
            yield

    def update(self, step: Step, row: Mapping[str, Any], saved: int | None, pushed: int | None, is_last: bool) -> None:
        """`row` is the step's line of metrics. Call it on the lead alone, while `showing`."""
        assert self._send is not None
        seconds, rates = row["seconds"], {"tokens_per_sec": step.tokens / row["seconds"]}
        seconds_at_peak = None
        if self._peak_flops:
            seconds_at_peak = _FLOPS_PER_PRODUCT * sum(map(self._rig.cost, step.entries)) / self._peak_flops
            rates["mfu"] = seconds_at_peak / seconds
        self._send(step.number, {**row, **rates})
        status = Status(
            step.number, row["loss"], step.tokens, seconds, row["peak_bytes"], saved, pushed, seconds_at_peak
        )
        self._view.update(status, is_last)


def _peak_flops(rig: Rig) -> float | None:
    """Of all ranks together. The data sheets' figures are for half precision."""
    device = rig.ranks.device
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.peak_flops * rig.ranks.world_size if gpu and rig.precision != "fp32" else None
