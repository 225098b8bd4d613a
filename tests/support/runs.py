"""Small runs, and ways to compare them."""

import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file

import plimsoll

TINY = {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn": 48, "tokenizer": "bytes"}
NOT_REPEATABLE = ("seconds", "peak_bytes")
LEDGER = ("step", "batch_sha", "samples", "tokens", "targets", "lr", "skipped")


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def id_rows(lengths, masked=lambda length: length // 3, seed=0):
    generator = random.Random(seed)
    rows = []
    for length in lengths:
        ids = [generator.randrange(256) for _ in range(length)]
        rows.append({"input_ids": ids, "labels": [-100] * masked(length) + ids[masked(length) :]})
    return rows


def ragged_file(path="ragged.jsonl", rows=40, seed=0):
    generator = random.Random(seed)
    return write_jsonl(path, id_rows([generator.randint(4, 40) for _ in range(rows)], seed=seed))


def settings_for(out, **settings):
    """Six steps of a tiny model. `None` removes a default."""
    defaults = {"seq_len": 64, "batch_size": 8, "max_steps": 6, "lr": 1e-3, "out": out}
    return ({} if "model" in settings else TINY) | defaults | settings


def flags(settings):
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name}")
        elif value is not None:
            words += [f"--{name}", str(value)]
    return words


def train(out, **settings):
    """Train in this process, and give the metrics."""
    plimsoll.train(**settings_for(out, **settings))
    return metrics(out)


def without_reports():
    """Drawing the page is a third of a tiny run. Runs that the command starts still draw it."""
    return mock.patch("plimsoll.training.finish._write_page")


def metrics(out):
    path = Path(out) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def read_json(path):
    return json.loads(Path(path).read_text())


def pointed(out):
    return Path(out) / read_json(Path(out) / "latest.json")["path"]


def saved_steps(out):
    return sorted(int(path.name.split("-")[1]) for path in (Path(out) / "checkpoints").glob("step-*"))


def tensors(folder):
    """Whole, with slices joined as docs/checkpoints.md says."""
    found = {name: t for file in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(file).items()}
    manifest = read_json(path) if (path := Path(folder, "manifest.json")).exists() else {}
    for name, place in manifest.get("tensors", {}).items():
        if isinstance(place, int):
            slicing = manifest["slicings"][place]
            parts = [found.pop(f"{name}@{start}") for start, _, _ in slicing["slices"]]
            found[name] = torch.cat(parts).reshape(slicing["shape"])
    return found


def column(rows, name):
    return [row[name] for row in rows]


def assert_matches(rows, reference, tolerance=1e-5):
    """The same samples and schedule, and the same loss and gradient norm within `tolerance`."""
    assert reference
    for name in LEDGER:
        assert column(rows, name) == column(reference, name), name
    for name in ("loss", "grad_norm", "val_loss"):
        actual, expected = (np.array([row.get(name) for row in each], dtype=float) for each in (rows, reference))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=name)


def assert_identical(out, reference):
    """Bit for bit: the metrics, the weights, the optimizer and the cursor."""

    def repeatable(rows):
        return [{name: value for name, value in row.items() if name not in NOT_REPEATABLE} for row in rows]

    assert repeatable(metrics(out)) == repeatable(metrics(reference)) != []
    assert_same_tensors(pointed(out), pointed(reference))
    for name in ("cursor.json", "scaler.json"):
        assert read_json(pointed(out) / name) == read_json(pointed(reference) / name)


def assert_same_tensors(folder, reference, tolerance=0.0):
    actual, expected = tensors(folder), tensors(reference)
    assert expected
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
