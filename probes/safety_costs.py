"""What the safety costs: the wait for the first step, the probe, the stall at a checkpoint, and a resume late in a run.

The model is a Llama of 4 layers and width 256 with a vocabulary of 49,152, on random ids. The late resume starts from a
checkpoint whose cursor and metrics were written as if it had taken that many steps.

    python probes/safety_costs.py
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from measuring import median_and_range, print_table, train
from plimsoll.store.catalogue import Manifest
from plimsoll.store.layout import MANIFEST
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog

RUN = {"layers": 4, "hidden": 256, "seq_len": 128, "batch_size": 4, "pack": True, "max_steps": 200_000}
LATE_STEP, ROWS = 100_000, 2_000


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
        return newest.manifest.model_copy(update={"step": step, "metrics": log.seal()})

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), seconds)
    print_table(["", "Seconds, median", "Range"], ([name, *median_and_range(s, ".2f")] for name, s in seconds.items()))


if __name__ == "__main__":
    main()
