"""LoRA on a mixture of 128 experts: Plimsoll's forward against peft's, and what the base takes in 4 bits.

Memory is that of the tensors of a forward and a backward. For loading it is the process's own resident memory, sampled,
without the pages that are mapped from the model's files.

    python probes/expert_adapters.py
"""

import argparse
import json
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from measuring import print_table, run
from plimsoll.config.settings import Settings
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.lora.adapters import Lora

SHAPE = {"num_hidden_layers": 16, "hidden_size": 256, "moe_intermediate_size": 128, "vocab_size": 512}
SHAPE |= {"num_experts": 128, "num_experts_per_tok": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
RANK, TOKENS, REPEATS = 8, 512, 2
WAYS = ("peft", "Plimsoll", "Plimsoll, 4 bits")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLOCK = time.perf_counter if DEVICE.type == "cuda" else time.process_time


def resident() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.memory_allocated()
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def loaded(load: Callable[[], torch.nn.Module]) -> tuple[torch.nn.Module, int]:
    seen, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(resident())

    threading.Thread(target=watch).start()
    try:
        return load().train(), max(seen) - seen[0]
    finally:
        done.set()


def measure(name: str, load: Callable[[], torch.nn.Module], n_params: int) -> list[str]:
    model, loading = loaded(load)
    ids, seconds = torch.randint(512, (1, TOKENS), generator=torch.Generator().manual_seed(0)).to(DEVICE), []

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.get_device_module(DEVICE).synchronize()

    for _ in range(REPEATS):
        start = CLOCK()
        step()
        seconds.append(CLOCK() - start)
    with AllocationTracker() as tracker:
        step()
    adapters = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    return [name, f"{min(seconds):.2f}", f"{tracker.peak / 2**20:,.0f}", f"{(loading - adapters) / n_params:.2f}"]


def load(way: str, base: Blueprint) -> torch.nn.Module:
    lora = Lora.of(Settings(lora_rank=RANK, load_in_4bit="4 bits" in way), base.skeleton)
    if way != "peft":
        return replace(base, lora=lora).build_adapted(torch.float32, torch.float32, None, DEVICE)
    plain = AutoModelForCausalLM.from_pretrained(base.pretrained, device_map=DEVICE)
    return peft.get_peft_model(plain, peft.LoraConfig(**lora.layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        base = Blueprint.of_base(one[1], 0, trust_remote_code=False)
        print(json.dumps(measure(one[0], lambda: load(one[0], base), base.n_params)))
        return
    # Freed memory goes back to the system at once.
    environment = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "16384"}
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **SHAPE)).save_pretrained(folder)
        outputs = [run([sys.executable, __file__, "--one", way, folder], environment) for way in WAYS]
    rows = [json.loads(output.splitlines()[-1]) for output in outputs]
    print_table(["", "Seconds", "Step's peak, MiB", "Loading's peak, bytes a parameter"], rows)


if __name__ == "__main__":
    main()
