"""A fine-tune on the compiled path, with an OOM and a resume on the way, against an unbroken one that is not compiled.

python probes/compiled_run.py alpaca.json --steps 8
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import load_file

from measuring import print_table, read_metrics, run, train

TESTS = Path(__file__).parents[1] / "tests"
# One start. In step 2, if it has that, the first backward runs out of memory when it has one block left to do.
START = """
import json, sys, plimsoll
from support.counting import counting_steps
from support.faults import injected
with injected("backward", 2), counting_steps() as steps:
    plimsoll.train(**json.loads(sys.argv[1]))
print(json.dumps([vars(step) for step in steps]))
"""


def compiled_in_two_starts(out: Path, stop: int, settings: dict, environment: dict[str, str]) -> list[dict]:
    """What was counted in each step."""
    counts = []
    for limit in ({"stop_after_steps": stop}, {}):
        given = settings | limit | {"out": out, "cache_dir": out.parent / "cache", "torch_compile": True}
        printed = run([sys.executable, "-c", START, json.dumps(given, default=str)], environment)
        assert "compiled (blocks, loss, clipping)" in printed, printed
        counts += json.loads(printed.splitlines()[-1])
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, help="default: an epoch")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    settings = {"model": args.model, "data": args.data, "max_steps": args.steps, "precision": args.precision}
    # Side by side, on a core each.
    environment = {"PYTHONPATH": str(TESTS), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        outs = Path(scratch, "compiled"), Path(scratch, "plain")
        unbroken = pool.submit(train, outs[1], environment, torch_compile=False, **settings)
        counts = compiled_in_two_starts(outs[0], 3, settings, environment)
        ours, plain = read_metrics(outs[0]), unbroken.result()
        weights, expected = (load_file(out / "final" / "model.safetensors") for out in outs)
    pairs = list(zip(ours, plain, strict=True))
    rows = [
        [
            "Steps, and those with the same samples",
            f"{len(ours)}, {sum(a['batch_sha'] == b['batch_sha'] for a, b in pairs)}",
        ],
        ["OOMs", sum(row["oom_retries"] for row in ours)],
        ["Loss, first and last", f"{ours[0]['loss']:.4f}, {ours[-1]['loss']:.4f}"],
        *(
            [f"{key}, off by at most", f"{max(abs(a[key] / b[key] - 1) for a, b in pairs):.0e}"]
            for key in ("loss", "grad_norm")
        ),
        [
            "A final weight, off by at most",
            f"{max((weights[name] - expected[name]).abs().max() for name in expected):.0e}",
        ],
        ["Graphs compiled in the steps", sum(step["new_graphs"] for step in counts)],
        ["Reads from the device in a step, at most", max(step["reads"] for step in counts)],
    ]
    print_table(["Compiled, against plain", ""], rows)


if __name__ == "__main__":
    main()
