"""Faults that are injected into a real run, at a chosen rank, step and phase."""

import gc
import os
import resource
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from plimsoll.model.objective import Objective
from plimsoll.training.start import Start
from plimsoll.training.stepper import Stepper


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def fill_the_disk():
    """From now on the kernel refuses this process any file of a checkpoint's size."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def rank():
    return int(os.environ.get("RANK", 0))


def live_tensor_bytes():
    gc.collect()
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values())


@dataclass
class Moment:
    """Where a run is. `step` is 0 during the probe, and `micro_batch` counts on through a step's retries."""

    phase: str = ""
    step: int = 0
    micro_batch: int = 0
    positions: int = 0
    samples: int = 0
    checkpointing: bool = False


@contextmanager
def watching(callback):
    """Call `callback(moment)` in each `forward`, mid-`backward`, `validation` pass and `optimizer` update.

    What it returns in `backward`, if anything, multiplies the gradient.
    """
    moment = Moment()
    take, train = Stepper.take, Start.train

    def at(phase):
        moment.phase = phase
        return callback(moment)

    def counting_take(self, step, *args):
        moment.step, moment.micro_batch = step.number, 0
        return take(self, step, *args)

    def restarting_train(self):
        moment.step = 0
        return train(self)

    def before(module, args):
        if isinstance(module, Objective):
            moment.positions, moment.samples = args[0].input_ids.numel(), len(args[0].boundaries) - 1
            moment.checkpointing = module._checkpointing
            moment.micro_batch += 1

    def between_layers(module, args, output):
        if type(module).__name__.endswith("DecoderLayer") and module.self_attn.layer_idx == 0:
            at("forward" if module.training else "validation")
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient * (at("backward") or 1))

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Stepper, "take", counting_take))
        stack.enter_context(mock.patch.object(Start, "train", restarting_train))
        stack.enter_context(register_module_forward_pre_hook(before))
        stack.enter_context(register_module_forward_hook(between_layers))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: moment.step and at("optimizer")))
        yield


@contextmanager
def injected(phase, step, action=out_of_memory, on_rank=None, micro_batch=None, times=1, marker=None):
    """Do `action` the first `times` times that the moment comes. With a `marker` file, only once over all restarts."""
    fired = []

    def maybe(moment):
        is_due = (moment.phase, moment.step) == (phase, step) and micro_batch in (None, moment.micro_batch)
        if is_due and on_rank in (None, rank()) and len(fired) < times and not (marker and Path(marker).exists()):
            fired.append(moment.positions)
            if marker:
                Path(marker).touch()
            return action()
        return None

    with watching(maybe):
        yield fired


def memory_ceiling(positions, from_step=0, relieved_by_checkpointing=False):
    """A machine on which a micro-batch of more than `positions` does not fit."""

    def check(moment):
        is_relieved = relieved_by_checkpointing and moment.checkpointing
        if moment.phase == "forward" and moment.step >= from_step and moment.positions > positions and not is_relieved:
            out_of_memory()

    return watching(check)


def gradients_times(factor, steps, on_rank=None):
    def scale(moment):
        return factor if moment.phase == "backward" and moment.step in steps and on_rank in (None, rank()) else None

    return watching(scale)


@contextmanager
def several(*faults):
    with ExitStack() as stack:
        for fault in faults:
            stack.enter_context(fault)
        yield
