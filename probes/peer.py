"""One timed run of another trainer, for `against_trainer.py` and `gpu.py`. Its last line is JSON.

KIND is `trl` for TRL's SFTTrainer, `loop` for a plain PyTorch loop, or a sampling strategy of the transformers Trainer.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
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


def plain_loop(model, rows, collator, args, stopwatch: Stopwatch) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    stopwatch.tick()
    for step in range(0, len(rows), args.batch_size):
        for start in range(step, step + args.batch_size, args.micro_batch):
            batch = collator(rows[start : start + args.micro_batch])
            (model(batch["input_ids"], labels=batch["labels"]).loss * args.micro_batch / args.batch_size).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.tick()


def with_trainer(model, rows, collator, args, stopwatch: Stopwatch, out: str) -> None:
    options = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": args.micro_batch,
        "gradient_accumulation_steps": args.batch_size // args.micro_batch // int(os.environ.get("WORLD_SIZE", 1)),
        "save_strategy": "no",
        "use_cpu": DEVICE == "cpu",
        "bf16": args.precision == "bf16",
        "fp16": args.precision == "fp16",
        "ddp_find_unused_parameters": False,
    }
    if args.kind == "trl":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(out, gradient_checkpointing=False, **options)
        trainer = SFTTrainer(model, config, None, Dataset.from_list(rows), processing_class=collator.tokenizer)
    else:
        trainer = Trainer(model, TrainingArguments(out, train_sampling_strategy=args.kind, **options), collator, rows)
    trainer.add_callback(stopwatch)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "rows", "kind"):
        parser.add_argument(name)
    for name in ("micro_batch", "batch_size"):
        parser.add_argument(name, type=int)
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()

    rows = [json.loads(line) for line in Path(args.rows).read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE).train()
    collator, stopwatch = DataCollatorForSeq2Seq(tokenizer), Stopwatch()
    # Plimsoll's probe warms its kernels before its clock starts, so this gets the same favour.
    model(**collator(rows[:1]).to(DEVICE)).loss.backward()
    model.zero_grad()
    with tempfile.TemporaryDirectory() as out:
        if args.kind == "loop":
            plain_loop(model, rows, collator, args, stopwatch)
        else:
            with_trainer(model, rows, collator, args, stopwatch, out)
    assert len(stopwatch.ticks) - 1 == len(rows) // args.batch_size
    speed = sum(len(row["input_ids"]) for row in rows) / (stopwatch.ticks[-1] - stopwatch.ticks[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if os.environ.get("RANK", "0") == "0":
        print(
            f"\n{json.dumps({'speed': speed, 'peak': torch.cuda.max_memory_reserved() if DEVICE == 'cuda' else peak})}"
        )


if __name__ == "__main__":
    main()
