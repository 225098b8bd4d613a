"""Short runs whose loss curves are stored, so that a change to how a step is executed can show that it moved nothing.

`PYTHONPATH=tests python -m support.curves` stores them again. That is only for a change to what a run means.
"""

import json
import random
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

from plimsoll.data.encoding.tokenizer import load_tokenizer
from support.models import tiny_model
from support.runs import LEDGER, assert_matches, read_json, train, write_jsonl

STORED = Path(__file__).parents[1] / "fixtures" / "curves.json"
TOLERANCE = {"fp32": 1e-5, "bf16": 1e-2}
RUNS = {
    "pretraining": {"data": "text.jsonl", "lr": 3e-3, "cross_document": True},
    "documents": {"data": "text.jsonl", "lr": 3e-3},
    "fine-tuning": {"model": "base", "data": "pairs.jsonl", "lr": 3e-3},
    "lora": {"model": "base", "data": "pairs.jsonl", "lr": 1e-2, "lora_rank": 4},
}
_COMMON = {"max_steps": 12, "micro_tokens": 192, "val_frac": 0.1, "val_every": 4}
_WORDS = ("ballast", "bow", "cargo", "deck", "draught", "harbour", "hull", "keel", "load", "line", "stern", "tide")


def write_inputs():
    generator = random.Random(0)

    def words(most):
        return " ".join(generator.choices(_WORDS, k=generator.randint(1, most)))

    write_jsonl("text.jsonl", [{"text": words(30)} for _ in range(100)])
    write_jsonl("pairs.jsonl", [{"prompt": words(3), "completion": words(4)} for _ in range(100)])
    model = tiny_model()
    # Not transformers' own initialisation, which a release may change.
    for number, (_, parameter) in enumerate(sorted(model.named_parameters())):
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(number))
        parameter.data = 0.1 * noise + (parameter.ndim == 1)
    model.save_pretrained("base")
    load_tokenizer("bytes").save_pretrained("base")


def curve_settings(kind, precision):
    """For a folder in which `write_inputs` has run."""
    return _COMMON | RUNS[kind] | {"precision": precision}


def assert_follows_its_curve(rows, kind, precision):
    assert_matches(rows, read_json(STORED)[f"{kind}, {precision}"], TOLERANCE[precision])


def _store():
    curves = []
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_inputs()
        for kind, precision in ((kind, precision) for kind in RUNS for precision in TOLERANCE):
            rows = train(f"{kind}-{precision}", cache_dir="cache", **curve_settings(kind, precision))
            kept = ({name: row.get(name) for name in (*LEDGER, "loss", "grad_norm", "val_loss")} for row in rows)
            curves.append(f'"{kind}, {precision}": [\n' + ",\n".join(map(json.dumps, kept)) + "\n]")
    STORED.write_text("{\n" + ",\n".join(curves) + "\n}\n")


if __name__ == "__main__":
    _store()
