"""The activations of a micro-batch, from a forward and a backward on fake tensors: no weights, no GPU, no memory."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from plimsoll.checkpoint.plain_loading import without_gpu_kernels
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.engine.ddp import sum_gradients_in
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.specs import EngineSpec
from plimsoll.errors import InputError, PlimsollError, first_line
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.torch_private import AllocationTracker, fake_tensors
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.model.ops.attention import backward_scratch
from plimsoll.model.ops.recompute import wrapping
from plimsoll.model.ops.varlen import backward_bytes
from plimsoll.model.teacher import Student, Teacher
from plimsoll.objectives.base import CausalLm
from plimsoll.objectives.choice import objective_of
from plimsoll.training.order import CostOrder
from plimsoll.training.probe.shapes import BatchShape

# Fake tensors of a device that this machine lacks abort the process, so the CPU's kernels stand in for a GPU's.
_DEVICE = torch.device("cpu")
# By half of these lengths, all that works in pieces of a bounded size has reached it. A recurrence runs chunk by chunk.
_LONGEST_TRACED, _LONGEST_TRACED_WITH_MIXERS = 65_536, 4096


class FakeModel:
    def __init__(self, order: CostOrder, engine: EngineSpec, accumulates: bool) -> None:
        """As that engine would hold it."""
        blueprint, precision, eager = order.blueprint, order.machine.precision, order.settings.attn == "eager"
        self._blueprint, self._dtype, autocast = blueprint, DTYPES[precision], not engine.shards_optimizer
        self._autocast, self._peaks = autocast and precision != "fp32", cache(self._trace)
        # A run takes bf16 where it can, and those cards have FlashAttention.
        on_gpu = partial(backward_bytes, repeats_keys=precision != "bf16")
        self._gpu_scratch = on_gpu if order.machine.device == "cuda" else lambda *_: 0
        # Not built on fake tensors at once, because a module cannot be moved or cast there, and peft does both.
        with torch.device("meta"):
            # A frozen base needs no master weights.
            stored = torch.float32 if autocast and blueprint.lora is None else self._dtype
            model = blueprint.build_empty(stored, attention := "eager" if eager else None)
            taught_by = order.teacher.model.build_empty(self._dtype, attention) if order.teacher else None
        with self._explaining_faults(), fake_tensors() as self._mode:
            is_wide = autocast and order.size.optimizer.has_masters
            _fill_with_fakes(model, None if is_wide else self._dtype, engine.counts_all_gradients and accumulates)
            if taught_by is None:
                self._networks = [Network(model, CausalLm().score).train()]
            else:
                _fill_with_fakes(taught_by.requires_grad_(False), None, sums_in_fp32=False)
                student = Student(model, objective_of(order.settings, {}).score).train()
                student.learn_from(Teacher(taught_by, self._dtype))
                self._networks = [student, student.teacher.network]
            self._network = self._networks[0]
            for each in self._networks:
                sums = engine.counts_all_gradients and each is self._network
                kernels = KernelSet.fastest(each.model, _DEVICE, self._dtype, sums, compiled=False)
                each.use(replace(kernels, attention="sdpa") if each.family and not eager else kernels, self._dtype)

    def activations(self, shape: BatchShape, recomputation: Recomputation, loss_chunk: int) -> int:
        """The peak above the weights and their gradients, which is what the probe measures."""
        tiles = 4 * (recomputation.tile_tokens or 0)
        has_mixers = any(each.mixers for each in self._networks)
        traced = max(_LONGEST_TRACED_WITH_MIXERS, tiles) if has_mixers else _LONGEST_TRACED
        if shape.length <= traced or not self._is_linear:
            return max(self._peaks(shape, recomputation, loss_chunk).values())
        # What is live at each operator is linear in the length, so two passes serve every longer one.
        half, full = (self._peaks(replace(shape, length=n), recomputation, loss_chunk) for n in (traced // 2, traced))
        beyond = 2 * (shape.length / traced - 1)
        return round(max(full[each] + beyond * (full[each] - half[each]) for each in half.keys() & full.keys()))

    @property
    def _is_linear(self) -> bool:
        return all(
            Kernel.FLAT_ATTENTION in each.kernels and each.kernels.attention != "eager" for each in self._networks
        )

    def _trace(self, shape: BatchShape, recomputation: Recomputation, loss_chunk: int) -> dict[Hashable, int]:
        batch = collate(synthetic_samples([shape.length] * shape.samples, self._blueprint.embedding_rows), "pad")
        if Kernel.FUSED_LOSS in self._network.kernels:
            # It walks over the targets, and every later chunk takes what the second does.
            batch = replace(batch, target_ids=batch.target_ids[: 2 * loss_chunk])
        tracker = _Tracker(shape.length, self._gpu_scratch)
        with self._explaining_faults(), fake_tensors(self._mode), without_gpu_kernels(), ExitStack() as stack:
            # The host's boundaries are read, so they stay real.
            batch = batch.moved(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
            self._network.configure(recomputation, loss_chunk)
            for network in self._networks:
                stack.enter_context(_skipping_repeats(network, tracker))
                stack.enter_context(_skipping_tiles(network))
            with tracker:
                with torch.autocast(_DEVICE.type, self._dtype, enabled=self._autocast):
                    loss = self._network(batch, 1.0).loss
                loss.backward()
        return tracker.peaks

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except PlimsollError:
            raise
        except Exception as error:  # A model that branches on its values, as a router does, fails in its own way.
            raise InputError(
                f"{self._blueprint.config.model_type} cannot run on fake tensors: {first_line(error)}",
                f"Plan with --params {self._blueprint.n_params}, or measure it with `plimsoll train --probe-only`.",
            ) from error


def _fill_with_fakes(model: nn.Module, trained: torch.dtype | None, sums_in_fp32: bool) -> None:
    """Tied parameters stay tied, and each has its gradient from the start, as in the engines."""
    fakes = {}
    for parameter in model.parameters():
        dtype = trained if trained and parameter.requires_grad else parameter.dtype
        fake = nn.Parameter(torch.empty(parameter.shape, dtype=dtype), parameter.requires_grad)
        if fake.requires_grad:
            sum_gradients_in(torch.empty_like(fake, dtype=torch.float32 if trained and sums_in_fp32 else dtype), fake)
        fakes[parameter] = fake
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, fakes[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


class _Tracker(AllocationTracker):
    """On fake tensors the attention operator gives its results and does no work, so its scratch is added."""

    def __init__(self, longest: int, gpu_scratch: Callable[[Tensor, Tensor], int]) -> None:
        super().__init__()
        self._longest, self._gpu_scratch = longest, gpu_scratch
        self.peaks: dict[Hashable, int] = {}
        """The most that was live at each operator, for each width of its result."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "plimsoll":
            # The host's boundaries are real, and cannot be mixed with fake tensors.
            args = [torch.empty(each.shape, dtype=each.dtype) if type(each) is torch.Tensor else each for each in args]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        live, place = self.live, (func, result.shape[-1:] if isinstance(result, Tensor) else None)
        if func is torch.ops.plimsoll.attention_backward.default:
            live += backward_scratch(self._longest, *args)
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            live += self._gpu_scratch(*args[1:3])
        self.peaks[place] = max(self.peaks.get(place, 0), live)
        return result


