"""What a step asks of a device, counted on a CPU: kernels, bytes, reads and compiled graphs."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.faults import on_step

_MATMULS = ("mm", "addmm", "addmm_", "bmm", "accumulate_transposed")
_NO_KERNEL = ("_unsafe_view", "empty", "new_empty", "empty_like", "empty_strided", "_reinterpret_tensor")
# Their result, or its shape, is known only once the device has caught up.
_READS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero")


class Operators(TorchDispatchMode):
    """Every operator that is called, by eager code or by compiled code. It does not see generated kernels."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.kernels = self.matmuls = self.other_bytes = self.reads = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        self.reads += name in _READS
        if tensors and not getattr(func, "is_view", False) and name not in _NO_KERNEL:
            self.kernels += 1
            self.matmuls += name in _MATMULS
            if name not in _MATMULS and "attention" not in name:
                self.other_bytes += sum(tensor.nbytes for tensor in tensors)
        return result


@dataclass(frozen=True)
class StepCounts:
    reads: int
    new_graphs: int


@contextmanager
def counting_steps():
    """Gives a list that gets an entry for each step of a run in this process, with its validation and its save."""
    steps, lists, tolist, stack = [], [], torch.Tensor.tolist, ExitStack()

    def begin(*_):
        graphs = counters["stats"]["unique_graphs"]
        lists.clear()
        # It passes by the dispatcher. The one list of integers is `host_boundaries`, which is on no device.
        noting = lambda tensor: lists.append(tensor.is_floating_point()) or tolist(tensor)  # noqa: E731
        stack.enter_context(mock.patch.object(torch.Tensor, "tolist", noting))
        operators = stack.enter_context(Operators())
        stack.callback(
            lambda: steps.append(StepCounts(operators.reads + sum(lists), counters["stats"]["unique_graphs"] - graphs))
        )

    with stack, on_step("before", begin), on_step("after", lambda *_: stack.close()):
        yield steps
