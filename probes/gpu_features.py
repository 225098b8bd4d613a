"""Every feature once, on a small model, for `gpu.py`. It runs under torchrun, and prints a line of JSON for each."""

import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import MistralConfig

import plimsoll
from measuring import read_metrics, use_test_support
from plimsoll.engine.precision import has_bf16_hardware, has_fp8_hardware
from workloads import DEVICE, Shape, Workload, make_rows, write_model

use_test_support()
from support.attention import check_all  # noqa: E402
from support.faults import out_of_memory, rank, watching  # noqa: E402
from support.models import save_model  # noqa: E402
from support.overflowing import save_overflowing  # noqa: E402
from support.runs import read_json, without_reports, write_jsonl  # noqa: E402

STEPS = 6
# An odd vocabulary, which the loss has to align.
SMALL = Workload(Shape(3, 256, 4, 2, 704, 8191), goal="")
SMALL = SMALL if DEVICE == "cuda" else replace(SMALL.shrunk(), shape=Shape(3, 64, 4, 2, 128, 513))
PLAIN = {"precision": "fp32", "attn": "eager", "batching": "pad"}
# Sinks with a window; a cap; heads of 256 beside heads of 512, and shared keys; values of another width.
UNUSUAL_ATTENTION = {
    "gpt_oss": {},
    "gemma2": {},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "vocab_size_per_layer_input": SMALL.shape.vocabulary},
    "glm4_moe_lite": {"qk_rope_head_dim": 16},
}
# In the card's own precision, which the mixers' kernels and grouped matmuls need.
OTHER_LAYERS = {
    "qwen3_5_text": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "granitemoehybrid": {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_chunk_size": 64},
    "lfm2": {},
    "qwen3_moe": {},
}


def write_inputs(folder: Path) -> None:
    config = SMALL.shape.config
    write_model(config, folder / "small")
    write_model(
        MistralConfig(**config.to_diff_dict() | {"model_type": "mistral"}, sliding_window=24), folder / "window"
    )
    for family, sizes in (UNUSUAL_ATTENTION | OTHER_LAYERS).items():
        save_model(folder / family, family, vocab_size=config.vocab_size, **sizes)
    save_overflowing(folder / "overflowing", "residual", vocab_size=config.vocab_size)
    write_jsonl(folder / "rows.jsonl", make_rows(SMALL, STEPS))
    write_jsonl(folder / "full.jsonl", make_rows(replace(SMALL, window=SMALL.longest), STEPS))


def train(out: str, **settings: object) -> list[dict]:
    """Fails if the run had to go without one of its kernels."""
    left_out, logger, handler = [], logging.getLogger("plimsoll"), logging.Handler()
    handler.emit = lambda record: left_out.extend([record.getMessage()] * record.msg.startswith("Going on without"))
    logger.addHandler(handler)
    job = {"model": "small", "data": "rows.jsonl", "batch_size": SMALL.batch_size, "lr": 1e-3, "torch_compile": False}
    try:
        plimsoll.train(out=out, **job | settings)
    finally:
        logger.removeHandler(handler)
    assert not left_out, " ".join(left_out)
    return read_metrics(Path(out))


def compare(metrics: list[dict], tolerance: float = 2e-2, **of_the_plain_run: object) -> str:
    name = "-".join(["plain", *map(str, of_the_plain_run.values())])
    pairs = list(zip(metrics, train(name, **PLAIN | of_the_plain_run), strict=True))
    worst = max(abs(ours[key] / its[key] - 1) for ours, its in pairs for key in ("loss", "grad_norm"))
    assert all(ours["batch_sha"] == its["batch_sha"] for ours, its in pairs), "it trained on other samples"
    assert worst < tolerance, f"it is {worst:.0e} off the plain fp32 run"
    return f"within {worst:.0e} of the plain fp32 run"


def as_plain(name: str, shared: dict | None = None, tolerance: float = 2e-2, **settings: object) -> str:
    """`shared` is what changes the run itself, so the plain one has it too."""
    return compare(train(name, **(shared or {}) | settings), tolerance, **shared or {})


@contextmanager
def shortage_in_step_3() -> Iterator[None]:
    """In the middle of the first rank's backward, its allocator really has no more to give, until the retry."""
    struck = []

    def squeeze(moment) -> None:
        if DEVICE == "cuda" and struck and moment.micro_batch != struck[0]:
            torch.cuda.set_per_process_memory_fraction(1.0)
        elif not struck and (moment.phase, moment.step, rank()) == ("backward", 3, 0):
            struck.append(moment.micro_batch)
            if DEVICE == "cpu":
                out_of_memory()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(1e-6)
            # The cache may still hold enough for the rest of this backward.
            torch.empty(1 << 30, device="cuda")

    try:
        with watching(squeeze):
            yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)


