"""One run under abuse: kills, signals, OOMs, a full or wiped disk, damaged files, a failing Hub, other machines.

The same command is started again and again against the tests' Hub on loopback, with faults drawn from the seed. The
drill fails if a start hangs or ends with a status that its faults do not explain, if a signal costs a step, if the
Hub ever loses a verified checkpoint, or if the finished run differs from an unbroken one. Only faults that did strike
are counted.

    python probes/drill.py --faults 100 --seed 0
"""

import argparse
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path
from pydoc_data.topics import topics
from subprocess import PIPE, Popen, call

from measuring import print_table, use_test_support

use_test_support()
from support import hub as faulty  # noqa: E402
from support.processes import PLIMSOLL, TIMEOUT, for_tests, with_fault  # noqa: E402
from support.runs import assert_matches, flags, metrics, settings_for, tensors, train, write_jsonl  # noqa: E402
from support.stores import REPO, hub_pointer  # noqa: E402

STEPS_PER_START = 6
RUN = {"data": "lines.jsonl", "pack": False, "micro_tokens": 100, "val_frac": 0.1, "val_every": 5}
RUN |= {"schedule": "constant", "warmup_frac": 0, "lr": 1e-3, "max_steps": 10_000}
MACHINES = [("auto", 2), ("fsdp", 2), ("fsdp", 3), ("zero1", 2), ("zero2", 2), ("zero3", 2), ("auto", 1), ("ddp", 3)]
# What a rank does, and in which phase of a step.
IN_A_RANK = {
    "OOM in forward": ("forward", "out_of_memory"),
    "OOM in backward": ("backward", "out_of_memory"),
    "OOM in the optimizer": ("optimizer", "out_of_memory"),
    "rank killed": ("backward", "lambda: signal.raise_signal(signal.SIGKILL)"),
    "disk full": ("forward", "fill_the_disk"),
}
# Sent to the whole job, whose output goes through a pipe. They end its reader at once.
SIGNALS = {"Ctrl-C through a pipe": signal.SIGINT, "hang-up": signal.SIGHUP, "SIGTERM": signal.SIGTERM}
IN_A_RANK |= {
    name: ("forward", f"lambda: (os.killpg(int(os.environ['JOB']), {number:d}), time.sleep(0.5))")
    for name, number in SIGNALS.items()
}
MAY_END_A_START = {"disk full": 4}
AT_THE_HUB = {
    "Hub answers 500": faulty.refuse(500),
    "Hub answers 429": faulty.refuse(429, Retry_After=1),
    "Hub drops the connection": faulty.drop,
    "Hub acts, then drops": faulty.land_then(faulty.drop),
    "Hub corrupts bytes": faulty.corrupt,
}


