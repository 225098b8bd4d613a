"""What a step asks of a GPU, counted on a CPU for SmolLM2-135M's shape in bf16. It is a proxy, and times nothing.

A block's figures are for its forward and backward: the difference between a model of two blocks and one of one. Its
kernels are the operators that are called, but for views, and each node that Inductor's scheduler has left after fusing.
Its bytes are what those read and write for one more token. Graphs and reads are counted over an epoch of a real run,
on two blocks of an eighth of that width, since most CPUs only emulate bf16.

    python probes/kernel_counts.py alpaca.json
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._inductor import config as inductor
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from transformers import AutoModelForCausalLM, LlamaConfig

import plimsoll
from measuring import print_table, read_metrics, use_test_support
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.objectives.base import CausalLm

use_test_support()
from support.counting import Operators, counting_steps  # noqa: E402

SHAPE = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
TOKENS = (192, 384)
TUNED = KernelSet(
    "sdpa", frozenset({Kernel.FUSED_LOSS, Kernel.FLAT_ATTENTION, Kernel.FUSED_LAYERS, Kernel.ACCUMULATION})
)
KERNEL_SETS = {
    "The model's own forward": KernelSet("sdpa"),
    "Plimsoll, not compiled": TUNED,
    "Plimsoll, compiled": TUNED.adding(Kernel.COMPILED_BLOCKS),
}


@dataclass
class Generated:
    """Inductor calls this with the nodes of each graph."""

    kernels: int = 0
    n_bytes: int = 0

    def __call__(self, nodes: list) -> list:
        own = [node for node in nodes if not isinstance(node, ExternKernelSchedulerNode | NopKernelSchedulerNode)]
        self.kernels += len(own)
        self.n_bytes += sum(node.get_read_write_buffers_sizes() for node in own)
        return nodes


def count_block(kernels: KernelSet, tokens: int) -> tuple[int, int, int]:
    """Kernels, the matmuls among them, and the bytes that are moved outside matmuls and attention."""
    config = LlamaConfig(num_hidden_layers=2, vocab_size=64, **SHAPE)
    network, generated = Network(AutoModelForCausalLM.from_config(config), CausalLm().loss).train(), Generated()
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    network.use(kernels, torch.bfloat16)
    batch = collate(synthetic_samples([tokens], 64), "flat")

    def run(blocks: int) -> Operators:
        config.num_hidden_layers = blocks
        with Operators() as operators:
            with torch.autocast("cpu", torch.bfloat16):
                loss = network(batch, 1.0)
            loss.backward()
        return operators

    with inductor.patch(_post_fusion_custom_pass=generated, force_disable_caches=True):
        run(2)
        two, one = run(2), run(1)
    assert bool(generated.kernels) == bool(kernels.compiled)
    kernels, n_bytes = two.kernels - one.kernels, two.other_bytes - one.other_bytes
    return kernels + generated.kernels, two.matmuls - one.matmuls, n_bytes + generated.n_bytes


def block_rows() -> list[list[object]]:
    rows = []
    for name, kernels in KERNEL_SETS.items():
        (kernels, matmuls, fewer), (_, _, more) = (count_block(kernels, tokens) for tokens in TOKENS)
        rows.append([name, kernels, matmuls, f"{(more - fewer) / (TOKENS[1] - TOKENS[0]) / 1000:.1f}"])
    return rows


def run_rows(alpaca: Path) -> list[list[object]]:
    geometry = {"layers": 2, "hidden": 72, "heads": 9, "kv_heads": 3, "ffn": 192, "tokenizer": "bytes"}
    with tempfile.TemporaryDirectory() as scratch, counting_steps() as steps:
        settings = {"data": alpaca, "epochs": 1, "seq_len": 512, "precision": "bf16"}
        plimsoll.train(out=Path(scratch, "run"), torch_compile=True, **geometry, **settings)
        sizes = {row["tokens"] for row in read_metrics(Path(scratch, "run"))}
    return [
        ["Steps, and their different sizes", f"{len(steps)}, {len(sizes)}"],
        ["Graphs compiled from step 1 on", sum(step.new_graphs for step in steps)],
        # The last step's count has those of its save.
        ["Reads from the device in a step, at most", max(step.reads for step in steps[:-1])],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("alpaca", type=Path, nargs="?", help="without it, only the block is counted")
    args = parser.parse_args()
    print_table(["A block", "Kernels", "Matmuls among them", "Other kB a token"], block_rows())
    if args.alpaca:
        print_table(["An epoch, compiled", ""], run_rows(args.alpaca))


if __name__ == "__main__":
    main()
