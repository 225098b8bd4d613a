"""How much of a short fine-tune of a bf16 base is left in a 16-bit export, and how much after rounding to nearest.

    python probes/export_rounding.py

SmolLM2-135M learns a few made-up rows at the default rate. Every model is then scored in fp32, on those rows.
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plimsoll
from measuring import print_table, write_jsonl

BASE = "HuggingFaceTB/SmolLM2-135M"
ROWS = [{"prompt": f"How deep is dock {number}?", "completion": f" {number} feet."} for number in range(16)]


@torch.no_grad()
def loss(folder: Path | str, loaded_in: torch.dtype) -> float:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model, losses = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for weight in model.parameters():
        weight.copy_(weight.to(loaded_in))
    for row in ROWS:
        prompt = tokenizer(row["prompt"]).input_ids
        reply = [*tokenizer(row["completion"]).input_ids, tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + reply])
        losses.append(model(torch.tensor([prompt + reply]), labels=labels).loss)
    return float(torch.stack(losses).mean())


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run, data = Path(scratch, "run"), write_jsonl(Path(scratch, "rows.jsonl"), ROWS)
        plimsoll.train(model=BASE, data=data, out=run, cache_dir=Path(scratch, "cache"))
        models = {
            "The base": (BASE, torch.float32),
            "final/, in fp32": (run / "final", torch.float32),
            "final/, rounded to the nearest bf16": (run / "final", torch.bfloat16),
            "The export, in bf16": (plimsoll.export(run, out=Path(scratch, "export")), torch.bfloat16),
        }
        print_table(["Weights", "Loss"], [[name, f"{loss(*model):.4f}"] for name, model in models.items()])


if __name__ == "__main__":
    main()
