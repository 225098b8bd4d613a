"""One timed run of the transformers Trainer, for `against_trainer.py`. Prints real tokens per second."""

import argparse
import json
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


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_, **__) -> None:
        self.started = time.monotonic()

    def on_step_end(self, *_, **__) -> None:
        self.seconds = time.monotonic() - self.started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "rows", "sampler"):
        parser.add_argument(name)
    for name in ("micro_batch", "batch_size"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()

    rows = [json.loads(line) for line in Path(args.rows).read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    collator, stopwatch = DataCollatorForSeq2Seq(tokenizer), Stopwatch()
    # Plimsoll's probe warms its kernels before its clock starts, so this gets the same favour.
    model(**collator(rows[:1])).loss.backward()
    model.zero_grad()
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(
            out,
            num_train_epochs=1,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.batch_size // args.micro_batch,
            train_sampling_strategy=args.sampler,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = Trainer(model, arguments, collator, rows, callbacks=[stopwatch])
        assert trainer.train().global_step == len(rows) // args.batch_size
    print(sum(len(row["input_ids"]) for row in rows) / stopwatch.seconds)


if __name__ == "__main__":
    main()
