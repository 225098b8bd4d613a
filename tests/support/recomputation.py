"""Each kind of recomputation against none. `python -m support.recomputation cuda` compares them on a GPU."""

import sys
from dataclasses import replace

import torch

from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.pinned import host_empty
from plimsoll.model.network import Kernel, KernelSet, Network, most_recomputation
from plimsoll.objectives.balancing import balanced
from plimsoll.objectives.base import CausalLm
from support.models import tiny_model

NONE = Recomputation()
TILE = 11


def network_of(model, dtype=torch.float32, accumulates=True, compiled=False):
    network = Network(model, balanced(CausalLm(), model, 0.1).score).train()
    if network.routers.mixtures:
        objective = network._loss.__self__
        objective._slopes = torch.linspace(-1, 1, len(objective._slopes))
    for parameter in trained(network):
        parameter.grad = torch.zeros_like(parameter)
    kernels = KernelSet.fastest(model, model.device, dtype, accumulates, compiled)
    network.use(replace(kernels, members=kernels.members - {Kernel.COMPILED_LOSS}), dtype)
    return network


def trained(network):
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def forward(network, plan, lengths=(17, 9), dtype=torch.float32):
    batch = collate(synthetic_samples(lengths, 200), "flat" if Kernel.FLAT_ATTENTION in network.kernels else "pad")
    network.configure(plan, 16)
    torch.manual_seed(0)
    with torch.autocast(network.model.device.type, dtype, enabled=dtype != torch.float32):
        return network(batch.to(network.model.device))


def outcome(network, plan, **options):
    """The objective's sums, and all gradients end to end."""
    network.zero_grad(set_to_none=False)
    loss, sums = forward(network, plan, **options)
    loss.backward()
    return sums, torch.cat([parameter.grad.flatten() for parameter in trained(network)])


def plans(network, tiles=True):
    """All that it can do, and a mix in which the blocks differ."""
    most = most_recomputation(network.model, TILE)
    most = most if tiles else most.model_copy(update={"tile_tokens": None})
    mix = most.model_copy(update={"blocks": most.blocks - 1, "offloaded_inputs": most.blocks // 2})
    return [most, mix, Recomputation(cheap_parts=True)]


def assert_all_agree(network, tolerance=1e-5, tiles=True, **options):
    expected = outcome(network, NONE, **options)
    for plan in plans(network, tiles):
        for ours, plain in zip(outcome(network, plan, **options), expected, strict=True):
            assert (ours - plain).norm() <= tolerance * plain.norm(), plan


if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    assert host_empty([3], torch.float32, device).is_pinned() == (device.type == "cuda")
    network = network_of(tiny_model(hidden_size=256, num_hidden_layers=4).to(device))
    assert_all_agree(network, tolerance=1e-3)
    # Copies that take long enough for a missing wait to show.
    assert_all_agree(network, tolerance=1e-3, tiles=False, lengths=(256,) * (256 if device.type == "cuda" else 1))