def oom_and_resume(name: str, **settings: object) -> str:
    with shortage_in_step_3():
        train(name, stop_after_steps=4, **settings)
    metrics = train(name, **settings)
    assert metrics[2]["oom_retries"], "no OOM came"
    return compare(metrics)


def waits_in_a_step(name: str) -> str:
    def listen(moment) -> None:
        torch.cuda.set_sync_debug_mode("warn" if moment.step == 3 else "default")

    with warnings.catch_warnings(record=True) as caught, watching(listen):
        warnings.simplefilter("always")
        train(name)
    places = [
        f"{Path(each.filename).name}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    ]
    assert len(places) == 1, f"it waits at {places}"
    return f"once, at {places[0]}"


def estimate_over_peak(name: str) -> str:
    peak = max(row["peak_bytes"] for row in train(name, data="full.jsonl", memory_limit="8GiB"))
    return f"{read_json(f'{name}/probe.json')['estimate_bytes'] / peak:.3f}"


def features() -> Iterator[tuple[str, Callable[[str], str], str | None]]:
    """Each with what it lacks here, if anything."""
    device, lora = torch.device(DEVICE), {"lora_rank": 8}

    def lacking(*packages: str) -> str | None:
        return " and ".join(package for package in packages if not find_spec(package)) or None

    yield "fp32", partial(as_plain, precision="fp32"), None
    yield "fp16", partial(as_plain, precision="fp16"), None
    overflowing = {"model": "overflowing", "lr": 1e-5}
    yield "fp16, on a Gemma 3 that overflows it", partial(as_plain, shared=overflowing, precision="fp16"), None
    has_bf16 = DEVICE == "cpu" or has_bf16_hardware(device)
    yield "bf16", partial(as_plain, precision="bf16"), None if has_bf16 else "Ampere or later"
    yield "padded, with recomputation", partial(as_plain, batching="pad", grad_ckpt=True), None
    yield "a sliding window", partial(as_plain, shared={"model": "window"}), None
    yield "every kind of attention", lambda _: check_all(DEVICE), None
    for family in UNUSUAL_ATTENTION:
        # Their weights are large, and a router's choice or a further step would amplify rounding.
        shared = {"model": family, "max_steps": 1}
        yield f"the attention of {family}", partial(as_plain, shared=shared, precision="fp32"), None
    for family in OTHER_LAYERS:
        shared = {"model": family, "max_steps": 1}
        yield f"the mixers or experts of {family}", partial(as_plain, shared=shared, tolerance=0.1), None
    yield "an OOM and a resume", oom_and_resume, None
    yield "compiled, with an OOM and a resume", partial(oom_and_resume, torch_compile=True), None
    yield "waits for the device in a step", waits_in_a_step, None if DEVICE == "cuda" else "a GPU"
    yield "memory estimate over peak", estimate_over_peak, None
    yield "LoRA", partial(as_plain, shared=lora), lacking("peft")
    yield "QLoRA", partial(as_plain, shared=lora | {"load_in_4bit": True}), lacking("peft", "bitsandbytes")
    yield "Muon", partial(as_plain, shared={"optim": "muon"}), None
    yield "8-bit AdamW", partial(as_plain, tolerance=0.1, optim="adamw_8bit"), lacking("bitsandbytes")
    no_fp8 = lacking("torchao") if has_fp8_hardware(device) else "Ada or later"
    yield "FP8", partial(as_plain, tolerance=0.1, precision="fp8"), no_fp8
    for engine, offload in (("zero1", False), ("zero2", False), ("zero3", False), ("zero3", True)):
        name = engine + ", offloaded" * offload
        yield name, partial(as_plain, engine=engine, offload=offload), lacking("deepspeed", "accelerate")


def main(folder: str) -> None:
    os.chdir(folder)
    without_reports().start()
    for number, (name, check, lacks) in enumerate(features()):
        try:
            result = f"not run: it needs {lacks}" if lacks else check(f"feature-{number}")
        except Exception as error:
            traceback.print_exc()
            result = f"FAILED: {' '.join(str(error).split())[:200]}"
        if rank() == 0:
            print(f"\n{json.dumps({'feature': name, 'result': result})}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
