"""Check Plimsoll on your GPU, with no network, and get a table to paste into a report.

First every feature runs once, on two GPUs if there are two. Then, on one GPU, Plimsoll with no tuning flags is timed
beside the best of several settings of the transformers Trainer, of the Trainer with Liger, and of unsloth, where those
are installed. It stops after --minutes, and the table says what it did not reach.

    python probes/gpu.py
    python probes/gpu.py --no-features --workloads lora-8b qlora-8b --minutes 30

`--rehearse` runs the same code with tiny models on a CPU, where the speeds mean nothing.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

import plimsoll
from against_trainer import flops_per_token
from gpu_features import write_inputs
from measuring import print_table, read_metrics, tokens_per_second
from plimsoll.engine.precision import choose_precision
from plimsoll.plan.gpus import find_gpu
from workloads import DEVICE, WORKLOADS, Workload, make_rows, write_model

HERE = Path(__file__).absolute().parent
WARM_STEPS, TIMED_STEPS = 2, 4
# Three epochs of Alpaca. Plimsoll decides by a run's length whether to compile, and is ended once it has been timed.
RUN_STEPS = 4875
PEERS = {"Trainer": None, "Trainer with Liger": "liger_kernel", "unsloth": "unsloth"}
OUT_OF_TIME = "not reached"


@dataclass
class Runner:
    folder: Path
    deadline: float
    has_failed: bool = False

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def run(self, words: list[object], gpus: int = 1, until: Callable[[], bool] = bool) -> tuple[int | None, str]:
        """What Python printed with these arguments, and its status, which is `None` if it was ended from here."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:gpus]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(visible), "HF_HUB_OFFLINE": "1"}
        with tempfile.NamedTemporaryFile(dir=self.folder) as log:
            command = [sys.executable, *map(str, words)]
            child = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=self.folder)
            try:
                while (status := child.poll()) is None and not (self.is_out_of_time or until()):
                    time.sleep(0.2)
            finally:
                if child.poll() is None:
                    end_with_children(child)
            return status, Path(log.name).read_text(errors="replace")

    def failure(self, printed: str) -> str:
        print(printed[-4000:], file=sys.stderr)
        self.has_failed = True
        return "FAILED"


def end_with_children(process: psutil.Process) -> None:
    """All are gone, and the GPU is free, before the next measurement begins."""
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=10)


def records(printed: str, key: str) -> list[dict]:
    return [json.loads(line) for line in printed.splitlines() if line.startswith(f'{{"{key}"')]


def check_features(runner: Runner, ranks: int) -> list[list[str]]:
    write_inputs(runner.folder)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    status, printed = runner.run([*torchrun, HERE / "gpu_features.py", runner.folder], ranks)
    rows = [[each["feature"], each["result"]] for each in records(printed, "feature")]
    if status or any(result.startswith("FAILED") for _, result in rows):
        runner.failure(printed)
    return rows if status == 0 else [*rows, ["The rest", "FAILED" if status else OUT_OF_TIME]]


def time_plimsoll(runner: Runner, workload: Workload, model: Path, rows: Path) -> tuple[float | None, str]:
    """Tokens per second, and how they were reached or why there are none."""
    out = rows.with_suffix("")
    words = ["-m", "plimsoll", "train", "--model", model, "--data", rows, "--out", out, "--keep", 1]
    words += ["--batch-size", workload.batch_size, "--max-steps", RUN_STEPS, *adapter_flags(workload)]
    lines, wanted = out / "metrics.jsonl", WARM_STEPS + TIMED_STEPS
    status, printed = runner.run(words, until=lambda: lines.exists() and lines.read_text().count("\n") > wanted)
    if status in (plimsoll.DoesNotFitError.exit_status, plimsoll.CheckpointError.exit_status):
        return None, "refused: no room in memory or on the disk"
    if status is not None:
        return None, runner.failure(printed)
    if not lines.exists() or lines.read_text().count("\n") <= wanted:
        return None, OUT_OF_TIME
    notes = [line.removeprefix("warning: ") for line in printed.splitlines() if "Going on without" in line]
    runner.has_failed |= bool(notes)
    speed = tokens_per_second(read_metrics(out)[WARM_STEPS:wanted])
    return speed, " ".join(["compiled" if "compiled (" in printed else "not compiled", *notes])