class Drill:
    def __init__(self, hub: faulty.Hub, seed: int) -> None:
        self.hub, self.random = hub, random.Random(seed)
        self.struck: Counter[str] = Counter()
        self.machine, self.starts, self.safe_step = MACHINES[0], 0, 0

    def start(self) -> None:
        self.starts, before = self.starts + 1, self.struck.copy()
        if self.safe_step:
            self.between_starts()
        for name in self.random.sample(sorted(AT_THE_HUB), 2):
            self.plan_at_the_hub(name)
        names = self.random.sample(sorted(IN_A_RANK.keys() - SIGNALS.keys()), 2)
        steps = {name: self.resume_step() + self.random.randint(2, STEPS_PER_START - 1) for name in names}
        if self.starts % 2:
            # In a step of its own: a rank that dies in that one cannot save it.
            free = {self.resume_step() + number for number in range(3, STEPS_PER_START)} - set(steps.values())
            steps[sorted(SIGNALS)[self.starts // 2 % len(SIGNALS)]] = max(free)
        planned = ", ".join(self.plan_in_a_rank(name, step) for name, step in steps.items())
        status = self.launch(with_fault(".", f"several({planned})"), stop_after_steps=STEPS_PER_START)
        struck = [name for name in steps if Path(self.marker(name)).exists()]
        self.struck.update(struck)
        assert status == 0 or status in map(MAY_END_A_START.get, struck), Path("last.log").read_text()
        self.hub.heal()
        self.require_nothing_lost()
        for name in SIGNALS.keys() & struck if status == 0 else ():
            assert self.safe_step == steps[name], f"{name} in step {steps[name]} left step {self.safe_step} on the Hub"
        print(f"{self.machine}: {', '.join(self.struck - before)}; status {status}, step {self.safe_step}", flush=True)

    def finish(self) -> int:
        """A few more steps, in peace."""
        steps = self.resume_step() + STEPS_PER_START + 1
        assert self.launch(os.environ, max_steps=steps) == 0, Path("last.log").read_text()
        assert hub_pointer(self.hub)["step"] == steps
        return steps

    def launch(self, environment: dict, **settings: object) -> int:
        engine, nproc = self.machine
        settings = {"engine": engine, "nproc": nproc, "hub_repo": REPO, "push_every_steps": 2, **settings}
        command = [*PLIMSOLL, "train", *flags(settings_for("run", **RUN | settings))]
        with Path("last.log").open("w") as log, Popen(["cat"], stdin=PIPE, stdout=log, process_group=0) as reader:
            options = {"env": for_tests(environment) | {"JOB": str(reader.pid)}, "process_group": reader.pid}
            return call(command, stdout=reader.stdin, stderr=reader.stdin, timeout=TIMEOUT, **options)

    def between_starts(self) -> None:
        machine = self.random.choice(MACHINES)
        self.struck["other engine or ranks"] += machine != self.machine
        self.machine = machine
        self.random.choice([self.wipe_the_disk, self.damage_a_file, self.damage_the_hub])()

    def wipe_the_disk(self) -> None:
        shutil.rmtree("run")
        self.struck["disk wiped"] += 1

    def damage_a_file(self) -> None:
        files = [Path("run/latest.json"), *sorted(Path("run/checkpoints").glob("step-*/*"))]
        path = self.random.choice(files)
        path.write_bytes(path.read_bytes()[: -self.random.randint(2, 50)])
        self.struck["local file damaged"] += 1

    def damage_the_hub(self) -> None:
        """Its newest checkpoint, with no copy on the disk, so that the run has to go back to the one before."""
        pointer = hub_pointer(self.hub)
        if pointer["previous"]:
            self.hub.repo(REPO).flip_a_byte(f"{pointer['path']}/model-000.safetensors")
            self.safe_step = pointer["previous"]["step"]
            self.struck["Hub's copy damaged"] += 1
        self.wipe_the_disk()

    def plan_at_the_hub(self, name: str) -> None:
        routes = ("put",) if "corrupts" in name else ("commit", "put", "resolve", "tree", "info", "purge")
        after = len(self.hub.requests) + self.random.randrange(60)

        def strike(request, serve):
            self.struck[name] += 1
            return AT_THE_HUB[name](request, serve)

        self.hub.fail(lambda request: request.number >= after and request.route in routes, strike)

    def plan_in_a_rank(self, name: str, step: int) -> str:
        phase, action = IN_A_RANK[name]
        rank = 0 if name == "disk full" else self.random.randrange(self.machine[1])
        return f"injected({phase!r}, {step}, {action}, on_rank={rank}, marker={self.marker(name)!r})"

    def marker(self, name: str) -> str:
        return f"struck-{self.starts}-{name}"

    def resume_step(self) -> int:
        try:
            return max(self.safe_step, json.loads(Path("run/latest.json").read_text())["step"])
        except (OSError, ValueError):
            return self.safe_step

    def require_nothing_lost(self) -> None:
        if self.safe_step or "latest.json" in self.hub.repo(REPO).tree():
            step = hub_pointer(self.hub)["step"]
            assert step >= self.safe_step, f"the Hub went back from step {self.safe_step} to {step}"
            self.safe_step = step


def write_lines() -> None:
    """Real text, so that the model learns, and a lost step or optimizer state would show."""
    lines = [line.strip()[:40] for line in topics["specialnames"].splitlines() if len(line.strip()) > 3]
    write_jsonl(RUN["data"], [{"text": line} for line in lines[:200]])


def compare_with_an_unbroken_run(steps: int) -> str:
    rows, unbroken = metrics("run"), train("unbroken", **RUN | {"max_steps": steps})
    assert_matches(rows, unbroken, tolerance=1e-4)
    loss = max(abs(ours["loss"] / its["loss"] - 1) for ours, its in zip(rows, unbroken, strict=True))
    final = tensors("run/final")
    weight = max((final[name] - its).abs().max().item() for name, its in tensors("unbroken/final").items())
    assert weight < RUN["lr"] / 10, f"a final weight is off by {weight:.0e}"
    return (
        f"The loss went from {rows[0]['loss']:.2f} to {rows[-1]['loss']:.2f}. Each loss is within {loss:.0e} of the "
        f"unbroken run's, and each final weight within {weight:.0e}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), faulty.Hub() as hub:
        os.environ |= hub.environment() | {"HF_HOME": scratch, "PLIMSOLL_CACHE": scratch, "CUDA_VISIBLE_DEVICES": ""}
        write_lines()
        drill = Drill(hub, args.seed)
        while drill.struck.total() < args.faults:
            drill.start()
        steps = drill.finish()
        comparison = compare_with_an_unbroken_run(steps)
    print_table(["Fault", "Times"], [*sorted((+drill.struck).items()), ("All", drill.struck.total())])
    minutes = (time.monotonic() - started) / 60
    print(f"\n{steps} steps in {drill.starts + 1} starts and {minutes:.0f} min.")
    print(comparison)


if __name__ == "__main__":
    main()
