"""What the safety costs: the wait for the first step, the probe, the stall at a checkpoint, and a resume late in a run.

The model is a Llama of 4 layers and width 256 with a vocabulary of 49,152, on random ids. The late resume starts from a
checkpoint whose cursor and metrics were written as if it had taken that many steps.

With --many it instead times the stores' own work for a save and a push, beside the usual number of kept checkpoints and
beside ten times as many, in turns. These checkpoints hold no model, and the Hub is the tests' stand-in on loopback.

    python probes/safety_costs.py [--many]
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measuring import median_and_range, print_table, train, use_test_support
from plimsoll.hub.repo import by_lfs, without_progress_bars
from plimsoll.store.catalogue import Manifest, Verified
from plimsoll.store.layout import MANIFEST
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog
from plimsoll.store.remote import HubStore
from plimsoll.store.retention import Retention

use_test_support()
from support.hub import Hub  # noqa: E402
from support.stores import commit, log_step  # noqa: E402

RUN = {"layers": 4, "hidden": 256, "seq_len": 128, "batch_size": 4, "pack": True, "max_steps": 200_000}
LATE_STEP, ROWS = 100_000, 2_000
KEPT_HERE, KEPT_ON_HUB, TURNS = 200, 50, 21


def write_rows(path: Path, count: int) -> Path:
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            print(json.dumps({"input_ids": generator.choices(range(49_152), k=512)}), file=file)
    return path


def seconds_to_first_step(out: Path, **settings: object) -> float:
    """From the command to the trainer's `start` event, which comes once the probe is over and the state is loaded."""
    started = time.time()
    train(out, **RUN | settings)
    events = [json.loads(line) for line in (out / "events.jsonl").read_text().splitlines()]
    return [event["time"] for event in events if event["event"] == "start"][-1] - started


def age(out: Path, step: int) -> None:
    store, log = LocalStore(out), MetricsLog(out)
    newest, row = store.newest(), json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    (out / "metrics.jsonl").write_text("".join(json.dumps(row | {"step": n + 1}) + "\n" for n in range(step)))

    def write(folder: Path) -> Manifest:
        shutil.copytree(newest.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(MANIFEST))
        cursor = json.loads((folder / "cursor.json").read_text())
        (folder / "cursor.json").write_text(json.dumps(cursor | {"step": step, "samples_consumed": 4 * step}))
        return newest.manifest.model_copy(update={"step": step, "metrics": log.seal(), "files": {}})

    store.commit(write)


def measure(scratch: Path, seconds: dict[str, list[float]]) -> None:
    small, large = write_rows(scratch / "small.jsonl", ROWS), write_rows(scratch / "large.jsonl", 10 * ROWS)
    early, late = scratch / "early", scratch / "late"
    seconds["A first start, up to step 1"].append(seconds_to_first_step(early, data=small, stop_after_steps=10))
    seconds["The probe's part of that"].append(json.loads((early / "probe.json").read_text())["seconds"])
    seconds["A resume at step 10"].append(seconds_to_first_step(early, data=small, stop_after_steps=1))
    # A step's time begins where the one before it ended, so a save's stall is in the next step's.
    metrics = train(late, data=large, stop_after_steps=41, save_every_steps=10, **RUN)
    quiet = statistics.median(row["seconds"] for row in metrics[1:10])
    seconds["A step"].append(quiet)
    seconds["What a save adds to the next step"].append(statistics.mean(r["seconds"] for r in metrics[10::10]) - quiet)
    seconds["What it adds in all, as it shares the cores"].append(
        (sum(r["seconds"] for r in metrics[10:40]) - 30 * quiet) / 3
    )
    age(late, LATE_STEP)
    name = f"A resume at step {LATE_STEP:,}, on ten times the data"
    seconds[name].append(seconds_to_first_step(late, data=large, stop_after_steps=1))


class Archive:
    """A run with `count` checkpoints. If they are `milestones`, each further save prunes the one before it."""

    def __init__(self, root: Path, count: int, milestones: bool) -> None:
        self.store, self.step = LocalStore(Path(tempfile.mkdtemp(dir=root))), 0
        self.log, self.retention = MetricsLog(self.store.root), Retention(1 if milestones else 10 * count)
        self.name = f"{count:,} milestones, with a pruning" if milestones else f"{count:,} under --keep"
        self.first = [self.save(milestones) for _ in range(count)]

    def save(self, milestone: bool = False) -> Verified:
        self.step += 1
        log_step(self.store.root, self.step)
        checkpoint = commit(self.store, self.step, metrics=self.log.seal(), milestone=milestone)
        self.store.prune(checkpoint, self.retention)
        return checkpoint

    def connect(self, name: str) -> None:
        self.remote = HubStore(name, patience=0)
        self.remote.repo.ensure_writable()
        self.remote.take_over()
        self.push(self.first[-1], self.first[:-1])

    def push(self, checkpoint: Verified, earlier: list[Verified]) -> None:
        proof = self.remote.push(checkpoint, self.store.root, checkpoint.manifest.generation, {}, earlier)
        self.remote.prune(proof, self.retention)


def measure_many(scratch: Path) -> None:
    here, there = (
        [Archive(scratch, count, milestones) for milestones in (False, True) for count in (usual, 10 * usual)]
        for usual in (KEPT_HERE, KEPT_ON_HUB)
    )
    milliseconds: dict[str, list[float]] = defaultdict(list)
    own_work: dict[str, list[float]] = defaultdict(list)
    requests: dict[str, int] = {}
    with Hub() as hub, hub.in_use(scratch), by_lfs():
        for number, archive in enumerate(there):
            archive.connect(f"owner/run-{number}")

        def timed(name: str, work: Callable[[], object]) -> None:
            started, busy, before = time.perf_counter(), time.thread_time(), len(hub.requests)
            work()
            milliseconds[name].append(1000 * (time.perf_counter() - started))
            own_work[name].append(1000 * (time.thread_time() - busy))
            requests[name] = len(hub.requests) - before

        for _ in range(TURNS):
            for archive in here:
                timed(f"A save beside {archive.name}", archive.save)
            for archive in there:
                timed(f"A push beside {archive.name}", partial(archive.push, archive.save(), []))
    print_table(
        ["", "Milliseconds, median", "Range", "Of which on the CPU, without the stand-in", "Requests"],
        (
            [name, *median_and_range(each, ".1f"), f"{statistics.median(own_work[name]):.1f}", requests[name]]
            for name, each in milliseconds.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--many", action="store_true", help="saves and pushes beside many kept checkpoints")
    args = parser.parse_args()
    if args.many:
        with tempfile.TemporaryDirectory() as scratch, without_progress_bars():
            measure_many(Path(scratch))
        return
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), seconds)
    print_table(["", "Seconds, median", "Range"], ([name, *median_and_range(s, ".2f")] for name, s in seconds.items()))


if __name__ == "__main__":
    main()
