"""One optimizer step, and the line of metrics that describes it."""

import logging
import math
from dataclasses import dataclass

import torch

from plimsoll.checkpoint.state import Execution
from plimsoll.data.sampling.batches import Batch
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import batch_sha
from plimsoll.engine.base import Update
from plimsoll.memory.meter import is_oom
from plimsoll.model.network import seed_for
from plimsoll.training.executor import Executor, Tally
from plimsoll.training.prefetch import Prefetcher
from plimsoll.training.recovery import RestartNeededError
from plimsoll.training.rig import Rig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    step: Step
    lr: float
    loss_scale: float
    tally: Tally
    update: Update

    @property
    def loss(self) -> float:
        return self.update.loss / self.step.targets if self.step.targets else math.nan

    def metrics(self) -> dict[str, object]:
        return {
            "step": self.step.number,
            "loss": self.loss,
            "grad_norm": self.update.grad_norm,
            "lr": self.lr,
            "samples": len(self.step.entries),
            "tokens": self.step.tokens,
            "targets": self.step.targets,
            "padding": self.tally.padding,
            "micro_batches": self.tally.micro_batches,
            "oom_retries": self.tally.oom_retries,
            "skipped": not self.update.applied,
            "loss_scale": self.loss_scale,
            "batch_sha": batch_sha(self.tally.digests[entry.number] for entry in self.step.entries),
        }


class Stepper:
    def __init__(self, rig: Rig, executor: Executor, steps: Prefetcher) -> None:
        self._rig, self._engine, self._executor, self._steps = rig, rig.engine, executor, steps

    def take(self, step: Step, lr: float, execution: Execution) -> Outcome:
        # The divisor is the whole step's, known before any forward, which is why the cut cannot matter.
        weight = 1 / max(1, step.targets)

        def backward(batch: Batch, number: int, of: int) -> None:
            self._seed_dropout(step.number, number)
            self._engine.backward(batch, weight if number < of else 0.0, is_last=number == of - 1)

        loss_scale = self._engine.loss_scale
        tally = self._executor.train(self._steps.share_of(step), execution, backward, f"step {step.number}")
        # Only now, so that the thread competes with no launch: the device has all of its work, and this one will wait.
        self._steps.prepare_after(step.after, tally.execution)
        return Outcome(step, lr, loss_scale, tally, self._update(step, lr))

    def _update(self, step: Step, lr: float) -> Update:
        if not step.targets:
            self._engine.drop_gradients()
            log.warning("Step %d is skipped: its windows hold nothing but prompts.", step.number)
            return Update(math.nan, math.nan, applied=False)
        try:
            update = self._engine.step(lr)
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            # Some parameters have moved and some have not. That can be neither repeated nor saved.
            raise RestartNeededError(f"the optimizer's update of step {step.number}") from None
        if not update.applied:
            log.warning("Step %d is skipped on all ranks: its gradient is not finite.", step.number)
        return update

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        """This is why a checkpoint needs no generator state."""
        ranks = self._rig.ranks
        seed = seed_for(self._rig.settings.seed, step, ranks.rank, micro_batch)
        torch.default_generator.manual_seed(seed)
        if ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
