"""The peak memory and the time of one layer's attention, forward and backward, as samples get longer.

There are 8 heads of 64 on 2 heads of keys, in fp32 on a CPU and in fp16 on a GPU. A window is 512 tokens.

    python probes/attention_costs.py
"""

import argparse
import time

import torch

from measuring import print_table
from plimsoll.memory.meter import Meter, open_meter
from plimsoll.model.ops.attention import Boundaries, attend

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPE = torch.float16 if DEVICE.type == "cuda" else torch.float32
KINDS = {
    "Plain": {},
    "A window": {"sliding_window": 512},
    "A cap": {"softcap": 50.0},
    "Sinks": {"s_aux": torch.zeros(8, device=DEVICE, requires_grad=True)},
}


def measure(meter: Meter, length: int, options: dict[str, object]) -> str:
    shapes = [(1, length, heads, 64) for heads in (8, 2, 2)]
    tensors = [torch.randn(shape, dtype=DTYPE, device=DEVICE).transpose(1, 2).requires_grad_() for shape in shapes]
    ends = torch.tensor([0, length], dtype=torch.int32)
    boundaries = Boundaries(ends.to(DEVICE), ends, varlen=DEVICE.type == "cuda")
    meter.release(thoroughly=True)
    meter.reset_peak()
    before, start = meter.used(), time.perf_counter()
    attend(None, *tensors, None, boundaries=boundaries, **options)[0].square().mean().backward()
    tensors[0].grad.sum().item()
    return f"{(meter.peak() - before) / 2**20:,.0f} MiB, {time.perf_counter() - start:.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192])
    lengths, meter = parser.parse_args().lengths, open_meter(DEVICE, None, 1)
    for options in KINDS.values():
        measure(meter, 1024, options)
    rows = [[name, *(measure(meter, length, options) for length in lengths)] for name, options in KINDS.items()]
    print_table([f"On {DEVICE.type}", *(f"{length:,} tokens" for length in lengths)], rows)


if __name__ == "__main__":
    main()
