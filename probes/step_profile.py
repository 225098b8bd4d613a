"""Where the time of a warm step goes on a CPU, and how fast its matmuls run.

    python probes/step_profile.py alpaca.json --workload B

The workloads are those of against_trainer.py. The profiled step is the second.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

from plimsoll.memory.malloc import prefer_huge_pages

prefer_huge_pages()
import torch  # noqa: E402

import plimsoll  # noqa: E402
from against_trainer import BATCH_SIZE, STEPS, best_flops_per_second, prepare_model, prepare_rows  # noqa: E402
from measuring import print_table, use_test_support  # noqa: E402
from support.faults import on_step  # noqa: E402

use_test_support()
from support.runs import write_jsonl  # noqa: E402

VOCABULARY = 49_152
PRODUCTS = ("aten::mm", "aten::addmm_")


def part_of(event) -> str:
    is_as_wide_as_the_vocabulary = any(VOCABULARY in shape for shape in event.input_shapes)
    if event.key in PRODUCTS:
        return "The head's products" if is_as_wide_as_the_vocabulary else "The layers' products"
    if "attention" in event.key:
        return "Attention"
    if is_as_wide_as_the_vocabulary:
        return "The softmax, and the embedding's gradient"
    return "Norms, activations, the optimizer and the rest"


def product_flops(event) -> int:
    (rows, inner), (_, columns) = event.input_shapes[event.key == "aten::addmm_" :][:2]
    return 2 * rows * inner * columns * event.count


def report(events, wall: float) -> None:
    seconds, flops, best = Counter(), Counter(), best_flops_per_second()
    for event in events:
        seconds[part_of(event)] += event.self_cpu_time_total / 1e6
        flops[part_of(event)] += product_flops(event) if event.key in PRODUCTS else 0
    seconds["Python"] = wall - seconds.total()
    rows = [
        [part, f"{spent / wall:.0%}", f"{flops[part] / spent / best:.0%}" if flops[part] else ""]
        for part, spent in seconds.most_common()
    ]
    print_table(["", "Share of the step", "Rate, of the best square product's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("alpaca", type=Path)
    parser.add_argument("--workload", choices=STEPS, default="A")
    args, profile, times = parser.parse_args(), torch.profiler.profile(record_shapes=True), []

    def begin(step, _) -> None:
        if step.number == 2:
            profile.start()
            times.append(time.perf_counter())

    def end(step, _) -> None:
        if step.number == 2:
            wall = time.perf_counter() - times[0]
            profile.stop()
            report(profile.key_averages(group_by_input_shape=True), wall)

    with tempfile.TemporaryDirectory() as scratch, on_step("before", begin), on_step("updated", end):
        model = prepare_model(args.workload, Path(scratch, "model"))
        data = write_jsonl(Path(scratch, "rows.jsonl"), prepare_rows(args.alpaca, args.workload))
        places = {"out": Path(scratch, "run"), "cache_dir": Path(scratch, "cache")}
        plimsoll.train(model=model, data=data, batch_size=BATCH_SIZE, max_steps=2, **places)


if __name__ == "__main__":
    main()
