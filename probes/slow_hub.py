"""What pushing to a slow Hub costs the steps: the same run without a repo and with one, in turns.

The Hub is the tests' stand-in on loopback, in this process, and is slowed to a home connection's latency and rate.

    python probes/slow_hub.py
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from measuring import median_and_range, print_table, train, use_test_support

use_test_support()
from support.hub import Hub  # noqa: E402

MODEL = {"preset": "tiny", "seq_len": 256, "batch_size": 32}


def throttled(latency: float, bytes_per_second: float):
    def delay(request, serve):
        reply = serve()
        time.sleep(latency + (len(request.body) + len(reply if isinstance(reply, bytes) else b"")) / bytes_per_second)
        return reply

    return delay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--latency", type=float, default=0.1, help="seconds added to every request")
    parser.add_argument("--rate", type=float, default=2e6, help="bytes per second")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    seconds: dict[str, list[float]] = {"No Hub": [], "Slow Hub": []}
    pushes = []
    with Hub() as hub, tempfile.TemporaryDirectory() as scratch:
        hub.fail(lambda _: True, throttled(args.latency, args.rate), times=None)
        os.environ |= hub.environment() | {"HF_HOME": scratch}
        for turn in range(args.rounds):
            for name, repo in (("No Hub", None), ("Slow Hub", f"owner/run-{turn}")):
                out = Path(scratch, f"{name}-{turn}")
                metrics = train(out, hub_repo=repo, max_steps=args.steps, save_every_steps=5, **MODEL)
                seconds[name].append(statistics.mean(row["seconds"] for row in metrics))
            events = [json.loads(line)["event"] for line in (out / "events.jsonl").read_text().splitlines()]
            pushes.append(f"{events.count('push')} of {events.count('checkpoint')}")
    plain = statistics.median(seconds["No Hub"])
    print_table(
        ["", "Seconds per step, median", "Range", "Ratio"],
        ([name, *median_and_range(s, ".3f"), f"{statistics.median(s) / plain:.3f}"] for name, s in seconds.items()),
    )
    print(f"\nSaves that were pushed: {', '.join(pushes)}. The others were overtaken while they waited.")


if __name__ == "__main__":
    main()
