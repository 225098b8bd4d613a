"""Everything that only a GPU can show, on one GPU, in a few minutes, with no network.

Each check runs in a process of its own and fails alone. One that lacks an extra or the hardware says so.
`--rehearse` runs the same code with a tiny model on a CPU, where the figures mean nothing.

    python probes/gpu.py
"""

import argparse
import json
import os
import random
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from measuring import print_table, read_metrics, run, tokens_per_second, train
from plimsoll.data.tokenizer import load_tokenizer
from plimsoll.engine.precision import choose_precision, has_bf16_hardware, has_fp8_hardware
from plimsoll.plan.gpus import find_gpu

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OUNCE = {"num_hidden_layers": 22, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
OUNCE |= {"intermediate_size": 1536, "vocab_size": 49_152}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 512,
}
STEPS = 8
# From step 3 on, something else holds most of the memory that the probe saw free for activations.
SQUEEZE = """
import json, sys, torch, plimsoll
from measuring import use_test_support
use_test_support()
from support.faults import injected, out_of_memory
settings, ballast = json.loads(sys.argv[1]), []

def squeeze():
    if not torch.cuda.is_available():
        out_of_memory()
    torch.cuda.empty_cache()
    activations = json.load(open(settings["out"] + "/probe.json"))["parts"]["activations"]
    size = max(0, torch.cuda.mem_get_info()[0] - activations // 8)
    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

with injected("forward", 3, squeeze):
    plimsoll.train(**settings)
"""


class Checks:
    def __init__(self, scratch: Path, shape: dict, longest: int, batch_size: int) -> None:
        self.scratch, self.batch_size, self.precision = scratch, batch_size, choose_precision("auto", DEVICE)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(LlamaConfig(tie_word_embeddings=True, **shape))
        model.save_pretrained(scratch / "model")
        load_tokenizer("bytes").save_pretrained(scratch / "model")
        self.parameters, generator = model.num_parameters(), random.Random(0)
        for name, shortest in (("ragged", longest // 16), ("full", longest)):
            lengths = (generator.randint(shortest, longest) for _ in range(batch_size * STEPS))
            rows = (generator.choices(range(shape["vocab_size"]), k=length) for length in lengths)
            (scratch / f"{name}.jsonl").write_text(
                "".join(json.dumps({"input_ids": r, "labels": r}) + "\n" for r in rows)
            )
        self.settings = {
            "model": scratch / "model",
            "data": scratch / "ragged.jsonl",
            "batch_size": batch_size,
            "keep": 1,
        }
        self.reference: list[dict] = []

    def default(self) -> str:
        self.reference = train(self.scratch / "default", **self.settings)
        return f"{self.precision}: {self.describe(self.reference)}"

    def fp16(self) -> str:
        if DEVICE.type == "cuda" and not has_bf16_hardware(DEVICE):
            return "it is the default here"
        return self.compare(train(self.scratch / "fp16", precision="fp16", **self.settings))

    def estimate_over_peak(self) -> str:
        metrics = train(self.scratch / "full", **self.settings | {"data": self.scratch / "full.jsonl", "max_steps": 3})
        estimate = json.loads((self.scratch / "full" / "probe.json").read_text())["estimate_bytes"]
        return f"{estimate / max(row['peak_bytes'] for row in metrics):.4f}"

    def recovery_from_an_oom(self) -> str:
        out = self.scratch / "squeezed"
        settings = json.dumps(self.settings | {"out": out, "cache_dir": self.scratch / "cache"}, default=str)
        # As a rank, so that it trains in the process that holds the ballast.
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        run([*launcher, "--no-python", sys.executable, "-c", SQUEEZE, settings], {"PYTHONPATH": path})
        retries = sum(row["oom_retries"] for row in read_metrics(out))
        assert retries, "no OOM came"
        return f"{retries} retries; {self.compare(read_metrics(out))}"

    def trainer(self) -> str:
        data, script = self.settings["data"], Path(__file__).with_name("peer.py")
        command = [sys.executable, script, self.settings["model"], data, "random", 8, self.batch_size]
        speed = json.loads(run([*command, "--precision", self.precision]).splitlines()[-1])["speed"]
        ratio = tokens_per_second(self.reference) / speed
        return f"{speed:,.0f} tokens/s at micro-batch 8; Plimsoll is {ratio:.2f} times that"

    def fp8(self) -> str:
        if not (has_fp8_hardware(DEVICE) and find_spec("torchao")):
            return "not run: it needs Ada or later, and the fp8 extra"
        return self.compare(train(self.scratch / "fp8", precision="fp8", **self.settings), tolerance=5e-2)

    def compiled(self) -> str:
        return self.compare(train(self.scratch / "compiled", torch_compile=True, **self.settings))

    def compare(self, metrics: list[dict], tolerance: float = 1e-2) -> str:
        pairs = list(zip(metrics, self.reference, strict=True))
        worst = max(abs(ours["loss"] / its["loss"] - 1) for ours, its in pairs)
        assert worst < tolerance and all(ours["batch_sha"] == its["batch_sha"] for ours, its in pairs), (
            f"off by {worst:.0e}"
        )
        return f"{self.describe(metrics)}; losses within {worst:.0e} of the default's"

    def describe(self, metrics: list[dict]) -> str:
        speed = tokens_per_second(metrics)
        gpu = find_gpu(torch.cuda.get_device_name()) if DEVICE.type == "cuda" else None
        share = f", {6 * self.parameters * speed / gpu.peak_flops:.0%} utilisation by 6ND" if gpu else ""
        return f"{speed:,.0f} tokens/s{share}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["default", "fp16", "estimate_over_peak", "recovery_from_an_oom", "trainer", "fp8", "compiled"]
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--skip", nargs="+", choices=names[1:], default=[])
    args = parser.parse_args()
    if DEVICE.type == "cpu" and not args.rehearse:
        parser.error("there is no GPU; --rehearse runs the checks on the CPU")
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    }
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(Path(scratch), *((TINY, 64, 8) if args.rehearse else (OUNCE, 1024, 64)))
        for name in (each for each in names if each not in args.skip):
            try:
                result = getattr(checks, name)()
            except (SystemExit, AssertionError, ValueError) as failure:
                print(failure, file=sys.stderr)
                result = "FAILED"
            rows.append((name.replace("_", " "), result))
            print(*rows[-1], sep=": ", flush=True)
    print_table([torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", "Result"], rows)
    return any(result == "FAILED" for _, result in rows)


if __name__ == "__main__":
    sys.exit(main())
