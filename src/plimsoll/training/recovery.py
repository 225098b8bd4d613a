"""The ways in which a worker ends so that a new one can do better, and the advice when memory runs out."""

from plimsoll.checkpoint.state import Execution
from plimsoll.config.settings import Settings
from plimsoll.errors import DoesNotFitError, PlimsollError


class RestartNeededError(DoesNotFitError):
    """This rank cannot go on, but new workers could, from the last checkpoint. It must leave without a collective."""

    def __init__(self, where: str, smaller: Execution | None = None) -> None:
        flags = "a larger --headroom"
        if smaller is not None:
            flags = f"--micro-tokens {smaller.micro_tokens}" + (" --grad-ckpt" if smaller.grad_ckpt else "")
        super().__init__(
            f"Out of memory in {where}, which cannot be redone in place. The last checkpoint stands.",
            f"Resume with {flags}. Started by `plimsoll train --nproc N`, the workers restart by themselves.",
        )
        self.where = where
        self.smaller = smaller


class DeviceLostError(RestartNeededError):
    """After some errors, such as an illegal address, CUDA refuses all further work in the process."""

    exit_status = PlimsollError.exit_status

    def __init__(self, where: str, reason: str) -> None:
        PlimsollError.__init__(
            self,
            f"The GPU was lost in {where}: {reason}.",
            "Start it with `plimsoll train`, whose restarts go on without the part that is to blame.",
        )
        self.where, self.smaller = where, None


def remedies(settings: Settings, world_size: int, on_gpu: bool, can_offload: bool) -> list[str]:
    """Ways to need less memory, or to have more, that leave the run the same run.

    `can_offload` says that host memory would hold what offloading puts there.
    """
    advice = ["--grad-ckpt"] if settings.grad_ckpt is False else []
    if settings.attn == "eager":
        advice.append("--attn sdpa")
    if on_gpu and settings.precision == "fp32":
        advice.append("--precision auto")
    if world_size > 1 and settings.engine != "zero3":
        advice.append("--engine zero3")
    if on_gpu and can_offload and not settings.offload:
        advice.append("--engine zero3 --offload")
    return advice
