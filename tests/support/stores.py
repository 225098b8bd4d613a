"""Checkpoints with no model in them, for tests of the stores, and a check of a repo that uses none of their code."""

import hashlib
import json
from pathlib import Path

from plimsoll.store.catalogue import Manifest

REPO = "owner/run"
WEIGHT_BYTES = 10_000


def commit(store, step, run_id="ours", files=None, **fields):
    def write(folder):
        (folder / "weights.safetensors").write_bytes(f"{run_id} {step} ".encode().ljust(WEIGHT_BYTES, b"."))
        (folder / "cursor.json").write_text(json.dumps({"step": step}))
        for name, content in (files or {}).items():
            (folder / name).write_bytes(content)
        return Manifest(run_id=run_id, step=step, **fields)

    return store.commit(write)


def hub_pointer(hub, name=REPO):
    """The pointer, once every byte that it leads to has been found right."""
    repo = hub.repo(name)
    pointer = json.loads(repo.read("latest.json"))
    manifest = repo.read(f"{pointer['path']}/manifest.json")
    assert hashlib.sha256(manifest).hexdigest() == pointer["manifest_sha256"]
    manifest = json.loads(manifest)
    entries = {f"{pointer['path']}/{file}": entry for file, entry in manifest["files"].items()} | manifest["metrics"]
    for path, entry in entries.items():
        assert hashlib.sha256(repo.read(path)).hexdigest() == entry["sha256"], path
    return pointer


def hub_folders(hub, name=REPO):
    return sorted({path.split("/")[1] for path in hub.repo(name).tree() if path.startswith("checkpoints/")})


def hub_steps(hub, name=REPO):
    return [int(folder.split("-")[1]) for folder in hub_folders(hub, name)]


def events(root, name):
    lines = map(json.loads, Path(root, "events.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == name]


def log_step(root, step):
    with Path(root, "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": step}) + "\n")
