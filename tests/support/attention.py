"""Every kind of attention against its definition. Run as a module with a device's name, it checks them all there."""

import itertools
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from plimsoll.model.ops.attention import Boundaries, attend
from support.kernels import plain_attention

# One is longer than two blocks of queries, and one block holds three samples.
LENGTHS = [530, 9, 1, 40]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
KINDS = {
    "plain": {},
    "a window": {"window": 100},
    "a window that no sample fills": {"window": 530},
    "a cap": {"cap": 0.7},
    "a cap and a window": {"cap": 0.7, "window": 100},
    "sinks": {"sinks": True},
    "sinks and a window": {"sinks": True, "window": 100},
    "eager, with sinks": {"sinks": True, "eager": True},
    "heads of 256 and a window": {"widths": (256, 256), "window": 100, "lengths": [140, 9]},
    "heads of 512": {"widths": (512, 512), "lengths": [140, 9]},
    "heads of 208": {"widths": (208, 208), "lengths": [140, 9]},
    "heads of 6": {"widths": (6, 6)},
    "narrower values": {"widths": (24, 16)},
    "wider values": {"widths": (16, 24)},
}


def problem(lengths, dtype=torch.float32, widths=(8, 8), sinks=False, device="cpu"):
    """Queries, keys, values and perhaps sinks; and the boundaries."""
    torch.manual_seed(0)
    shapes = [(4, widths[0]), (2, widths[0]), (2, widths[1])]
    tensors = [torch.randn(sum(lengths), *shape).to(dtype) for shape in shapes] + [torch.randn(4) + 2] * sinks
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return [each.to(device).requires_grad_() for each in tensors], ends


def attended(tensors, ends, eager=False, varlen=True, **options):
    heads_first = [each.transpose(0, 1)[None] for each in tensors[:3]]
    boundaries = Boundaries(ends.to(tensors[0].device), ends, eager, varlen)
    sinks = tensors[3] if len(tensors) > 3 else None
    return attend(None, *heads_first, None, boundaries=boundaries, s_aux=sinks, **options)[0][0]


def with_gradients(output, tensors):
    upstream = torch.arange(output.numel()).view(output.shape).cos().to(torch.bfloat16).to(output)
    return output, *torch.autograd.grad(output, tensors, upstream)


def assert_is_right(
    dtype, device="cpu", run=attended, lengths=LENGTHS, widths=(8, 8), sinks=False, window=None, cap=None, **route
):
    tensors, ends = problem(lengths, dtype, widths, sinks, device)
    exact, scale = [each.detach().cpu().float().requires_grad_() for each in tensors], 1.5 * widths[0] ** -0.5
    expected = plain_attention(*exact[:3], ends, scale, (window or 0) - 1, cap, *exact[3:])
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        output = run(tensors, ends, scaling=scale, sliding_window=window, softcap=cap, **route)
        results = with_gradients(output, tensors)
    for actual, wanted in zip(results, with_gradients(expected, exact), strict=True):
        error = ((actual.cpu() - wanted).abs().max() / wanted.abs().max()).item()
        assert error <= TOLERANCE[dtype], f"{dtype}, {widths=}, {sinks=}, {window=}, {cap=}, {route}: {error:.0e} off"


def check_all(device):
    is_old = device == "cuda" and torch.cuda.get_device_capability()[0] < 8
    dtypes = [dtype for dtype in TOLERANCE if not (is_old and dtype == torch.bfloat16)]
    for dtype, kind, varlen in itertools.product(dtypes, KINDS.values(), {device == "cuda", False}):
        assert_is_right(dtype, device, varlen=varlen, **kind)
    return f"{len(KINDS)} kinds agree with their definition"


if __name__ == "__main__":
    check_all(sys.argv[1])
