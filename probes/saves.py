"""What one save costs the first of two ranks, on a CPU: `python probes/saves.py [OTHER_CHECKOUT/src]`.

With another checkout's source, that is measured beside this one.
"""

import json
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from unittest import mock

from measuring import print_table, run

LAYERS = (4, 16)
MODEL = {"hidden": 384, "heads": 6, "ffn": 1024, "tokenizer": "bytes", "seq_len": 16, "batch_size": 2}
# The limit makes freed memory go back to the system, so that peaks are exact.
RUN = {"max_steps": 2, "stop_after_steps": 1, "micro_tokens": 32, "memory_limit": "6GiB", "resume": "never"}
MIB = 1 << 20


def moved() -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, Path("/proc/self/io").read_text().splitlines())}


def on_each_rank(scratch: Path) -> None:
    import plimsoll
    from plimsoll.memory.meter import CpuMeter
    from plimsoll.training.checkpointer import Checkpointer
    from plimsoll.training.recording import TrialRecorder

    save, rows = Checkpointer.save, {}

    def both_ways(self, engine, state):
        for snapshot in ("no", "yes"):
            engine.meter.release(thoroughly=True)
            engine.meter.reset_peak()
            held, before, started = engine.meter.used(), moved(), time.process_time()
            save(self, engine, state, in_background=snapshot == "yes")
            if self._in_flight is not None:
                self._in_flight.result()
            costs = [engine.meter.peak() - held, *(moved()[name] - before[name] for name in ("wchar:", "rchar:"))]
            if engine.ranks.is_lead:
                sizes = [f"{each / MIB:,.0f}" for each in (self.newest.manifest.size, *costs)]
                rows[f"{engine.spec.name} {layers} {snapshot}"] = [*sizes, f"{time.process_time() - started:.1f}"]

    with (
        mock.patch.object(Checkpointer, "save", both_ways),
        mock.patch.object(CpuMeter, "host_has_room", return_value=True),
        # A forward pass, whose memory and traffic are those of a validation.
        mock.patch.object(TrialRecorder, "record", return_value=None),
    ):
        for engine, layers in product(("zero3", "ddp"), LAYERS):
            places = {"out": scratch / "run", "data": scratch / "rows.jsonl", "cache_dir": scratch / "cache"}
            plimsoll.train(engine=engine, layers=layers, **places | MODEL | RUN)
    if os.environ["RANK"] == "0":
        (scratch / "rows.json").write_text(json.dumps(rows))


def measure(source: Path) -> dict[str, list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows.jsonl").write_text(f"{json.dumps({'text': 'some words here'})}\n" * 8)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        environment = {"PYTHONPATH": str(source), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        run([*torchrun, "--nproc-per-node=2", __file__, scratch], environment)
        return json.loads(Path(scratch, "rows.json").read_text())


def main() -> None:
    sources = {"this": Path(__file__).parents[1] / "src"} | ({"other": Path(sys.argv[1])} if sys.argv[1:] else {})
    results = {label: measure(source.absolute()) for label, source in sources.items()}
    print_table(
        ["Engine", "Layers", "Snapshot", "Source", "Checkpoint, MiB", "Peak", "Written", "Read", "CPU seconds"],
        [[*name.split(), label, *results[label][name]] for name in results["this"] for label in results],
    )


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1])) if "RANK" in os.environ else main()
