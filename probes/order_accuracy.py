"""The estimates over the real peak, for each measure of the order of cost, on a small Llama and 2,048 tokens.

One estimate is that of `plimsoll plan`, from arithmetic and fake tensors, and the other the probe's, from trials. A CPU
stands in for a card: its figures are resident memory, less what the libraries hold and what has been offloaded.

    python probes/order_accuracy.py
"""

import argparse
import itertools
import json
import os
import tempfile
from contextlib import chdir, nullcontext
from pathlib import Path
from unittest import mock

import torch

from measuring import print_table, run, use_test_support

use_test_support()
from plimsoll.memory import pinned  # noqa: E402
from plimsoll.memory.execution import Execution  # noqa: E402
from plimsoll.memory.meter import CpuMeter  # noqa: E402
from plimsoll.training import job  # noqa: E402
from plimsoll.training.probe.estimate import Estimate  # noqa: E402
from plimsoll.training.probe.shapes import BatchShape  # noqa: E402
from support.executions import only  # noqa: E402
from support.processes import torchrun  # noqa: E402
from support.runs import TINY, id_rows, read_json, train, write_jsonl  # noqa: E402

LENGTH, BLOCKS = 2048, 6
MODEL = {"layers": BLOCKS, "hidden": 512, "heads": 8, "kv_heads": 2, "ffn": 1792}
ALL = {"cheap_parts": True, "blocks": BLOCKS}
TILES = ALL | {"tile_tokens": 256}
FSDP = {"engine": "fsdp"}
# The ranks, the placement and the recomputation.
MEASURES = {
    "None": (1, {}, {}),
    "The optimizer sharded": (2, FSDP | {"keeps_weights": True}, {}),
    "Cheap parts recomputed": (1, {}, {"cheap_parts": True}),
    "Half of the blocks": (1, {}, ALL | {"blocks": BLOCKS // 2}),
    "All blocks": (1, {}, ALL),
    "Tiles": (1, {}, TILES),
    "Block inputs on the host": (1, {}, TILES | {"offloaded_inputs": BLOCKS}),
    "Gradients and weights sharded": (2, FSDP, {}),
    "The optimizer on the host": (1, {"offload": True}, {}),
    "Sharded, and on the host": (2, FSDP | {"offload": True}, {}),
}


class Card(CpuMeter):
    is_apart_from_host = True

    def __init__(self) -> None:
        self._libraries = 0
        super().__init__(2**33, ranks_on_node=1)
        self.release(thoroughly=True)
        self._libraries = self.used()

    def used(self) -> int:
        return super().used() - self._libraries - pinned.held_bytes()

    def peak(self) -> int:
        return super().peak() - self._libraries - pinned.held_bytes()


def multiply_large_matrices() -> None:
    """The BLAS keeps buffers whose size goes by the largest that it has seen."""
    sizes = (LENGTH, MODEL["hidden"], MODEL["ffn"])
    for rows, inner, columns in itertools.permutations(sizes):
        torch.ones(rows, inner) @ torch.ones(inner, columns)
        torch.ones(inner, rows).T @ torch.ones(inner, columns)
        torch.ones(rows, inner) @ torch.ones(columns, inner).T


def measure(name: str) -> list[str]:
    ranks, placement, recomputation = MEASURES[name]
    run = {"batch_size": ranks, "max_steps": 2, "seq_len": LENGTH}
    card = nullcontext() if torch.cuda.is_available() else mock.patch.object(job, "open_meter", lambda *_: Card())
    with only(placement, recomputation), card, mock.patch.object(job, "fitted", wraps=job.fitted) as fitted:
        # So that the libraries have loaded all that they will.
        train(f"{name}, tiny", data="short.jsonl", **TINY | run)
        multiply_large_matrices()
        peak = train(name, data="long.jsonl", **MODEL | run)[-1]["peak_bytes"]
    probe, order = read_json(f"{name}/probe.json"), fitted.call_args.args[1]
    planned = Estimate(order).need(Execution(**probe), BatchShape(1, LENGTH)).total
    return [name, str(ranks), f"{peak / 2**20:,.0f}", f"{planned / peak:.3f}", f"{probe['estimate_bytes'] / peak:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MEASURES), metavar="MEASURE")
    names = parser.parse_args().names
    if "RANK" in os.environ:
        Path(f"row-{os.environ['RANK']}.json").write_text(json.dumps(list(map(measure, names))))
        return
    rows, script = [], Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_jsonl("short.jsonl", id_rows([300] * 4))
        write_jsonl("long.jsonl", id_rows([LENGTH] * 4, masked=lambda _: 0))
        for ranks in (1, 2):
            if some := [name for name in names if MEASURES[name][0] == ranks]:
                run(torchrun(ranks, script, *some), {"PLIMSOLL_CACHE": scratch})
                rows += read_json("row-0.json")
    rows.sort(key=lambda row: names.index(row[0]))
    print_table(["Measure", "Ranks", "Peak, MiB", "`plan` / peak", "Probe / peak"], rows)


if __name__ == "__main__":
    main()
