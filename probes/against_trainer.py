"""Plimsoll with no tuning flags against other trainers, in turns, on the same tokens, on the CPU.

All train for one pass over the same rows: 32 samples a step, fused AdamW, fp32. The clock covers the steps, and not
loading, probing or saving. The workloads:

    A  a new Llama of 4 layers and width 256; 4 steps of Alpaca rows of up to 1,024 tokens, with the loss on the reply
    B  SmolLM2-135M; 2 such steps
    P  the model of A; 2 steps of the same text, packed into windows of 256
    Q  a new Qwen3.5 of 4 layers and width 128, with its real vocabulary; 1 step as in A
    G  the same of a Gemma 4

A peer is KIND:MICRO_BATCH, with the kinds of peer.py. The first round sweeps them all. The later ones keep the fastest.

    python probes/against_trainer.py alpaca.json --workload A
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from measuring import median_and_range, print_table, run, tokens_per_second, train

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
BATCH_SIZE, CEILING, WINDOW = 32, 1024, 256
STEPS = {"A": 4, "B": 2, "P": 2, "Q": 1, "G": 1}
_NARROW = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 2, "num_key_value_heads": 1}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 64}
_GEMMA = {"global_head_dim": 128, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 30.0}
SHAPES = {
    "llama": {"vocab_size": 49_152, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4},
    "qwen3_5_text": _NARROW | _DELTA_NET | {"head_dim": 64, "linear_value_head_dim": 64},
    "gemma4_text": _NARROW | _GEMMA | {"head_dim": 64},
}
MODEL_TYPES = {"A": "llama", "P": "llama", "Q": "qwen3_5_text", "G": "gemma4_text"}
PEERS = ["random:8", "random:1", "group_by_length:4", "batch_rebalance:2", "batch_rebalance:4", "trl:1", "trl:8"]
# What Plimsoll sets for itself under a limit: freed tensors go straight back to the kernel.
FRUGAL_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_TRIM_THRESHOLD_": "131072",
    "MALLOC_MMAP_MAX_": "1048576",
    "THP_MEM_ALLOC_ENABLE": "1",
}
OURS, MATMULS = "Plimsoll", "The matmuls alone"
Results = dict[str, list[dict]]


def prepare_model(workload: str, folder: Path) -> str:
    if workload == "B":
        return SMOLLM2
    kind = MODEL_TYPES[workload]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, num_hidden_layers=4, tie_word_embeddings=True, **SHAPES[kind])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return str(folder)


def prepare_rows(alpaca: Path, workload: str) -> list[dict]:
    tokenizer, rows = AutoTokenizer.from_pretrained(SMOLLM2), []
    for row in json.loads(alpaca.read_text()):
        prompt = tokenizer(f"{row['instruction']}\n{row['input']}\n").input_ids
        reply = [*tokenizer(row["output"]).input_ids, tokenizer.eos_token_id]
        rows.append({"input_ids": (prompt + reply)[:CEILING], "labels": ([-100] * len(prompt) + reply)[:CEILING]})
    if workload == "P":
        ids = [token for row in rows for token in row["input_ids"]]
        rows = [dict.fromkeys(("input_ids", "labels"), ids[at : at + WINDOW]) for at in range(0, len(ids), WINDOW)]
    return rows[: BATCH_SIZE * STEPS[workload]]


def flops_per_token(model: str, rows: list[dict]) -> float:
    """The least that any trainer must multiply: no padding, logits for targets only, and causal attention."""
    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).model.layers
    per_token = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
    lengths = [len(row["input_ids"]) for row in rows]
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    attention = config.num_hidden_layers * config.hidden_size * sum(length**2 for length in lengths)
    return 6 * (per_token * sum(lengths) + config.vocab_size * config.hidden_size * targets + attention) / sum(lengths)


def best_flops_per_second() -> float:
    rates = []
    for size in (512, 1024, 2048):
        left, right, out = torch.randn(3, size, size)
        for _ in range(10):
            started = time.perf_counter()
            torch.mm(left, right, out=out)
            rates.append(2 * size**3 / (time.perf_counter() - started))
    return max(rates)


@dataclass(frozen=True)
class Job:
    model: str
    rows: Path
    nproc: int | None

    def plimsoll(self, checkout: Path | None = None, **settings: object) -> dict:
        with tempfile.TemporaryDirectory() as scratch:
            job = {"model": self.model, "data": self.rows, "batch_size": BATCH_SIZE, "nproc": self.nproc}
            environment = {"PYTHONPATH": str(checkout / "src")} if checkout else None
            metrics = train(Path(scratch, "run"), environment, **job | settings)
        return {"speed": tokens_per_second(metrics), "peak": max(row["peak_bytes"] for row in metrics)}

    def peer(self, name: str, environment: dict[str, str] | None = None) -> dict:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [sys.executable, *([*torchrun, f"--nproc-per-node={self.nproc}"] if self.nproc else [])]
        script = Path(__file__).with_name("peer.py")
        printed = run([*launcher, script, self.model, self.rows, BATCH_SIZE, name], environment)
        return json.loads(next(line for line in printed.splitlines() if line.startswith('{"speed"')))


def compete(job: Job, flops: float, args: argparse.Namespace) -> Results:
    results: Results = defaultdict(list)

    def note(name: str, result: dict) -> dict:
        print(f"{name}: {result['speed']:.0f} tokens/s, {result['peak'] / 2**20:.0f} MiB", flush=True)
        results[name].append(result)
        return result

    peers = args.peers
    ours = [(OURS, None), *([(f"{OURS} of {args.baseline.name}", args.baseline.absolute())] if args.baseline else [])]
    for _ in range(args.rounds):
        for name, checkout in ours:
            note(name, job.plimsoll(checkout))
        # The second finds the machine's pages as the first has left them, so they take turns.
        ours.reverse()
        note(MATMULS, {"speed": best_flops_per_second() / flops, "peak": 0})
        for name in peers:
            note(name, job.peer(name))
        peers = sorted(peers, key=lambda name: -median(results[name], "speed"))[: args.finalists]
        if args.frugal:
            limit = note(f"{peers[0]}, frugal", job.peer(peers[0], FRUGAL_ALLOCATOR))["peak"]
            note(f"{OURS}, limited to that peak", job.plimsoll(memory_limit=limit))
    return results


def median(runs: list[dict], field: str) -> float:
    return statistics.median(each[field] for each in runs)


def table(results: Results) -> list[list[object]]:
    ours = median(results[OURS], "speed")
    return [
        [
            name,
            len(runs),
            *median_and_range([each["speed"] for each in runs]),
            f"{ours / median(runs, 'speed'):.2f}",
            f"{median(runs, 'peak') / 2**20:,.0f}" * (name != MATMULS),
        ]
        for name, runs in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("alpaca", type=Path, help="a JSON array with instruction, input and output")
    parser.add_argument("--workload", choices=STEPS, default="A")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nproc", type=int, help="ranks, for all")
    parser.add_argument("--peers", nargs="*", default=PEERS, metavar="PEER")
    parser.add_argument("--finalists", type=int, default=1, help="how many peers stay after the first round")
    parser.add_argument(
        "--frugal", action="store_true", help="also the fastest peer with a frugal allocator, and Plimsoll at its peak"
    )
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="also the Plimsoll of another commit")
    parser.add_argument("--json", type=Path, help="write every run's figures here, for chart.py")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(prepare_model(args.workload, Path(scratch, "model")), Path(scratch, "rows.jsonl"), args.nproc)
        rows = prepare_rows(args.alpaca, args.workload)
        job.rows.write_text("".join(json.dumps(row) + "\n" for row in rows))
        results = compete(job, flops_per_token(job.model, rows), args)
    print_table(["", "Rounds", "Tokens/s, median", "Range", "Plimsoll over it", "Peak, MiB"], table(results))
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