def time_peer(runner: Runner, package: str | None, workload: Workload, model: Path, rows: Path, ours: float) -> str:
    if package and not find_spec(package):
        return "not installed"
    whole = workload.batch_size
    settings = [f"random:{whole}", f"group_by_length:{whole // 2}", f"group_by_length:{whole // 4}"]
    if not workload.window:
        settings += [f"batch_rebalance:{whole // 2}", *[f"flat:{whole}"] * bool(find_spec("flash_attn"))]
    words = [HERE / "peer.py", model, rows, whole, *settings, "--warm-steps", WARM_STEPS, *adapter_flags(workload)]
    words += ["--precision", choose_precision("auto", torch.device(DEVICE)), *(["--with", package] if package else [])]
    status, printed = runner.run(words)
    if status is None:
        return OUT_OF_TIME
    if not (results := records(printed, "speed")):
        return f"did not run: {printed.strip().splitlines()[-1][:80]}"
    best = max(results, key=lambda each: each["speed"])
    return f"{best['speed']:,.0f} ({best['setting']}): **{ours / best['speed']:.2f}x**"


def adapter_flags(workload: Workload) -> list[object]:
    return ["--lora-rank", workload.lora_rank, *["--load-in-4bit"] * workload.four_bit] if workload.lora_rank else []


def compete(runner: Runner, name: str, workload: Workload) -> list[str]:
    """The cells of Plimsoll, of its share of the GPU's peak, and of each peer."""
    needed = ["peft"] * bool(workload.lora_rank) + ["bitsandbytes"] * workload.four_bit
    if missing := [package for package in needed if not find_spec(package)]:
        return [f"not run: it needs {' and '.join(missing)}"]
    model = runner.folder / "model-{layers}-{hidden}".format(**vars(workload.shape))
    if not model.exists():
        for earlier in runner.folder.glob("model-*"):
            shutil.rmtree(earlier)
        write_model(workload.shape.config, model)
    rows, path = make_rows(workload, WARM_STEPS + TIMED_STEPS), runner.folder / f"{name.replace('.', '')}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    speed, how = time_plimsoll(runner, workload, model, path)
    if speed is None:
        return [how]
    # Frozen weights need no gradient, which is a third of the matmuls.
    flops = speed * flops_per_token(str(model), rows) * (2 / 3 if workload.lora_rank else 1)
    gpu = find_gpu(torch.cuda.get_device_name()) if DEVICE == "cuda" else None
    peers = [time_peer(runner, package, workload, model, path, speed) for package in PEERS.values()]
    return [f"{speed:,.0f} ({how})", f"{flops / gpu.peak_flops:.0%}" if gpu else "", *peers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="when to stop; default: 10")
    parser.add_argument("--features", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="default: all, in order"
    )
    parser.add_argument("--scratch", help="where the models are written; the largest takes 16 GB")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if (DEVICE == "cpu") != args.rehearse:
        parser.error("--rehearse is for a CPU" if args.rehearse else "there is no GPU; --rehearse runs on the CPU")
    device, ranks = ("CPU", 2) if args.rehearse else (torch.cuda.get_device_name(), min(2, torch.cuda.device_count()))
    features, speeds = [], []
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        runner = Runner(Path(scratch).absolute(), time.monotonic() + 60 * args.minutes)
        if args.features:
            print("Running every feature once.", flush=True)
            features = check_features(runner, ranks)
        for name in args.workloads:
            workload = WORKLOADS[name].shrunk() if args.rehearse else WORKLOADS[name]
            cells = [OUT_OF_TIME] if runner.is_out_of_time else compete(runner, name, workload)
            print(f"{name}: {cells[0]}", flush=True)
            speeds.append([name, *cells, *[""] * (2 + len(PEERS) - len(cells)), workload.goal])
    if features:
        print_table([f"{ranks} x {device}", "Result"], features)
    if speeds:
        print_table([f"Tokens/s on one {device}", "Plimsoll", "Of the peak", *PEERS, "Goal"], speeds)
    if late := [name for name, *cells in speeds if OUT_OF_TIME in cells]:
        print(f"\nFor the rest: python probes/gpu.py --no-features --minutes 60 --workloads {' '.join(late)}")
    return runner.has_failed


if __name__ == "__main__":
    sys.exit(main())
