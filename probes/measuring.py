"""What the probes share: each measurement runs in a process of its own, so that none warms or fragments another."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path


def run(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    finished = subprocess.run(words, capture_output=True, text=True, env=os.environ | dict(environment or {}))
    if finished.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{finished.stdout}{finished.stderr}")
    return finished.stdout


def train(out: Path, environment: Mapping[str, str] | None = None, **settings: object) -> list[dict]:
    """Run `plimsoll train`, and give its metrics."""
    config = out.with_name(f"{out.name}.json")
    config.write_text(json.dumps(settings | {"out": out, "cache_dir": out.parent / "cache"}, default=str))
    run([sys.executable, "-m", "plimsoll", "train", "--config", config], environment)
    return read_metrics(out)


def read_metrics(out: Path) -> list[dict]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def write_jsonl(path: Path | str, rows: Iterable[dict]) -> Path:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def alpaca_pairs(path: Path, longest_reply: int, earlier_rounds: int = 0) -> list[dict]:
    """Of the rows whose reply has at most so many characters. The rejected reply is that of the next row."""
    rows = [row for row in json.loads(path.read_text()) if len(row["output"]) <= longest_reply]
    rounds = [(f"{row['instruction']}\n{row['input']}\n", row["output"]) for row in rows]
    pairs = []
    for number in range(0, len(rounds) - earlier_rounds - 1, earlier_rounds + 2):
        *earlier, (prompt, reply), (_, other) = rounds[number : number + earlier_rounds + 2]
        history = "".join(f"{asked}{answer}\n\n" for asked, answer in earlier)
        pairs.append({"prompt": history + prompt, "chosen": reply, "rejected": other})
    return pairs


def tokens_per_second(metrics: Sequence[dict]) -> float:
    return sum(row["tokens"] for row in metrics) / sum(row["seconds"] for row in metrics)


def median_and_range(values: Sequence[float], style: str = ",.0f") -> list[str]:
    return [f"{statistics.median(values):{style}}", f"{min(values):{style}}-{max(values):{style}}"]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, under a line that says where it was measured."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"\n{len(os.sched_getaffinity(0))} cores of {processor}; {libraries}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def use_test_support() -> None:
    """Make `support` importable: the loopback Hub and the injected faults are the tests' own."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