@contextmanager
def _skipping_repeats(network: Network, tracker: AllocationTracker) -> Iterator[None]:
    """Of blocks that are alike, only the first two and the last run, so that a deep model takes no longer.

    The first may differ, as its input needs no gradient. The second shows what each keeps, and the last has the peak.
    """
    blocks, plan = network.blocks, network.recomputation
    stack: Any = next((each for each in network.modules() if type(each) is nn.ModuleList and [*each] == blocks), [])
    kinds = [(_kind(block), index < plan.blocks, index < plan.offloaded_inputs) for index, block in enumerate(stack)]
    ledger, seen = _Ledger(tracker), Counter[Hashable]()
    for index, kind in enumerate(kinds):
        seen[kind] += 1
        stack[index] = _Visit(blocks[index], kind, 2 < seen[kind] < kinds.count(kind), ledger)
    try:
        yield
    finally:
        for index in range(len(stack)):
            stack[index] = blocks[index]


@contextmanager
def _skipping_tiles(network: Network) -> Iterator[None]:
    """Likewise. Those in the middle become one, which only takes the memory of their output and of its gradient."""
    recomputer, tokens = network.recomputer, network.recomputation.tile_tokens
    dtypes: list[torch.dtype] = []

    def split(rows: Tensor, size: int) -> Sequence[Tensor]:
        middle = len(rows) - 3 * size
        return torch.split(rows, [size, size, middle, size] if middle > size else size)

    def run(forward: Callable[..., Tensor], rows: Tensor, *rest: Tensor) -> Tensor:
        if tokens and rows.shape[:-1].numel() > tokens:
            return rows.to(dtypes[-1]) * 1
        dtypes.append((output := forward(rows, *rest)).dtype)
        return output

    recomputer.split = split
    with wrapping(dict.fromkeys(recomputer.feed_forwards, run)):
        yield


def _kind(block: nn.Module) -> Hashable:
    constants = [
        (name, value)
        for layer in block.modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | str) and name != "layer_idx"
    ]
    return *constants, *(
        (name, parameter.shape, parameter.requires_grad) for name, parameter in block.named_parameters()
    )


class _Ledger:
    """What a block of each kind adds to the live bytes, from its start to that of the next."""

    def __init__(self, tracker: AllocationTracker) -> None:
        self._tracker = tracker
        self._last: tuple[Hashable, int] | None = None
        self.kept: dict[Hashable, int] = {}
        self.gives_tuples = False

    def enter(self, kind: Hashable) -> None:
        if self._last is not None:
            self.kept[self._last[0]] = max(0, self._tracker.live - self._last[1])
        self._last = kind, self._tracker.live


class _Visit(nn.Module):
    """Stands in a block's place, and either runs it or only takes its memory."""

    def __init__(self, block: nn.Module, kind: Hashable, is_skipped: bool, ledger: _Ledger) -> None:
        super().__init__()
        vars(self).update(_block=block, _kind=kind, _is_skipped=is_skipped, _ledger=ledger)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._ledger.enter(self._kind)
        if self._is_skipped:
            output = _Keep.apply(hidden, self._ledger.kept[self._kind])
            return (output, None) if self._ledger.gives_tuples else output
        output = self._block(hidden, *args, **kwargs)
        self._ledger.gives_tuples = isinstance(output, tuple)
        return output


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, n_bytes: int) -> Tensor:
        ctx.save_for_backward(hidden.new_empty(n_bytes, dtype=torch.uint8))
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
