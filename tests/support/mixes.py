"""Small mixes, and a reader of them that shares no code with the product."""

import json
import random
from pathlib import Path

import numpy as np

from plimsoll.cli.main import main
from support.runs import read_json, write_jsonl

EOS = 256


def prose(count, words=30, seed=0):
    """Texts that have no run of words in common."""
    generator = random.Random(seed)
    return [" ".join(f"w{generator.randrange(10**4)}" for _ in range(words)) for _ in range(count)]


def text_file(path, texts):
    return str(write_jsonl(path, [{"text": text} for text in texts]))


def write_recipe(*sources, **recipe):
    """A source is a path or a table."""
    tables = [source if isinstance(source, dict) else {"data": str(source)} for source in sources]
    Path("recipe.json").write_text(json.dumps({"tokenizer": "bytes", "val_frac": 0, "sources": tables} | recipe))
    return "recipe.json"


def mix(*sources, out="mix", workers=2, **recipe):
    """Build through the command line, and give the manifest."""
    assert main(["mix", write_recipe(*sources, **recipe), "--out", out, "--workers", str(workers)]) == 0
    return manifest_of(out)


def refusal(capsys, status, *argv):
    capsys.readouterr()
    assert main([str(word) for word in argv]) == status
    message = capsys.readouterr().err
    assert "\nFix: " in message
    return message


def manifest_of(folder):
    return read_json(Path(folder) / "mix-manifest.json")


def stored_rows(folder, part="train"):
    """Each row's ids, masked or not."""
    rows = []
    for shard in manifest_of(folder)["parts"][part]["shards"]:
        tokens = np.fromfile(f"{folder}/{shard['name']}.tokens", shard["token_type"]).tolist()
        index = np.fromfile(f"{folder}/{shard['name']}.index", "<i4").reshape(-1, 3)
        rows += [tokens[start : start + length] for start, length, _ in index]
    return rows


def text_of(ids):
    return bytes(int(token) for token in ids if token != EOS).decode()


def stored_texts(folder, part="train"):
    return [text_of(row) for row in stored_rows(folder, part)]


def samples_of(corpus):
    entries = [entry for slab in corpus.slabs() for entry in slab]
    samples = [corpus.read(entry) for entry in entries]
    assert [(entry.length, entry.targets) for entry in entries] == [(len(s), len(s.targets)) for s in samples]
    assert corpus.tokens == sum(map(len, samples))
    return samples


def tree(folder):
    """The bytes of each file that is not hidden."""
    paths = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): (folder / path).read_bytes() for path in paths if not str(path).startswith(".")}
