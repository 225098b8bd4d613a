"""Faults that are injected into a real run, at a chosen rank, step and phase. One that never fires fails its test."""

import gc
import itertools
import os
import resource
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from plimsoll.model.network import Network
from plimsoll.training.trainer import hooks
from support.ledger import expect

_numbers = itertools.count()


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
    """Where a run is. `step` is 0 in the probe and between steps. `micro_batch` counts on through a step's retries."""

    phase: str = ""
    step: int = 0
    micro_batch: int = 0
    positions: int = 0
    samples: int = 0
    checkpointing: bool = False


@contextmanager
def on_step(phase, callback):
    """Call `callback(step, engine)` `before` each step, when it has `updated` the weights, or `after` its save."""

    def hook(now, step, engine):
        if now == phase:
            callback(step, engine)

    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


@contextmanager
def watching(callback):
    """Call `callback(moment)` in each `forward`, mid-`backward`, `validation` pass and `optimizer` update.

    What it returns in `backward`, if anything, multiplies the gradient.
    """
    moment, known = Moment(), weakref.WeakSet()

    def at(phase):
        moment.phase = phase
        return callback(moment)

    def begin(step, _):
        moment.step, moment.micro_batch = step.number, 0

    def before(module, args):
        if isinstance(module, Network):
            # The launch before may have failed in a step. This one has another model.
            moment.step = moment.step if module in known else 0
            known.add(module)
            moment.positions, moment.samples = args[0].input_ids.numel(), len(args[0].boundaries) - 1
            moment.checkpointing = module.recomputation.blocks > 0
            moment.micro_batch += 1

    def between_layers(module, args, output):
        if type(module).__name__.endswith("DecoderLayer") and module.self_attn.layer_idx == 0:
            at("forward" if module.training else "validation")
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient * (at("backward") or 1))

    with ExitStack() as stack:
        stack.enter_context(on_step("before", begin))
        stack.enter_context(on_step("after", lambda *_: setattr(moment, "step", 0)))
        stack.enter_context(register_module_forward_pre_hook(before))
        stack.enter_context(register_module_forward_hook(between_layers))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: moment.step and at("optimizer")))
        yield


@contextmanager
def fault(name, is_due, action):
    """Do `action()` at each moment that `is_due`. Gives the sizes of the micro-batches that it struck."""
    # Every rank, and every restart, arms its faults in one order, so the number tells like ones apart.
    fulfil, fired = expect(f"{next(_numbers)} {name}"), []

    def maybe(moment):
        if not is_due(moment, fired):
            return None
        fired.append(moment.positions)
        fulfil()
        return action()

    with watching(maybe):
        yield fired


def injected(phase, step, action=out_of_memory, on_rank=None, micro_batch=None, times=1, marker=None):
    """Do `action` the first `times` times that the moment comes. With a `marker` file, only once over all restarts."""

    def is_due(moment, fired):
        is_now = (moment.phase, moment.step) == (phase, step) and micro_batch in (None, moment.micro_batch)
        return is_now and on_rank in (None, rank()) and len(fired) < times and not (marker and Path(marker).exists())

    def act():
        if marker:
            Path(marker).touch()
        return action()

    return fault(f"in the {phase} of step {step}", is_due, act)


def memory_ceiling(positions, from_step=0, relieved_by_checkpointing=False):
    """A machine on which a micro-batch of more than `positions` does not fit."""

    def is_due(moment, _):
        is_relieved = relieved_by_checkpointing and moment.checkpointing
        return (
            moment.phase == "forward" and moment.step >= from_step and moment.positions > positions and not is_relieved
        )

    return fault(f"a ceiling of {positions} positions", is_due, out_of_memory)


def gradients_times(factor, steps, on_rank=None):
    def is_due(moment, _):
        return moment.phase == "backward" and moment.step in steps and on_rank in (None, rank())

    return fault(f"gradients times {factor}", is_due, lambda: factor)


@contextmanager
def several(*faults):
    with ExitStack() as stack:
        for each in faults:
            stack.enter_context(each)
        yield
