"""One layer of experts, forward and backward, in Plimsoll's code and in transformers'.

python probes/experts.py [--tokens N] [--precision fp32|bf16|fp16]
"""

import argparse
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from plimsoll.engine.precision import DTYPES
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.mixtures import mixtures_of
from plimsoll.model.ops import experts
from plimsoll.model.ops.layers import Accumulators

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPE = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 64, "num_experts_per_tok": 4}


def one_pass(mixture, hidden, dtype):
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        _, weights, chosen = mixture.router(hidden)
        output = mixture.experts(hidden, chosen, weights)
    output.sum().backward()


def seconds_of(work):
    """On a CPU, those of this process alone."""
    clock = time.perf_counter if DEVICE.type == "cuda" else time.process_time
    started = clock()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return clock() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dtype, config = DTYPES[args.precision], Qwen3MoeConfig(num_hidden_layers=1, vocab_size=8, **SHAPE)
    model = AutoModelForCausalLM.from_config(config).to(DEVICE)
    (mixture,) = mixtures_of(model)
    for parameter in mixture.stack.parameters():
        parameter.grad = torch.zeros_like(parameter)
    experts.give_accumulators([mixture], Accumulators(model, dtype, fp32_output=DEVICE.type == "cuda"))
    hidden = torch.randn(args.tokens, config.hidden_size, device=DEVICE, requires_grad=True)
    work = partial(one_pass, mixture, hidden, dtype)
    grouped = [experts.GROUPED] * experts.has_grouped_matmul(DEVICE, dtype)
    for name in ("eager", "grouped_mm", experts.LOOPED, *grouped):
        model.set_experts_implementation(name)
        with AllocationTracker() as tracker:
            work()
        print(f"{name:18}{min(seconds_of(work) for _ in range(3)) * 1e3:8.1f} ms{tracker.peak / 2**20:8.1f} MiB")


if __name__ == "__main__":
    main()
