"""What each measure of a `Recomputation` saves of a micro-batch's activations, and what it costs in time.

    python probes/recomputation.py --tokens 2048

The measures take turns in one process, so that a busy machine slows them alike. On a CPU the host is the device, so
what is offloaded is left out of the peak.
"""

import argparse
import time
from dataclasses import replace

import torch
from transformers import LlamaConfig

from measuring import median_and_range, print_table, use_test_support
from plimsoll.config.parsing import parse_settings
from plimsoll.data.sampling.batches import Batch, collate, synthetic_samples
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.meter import open_meter
from plimsoll.memory.pinned import held_bytes
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.lora.adapters import Lora
from plimsoll.model.network import KernelSet, Network
from plimsoll.objectives.base import CausalLm
from plimsoll.training.probe.shapes import BatchShape

use_test_support()
from support.executions import fake_model  # noqa: E402

BLOCKS, VOCABULARY, LOSS_CHUNK = 8, 2048, 256
SHAPE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 1}


def measures(tile: int) -> dict[str, Recomputation]:
    """Each adds to the one before, as in the order of cost."""
    changes = {
        "nothing": {},
        "cheap parts": {"cheap_parts": True},
        "half of the blocks": {"blocks": BLOCKS // 2},
        "all blocks": {"blocks": BLOCKS},
        f"tiles of {tile}": {"tile_tokens": tile},
        "inputs on the host": {"offloaded_inputs": BLOCKS},
    }
    fields: dict = {}
    return {name: Recomputation(**(fields := fields | change)) for name, change in changes.items()}


def network_of(blueprint: Blueprint, device: torch.device) -> Network:
    model = blueprint.build_empty(torch.float32, attention=None).to(device)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    network = Network(model, CausalLm().loss).train()
    network.use(KernelSet.fastest(model, device, torch.float32, accumulates=True, compiled=False))
    return network


def seconds(network: Network, batch: Batch, plan: Recomputation) -> float:
    network.configure(plan, LOSS_CHUNK)
    started = clock(batch.input_ids.device)
    network(batch, 1.0).backward()
    return clock(batch.input_ids.device) - started


def clock(device: torch.device) -> float:
    """On a CPU the time that this process had, on its one thread."""
    torch.get_device_module(device).synchronize()
    return time.process_time() if device.type == "cpu" else time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lora-rank", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    blueprint = Blueprint(LlamaConfig(num_hidden_layers=BLOCKS, vocab_size=VOCABULARY, **SHAPE))
    if args.lora_rank:
        settings = parse_settings({"model": "llama", "lora_rank": args.lora_rank, "out": "unused"})
        blueprint = replace(blueprint, lora=Lora.of(settings, blueprint.skeleton))
    network, plans = network_of(blueprint, device), measures(args.tokens // 8)
    batch = collate(synthetic_samples([args.tokens], VOCABULARY), "flat").to(device)
    meter = open_meter(device, None, 1)
    fake, memory = fake_model(blueprint, "fp32", device.type), {}
    for name, plan in plans.items():
        # The first makes the host's buffers.
        seconds(network, batch, plan)
        meter.release()
        before = meter.used()
        meter.reset_peak()
        seconds(network, batch, plan)
        peak = meter.peak() - before
        estimate = fake.activations(BatchShape(1, args.tokens), plan, LOSS_CHUNK)
        memory[name] = [f"{each / 2**20:.1f}" for each in (peak, estimate, held_bytes())]
    meter.settle(estimate=0)
    rounds = []
    for _ in range(args.rounds):
        rounds.append({})
        for name, plan in plans.items():
            if plan.offloaded_inputs:
                # Its buffers are made once in a run.
                seconds(network, batch, plan)
            rounds[-1][name] = seconds(network, batch, plan)
    print_table(
        ["Recomputed", "Peak, MiB", "Estimate", "On the host", "Time, to that of nothing", "Range"],
        ([name, *memory[name], *median_and_range([r[name] / r["nothing"] for r in rounds], ".2f")] for name in plans),
    )


if __name__ == "__main__":
    main()
