"""Timed runs of another trainer, for `against_trainer.py` and `gpu.py`. It prints a line of JSON for each setting.

A setting is KIND:MICRO_BATCH. KIND is `trl` for TRL's SFTTrainer, `loop` for a plain PyTorch loop, `flat` for the
transformers Trainer without padding, which needs flash-attn, or one of the Trainer's sampling strategies. If no setting
fits, a smaller micro-batch is tried, and then activation checkpointing.
"""

import argparse
import gc
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

if "unsloth" in sys.argv:
    # It has to patch transformers before that is imported.
    from unsloth import FastLanguageModel

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def tick(self, *_, **__) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        self.ticks.append(time.monotonic())

    on_train_begin = on_step_end = tick


class Counting:
    """A collator that notes the real tokens of each micro-batch, in whatever order a sampler gives the rows."""

    def __init__(self, collator) -> None:
        self.collator, self.tokens = collator, []

    def __call__(self, rows: list[dict]):
        self.tokens.append(sum(len(row["input_ids"]) for row in rows))
        return self.collator(rows)


def load_model(args):
    half = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[args.precision]
    if args.package == "unsloth":
        options = {"load_in_4bit": args.load_in_4bit, "full_finetuning": not args.lora_rank}
        model, _ = FastLanguageModel.from_pretrained(args.model, max_seq_length=1024, **options)
        if not args.lora_rank:
            return model
        return FastLanguageModel.get_peft_model(model, r=args.lora_rank, use_gradient_checkpointing=False)
    if not args.lora_rank:
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    from peft import LoraConfig, get_peft_model

    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": half}
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)} if args.load_in_4bit else {}
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=half, device_map=DEVICE, **options)
    return get_peft_model(base, LoraConfig(r=args.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"))


def plain_loop(model, rows, collator, micro_batch: int, args, stopwatch: Stopwatch) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    stopwatch.tick()
    for step in range(0, len(rows), args.batch_size):
        for start in range(step, step + args.batch_size, micro_batch):
            batch = collator(rows[start : start + micro_batch])
            (model(batch["input_ids"], labels=batch["labels"]).loss * micro_batch / args.batch_size).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.tick()


def make_trainer(model, rows, collator: Counting, setting: str, args, out: str) -> Trainer:
    kind, micro_batch, *recomputing = setting.split(":")
    options = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": int(micro_batch),
        "gradient_accumulation_steps": args.batch_size // int(micro_batch) // int(os.environ.get("WORLD_SIZE", 1)),
        "gradient_checkpointing": bool(recomputing),
        "use_liger_kernel": args.package == "liger_kernel",
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": DEVICE == "cpu",
        "bf16": args.precision == "bf16",
        "fp16": args.precision == "fp16",
        "ddp_find_unused_parameters": False,
    }
    if kind == "trl":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        tokenizer = collator.collator.tokenizer
        return SFTTrainer(model, SFTConfig(out, **options), None, Dataset.from_list(rows), processing_class=tokenizer)
    if args.package != "unsloth":
        model.set_attn_implementation("flash_attention_2" if kind == "flat" else "sdpa")
    strategy = "random" if kind == "flat" else kind
    return Trainer(model, TrainingArguments(out, train_sampling_strategy=strategy, **options), collator, rows)


def tokens_per_second(model, rows, padding, setting: str, args) -> float:
    kind, micro_batch = setting.split(":")[0], int(setting.split(":")[1])
    collator, stopwatch = Counting(DataCollatorWithFlattening() if kind == "flat" else padding), Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        if kind == "loop":
            plain_loop(model, rows, collator, micro_batch, args, stopwatch)
        else:
            trainer = make_trainer(model, rows, collator, setting, args, out)
            trainer.add_callback(stopwatch)
            trainer.train()
    assert len(stopwatch.ticks) - 1 == len(rows) // args.batch_size
    warming = sum(collator.tokens[: args.warm_steps * args.batch_size // micro_batch])
    tokens = sum(len(row["input_ids"]) for row in rows) - warming
    return tokens / (stopwatch.ticks[-1] - stopwatch.ticks[args.warm_steps])


def measure(model, rows, padding, setting: str, args) -> bool:
    """Whether it ran. The Trainer refuses a strategy that it does not have with a `ValueError`."""
    try:
        speed = tokens_per_second(model, rows, padding, setting, args)
    except (torch.OutOfMemoryError, ValueError) as error:
        print(f"{setting}: {type(error).__name__}: {str(error)[:200]}", flush=True)
        return False
    finally:
        model.zero_grad()
        if hasattr(model, "_original_forward"):
            # Each Trainer wraps the forward in autocast, and in a widening of the logits.
            extract_model_from_parallel(model, keep_fp32_wrapper=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_reserved() if DEVICE == "cuda" else peak
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{json.dumps({'speed': speed, 'peak': peak, 'setting': setting})}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("batch_size", type=int)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--warm-steps", type=int, default=0, help="how many are left out of the timing")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--load-in-4bit", action="store_true")
    parser.add_argument("--with", dest="package", choices=["liger_kernel", "unsloth"])
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model, padding = load_model(args).train(), DataCollatorForSeq2Seq(tokenizer)
    if not args.warm_steps:
        # Plimsoll's probe warms its kernels before its clock starts, so this gets the same favour.
        model(**padding(rows[:1]).to(DEVICE)).loss.backward()
        model.zero_grad()
    smaller = [f"group_by_length:{size}" for size in (4, 2)]
    for settings in (args.settings, smaller[:1], [f"{each}:recomputing" for each in (*args.settings, *smaller)]):
        ran = []
        for setting in settings:
            gc.collect()
            torch.cuda.empty_cache()
            ran.append(measure(model, rows, padding, setting, args))
        if any(ran):
            return
    sys.exit("No setting fits.")


if __name__ == "__main__":
    main()
