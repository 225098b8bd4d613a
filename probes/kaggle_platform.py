"""What a Kaggle session really offers. A measurement that fails is reported, and the others go on.

    plimsoll kaggle render script probes/kaggle_platform.py --hub-repo YOU/probe -- --hub-repo YOU/probe

Give it a repo of its own: it trains a small run there, and removes it again.
With no GPU it measures the CPU, with a tiny model.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import distributed
from torch.nn.attention import SDPBackend, sdpa_kernel

from measuring import print_table, run, tokens_per_second, train
from plimsoll.config.units import format_size
from plimsoll.errors import PlimsollError
from plimsoll.hub.repo import Repo
from plimsoll.kaggle import bootstrap
from plimsoll.storage.files import FileEntry
from plimsoll.store.remote import HubStore

GPUS = torch.cuda.device_count()
MODEL = {"preset": "ounce100m", "seq_len": 1024} if GPUS else {"preset": "tiny", "seq_len": 64}
CANDIDATES = [{}, {"attn": "eager"}, {"micro_batch": 4}, {"grad_ckpt": True}, {"torch_compile": True}]
SOURCES = ["HuggingFaceFW/fineweb-edu", "HuggingFaceTB/smollm-corpus"]

Findings = Iterator[tuple[str, object]]


def seconds(work: Callable[[], object], times: int = 1) -> float:
    def now() -> float:
        if GPUS:
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    for _ in range(times):
        work()
    return (now() - start) / times


def rate(n_bytes: int, work: Callable[[], object], times: int = 1) -> str:
    return f"{format_size(n_bytes / seconds(work, times))}/s"


def precision(args: argparse.Namespace) -> Findings:
    for index in range(GPUS):
        card = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{card.name}, capability {card.major}.{card.minor}, {format_size(card.total_memory)}"
    yield "Native bf16", bool(GPUS) and torch.cuda.is_bf16_supported(including_emulation=False)
    device, size = ("cuda", 4096) if GPUS else ("cpu", 256)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        matrix.mm(matrix)
        flops = 2 * size**3 / seconds(lambda matrix=matrix: matrix.mm(matrix), times=5)
        kernels = [backend.name for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)]
        usable = [name for name in kernels if attends(name, matrix[:128, :64].reshape(1, 1, 128, 64))]
        yield str(dtype), f"{flops / 1e12:.3g} TFLOP/s; attention: {', '.join(usable) or 'MATH only'}"


def attends(backend: str, heads: torch.Tensor) -> bool:
    try:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    except RuntimeError:
        return False
    return True


def all_reduce(args: argparse.Namespace) -> Findings:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = run([*torchrun, f"--nproc-per-node={GPUS or 2}", __file__, args.megabytes])
    yield f"All-reduce of {args.megabytes} MiB", output.splitlines()[-1]


def all_reduce_on_this_rank(megabytes: int) -> None:
    rank = int(os.environ["RANK"])
    if GPUS:
        torch.cuda.set_device(rank)
    distributed.init_process_group("nccl" if GPUS else "gloo")
    gradient = torch.zeros(megabytes << 18, device="cuda" if GPUS else "cpu")
    distributed.all_reduce(gradient)
    measured = rate(megabytes << 20, lambda: distributed.all_reduce(gradient), times=10)
    distributed.destroy_process_group()
    if rank == 0:
        print(measured)


def disks(args: argparse.Namespace) -> Findings:
    content = os.urandom(args.megabytes << 20)
    folders = [bootstrap.KAGGLE / "working", bootstrap.KAGGLE / "temp", Path(tempfile.gettempdir()), Path("/dev/shm")]
    for folder in filter(Path.is_dir, folders):
        with tempfile.TemporaryFile(dir=folder) as file:
            written = rate(len(content), lambda file=file: (file.write(content), file.flush(), os.fsync(file)))
        yield f"Disk {folder}", f"{format_size(shutil.disk_usage(folder).free)} free, writes {written}"


def credentials(args: argparse.Namespace) -> Findings:
    """Where a token is, and never what it is. $HF_TOKEN is left out, because the bootstrap sets it."""
    for place, token in list(bootstrap.tokens(None))[1:]:
        yield f"Token in {place}", bool(token)
    mounts = (
        path for depth in ("*", "*/*/*") for path in bootstrap.KAGGLE.glob(f"input/{depth}/{bootstrap.TOKEN_FILE}")
    )
    yield "Token files", ", ".join(map(str, mounts)) or "none"


def sources(args: argparse.Namespace) -> Findings:
    for name in args.sources:
        repo = Repo(name, "dataset", patience=30)
        try:
            head = repo.head()
            path, file = max(repo.files(head).items(), key=lambda item: item[1].size)
            size = min(file.size, args.megabytes << 20)
            yield f"Ingest from {name}", rate(size, lambda: repo.read_range(path, head, 0, size))  # noqa: B023
        except PlimsollError as error:
            yield f"Ingest from {name}", error.cause


def hub(args: argparse.Namespace) -> Findings:
    store = HubStore(args.hub_repo, patience=120)
    store.repo.ensure_writable()
    (path := args.scratch / "noise.safetensors").write_bytes(os.urandom(args.megabytes << 20))
    entry = FileEntry.of(path)
    try:
        yield "Push", rate(entry.size, lambda: store.repo.commit("Measure a push", {path.name: path}))
        yield "Verification by download", rate(entry.size, lambda: store.repo.check(path.name, "main", entry))
    finally:
        store.destroy([path.name], [entry.sha256], "Remove the measurement")


def settings(args: argparse.Namespace) -> dict[str, object]:
    generator, data = random.Random(0), args.scratch / "ids.jsonl"
    rows = ({"input_ids": generator.choices(range(256), k=MODEL["seq_len"])} for _ in range(512))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return MODEL | {"data": data, "batch_size": 32, "max_steps": 8}


def speeds(args: argparse.Namespace) -> Findings:
    for number, candidate in enumerate(args.candidates):
        try:
            # The first steps warm the kernels up, or compile them.
            steps = train(args.scratch / f"speed-{number}", **settings(args) | candidate)[3:]
            result = f"{tokens_per_second(steps):,.0f} tokens/s, peak {format_size(steps[-1]['peak_bytes'])}"
        except SystemExit as error:
            result = failure(error)
        shutil.rmtree(args.scratch / f"speed-{number}", ignore_errors=True)
        yield f"Training with {json.dumps(candidate)}", result


def cold_resume(args: argparse.Namespace) -> Findings:
    store = HubStore(args.hub_repo, patience=120)
    before = store.repo.at_head(store.repo.files)
    if store.catalogue().holds_a_run:
        sys.exit(f"{args.hub_repo} holds a run already. Give the probe a repo of its own.")
    unbroken = train(args.scratch / "unbroken", **settings(args))
    try:
        train(args.scratch / "stopped", **settings(args), hub_repo=args.hub_repo, stop_after_steps=4)
        start = time.perf_counter()
        resumed = train(args.scratch / "resumed", **settings(args), hub_repo=args.hub_repo)
        overhead = time.perf_counter() - start - sum(row["seconds"] for row in resumed[4:])
    finally:
        ours = {path: file for path, file in store.repo.at_head(store.repo.files).items() if path not in before}
        store.destroy(ours, [file.sha256 for file in ours.values() if file.sha256], "Remove the probe's run")
    pairs = list(zip(unbroken, resumed, strict=True))
    yield "Cold resume: the same samples", all(one["batch_sha"] == other["batch_sha"] for one, other in pairs)
    yield "Cold resume: largest change of loss", f"{max(abs(one['loss'] - other['loss']) for one, other in pairs):.1e}"
    yield "Cold resume: time besides steps", f"{overhead:.0f} s"


def failure(error: BaseException) -> str:
    return "failed: " + " ".join(str(error).split())[-200:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hub-repo", required=True)
    parser.add_argument("--megabytes", type=int, default=256, help="Of each transfer that is timed.")
    parser.add_argument("--sources", nargs="*", default=SOURCES, help="Data sets on the Hub.")
    default = CANDIDATES if GPUS else CANDIDATES[:2]
    parser.add_argument("--candidates", nargs="*", type=json.loads, default=default, help="Settings, each in JSON.")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=bootstrap.scratch_disk()) as scratch:
        args.scratch = Path(scratch)
        for measure in (precision, all_reduce, disks, credentials, sources, hub, speeds, cold_resume):
            print(f"Measuring {measure.__name__}", flush=True)
            try:
                rows.extend(measure(args))
            except (Exception, SystemExit) as error:
                rows.append((measure.__name__, failure(error)))
    print_table(["What", "Found"], rows)


if __name__ == "__main__":
    all_reduce_on_this_rank(int(sys.argv[1])) if "RANK" in os.environ else main()
