"""The manual's code blocks, and a reader's machine on which they can run: small files, and a Hub of small stand-ins."""

import json
import re
import shlex
from pathlib import Path

import zstandard

import plimsoll
from support.models import save_model
from support.processes import ROOT
from support.runs import train, write_jsonl
from support.tasks import write_task

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_TEXTS = [{"text": f"Ship {number} draws {number % 29} feet. " * 8} for number in range(1500)]
_MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B")
_MODELS += ("HuggingFaceTB/SmolLM2-360M-Instruct",)
_FINEWEB_CARD = "---\nconfigs:\n- config_name: sample-10BT\n  data_files: sample/*\n---\n"


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    lines += [line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")]
    return [shlex.split(line, comments=True) for line in lines]


def lay_out_files():
    for name in ("config", "probes"):
        Path(name).symlink_to(ROOT / name)
    pairs = [(f"How deep is dock {number}?", f"{number % 13} feet.") for number in range(40)]
    write_jsonl("my-data.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in pairs])
    write_jsonl("pairs.jsonl", [{"prompt": prompt, "chosen": reply, "rejected": "Deep."} for prompt, reply in pairs])
    chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for prompt, reply in pairs]
    Path("chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    lines = write_jsonl("articles.jsonl", _TEXTS).read_bytes()
    write_jsonl("corpus.jsonl", _TEXTS)
    Path("web/2024").mkdir(parents=True)
    Path("web/2024/part.jsonl.zst").write_bytes(zstandard.compress(lines))
    write_jsonl("quiz-validation.jsonl", [{"text": " ".join(f"word{number}" for number in range(20))}])
    Path("held-out.txt").write_text(_TEXTS[0]["text"])
    Path("notes").mkdir()
    Path("notes/todo.txt").write_text("Paint the line.")
    Path("recipe.toml").write_text(blocks(ROOT / "docs" / "corpus.md", "toml")[0])
    Path("run.toml").write_text('data = "articles.jsonl"\n')
    Path("args.json").write_text(json.dumps({"per_device_train_batch_size": 8, "learning_rate": 2e-5}))
    Path("train.log").write_text("".join(f"step {step} loss={3 - step / 10} grad_norm=1\n" for step in range(1, 9)))
    write_task("depth")


def lay_out_runs(page):
    """Those that the page takes for granted."""
    words = {word for command in commands(page) for word in command}
    for out in sorted(words & {"runs/tiny-demo", "runs/other"}):
        plimsoll.train(out=out, max_steps=1, batch_size=2)
    if "OWNER/RUN" in words:
        train("run", data="articles.jsonl", max_steps=2, hub_repo="OWNER/RUN")


def fill_hub(hub):
    for name in _MODELS:
        repo = hub.create(name, private=False)
        for path in save_model(Path("stand-in")).iterdir():
            repo.write(path.name, path.read_bytes(), large=path.suffix == ".safetensors")
    lines = Path("articles.jsonl").read_bytes()
    slim_pajama = hub.create("DKYoon/SlimPajama-6B", "dataset", private=False)
    for split in ("train", "validation"):
        slim_pajama.write(f"{split}/chunk1/0.jsonl.zst", zstandard.compress(lines), large=True)
    hub.create("HuggingFaceFW/fineweb-edu", "dataset", private=False).write("data/0.jsonl", lines, large=True)
    fineweb = hub.create("HuggingFaceFW/fineweb", "dataset", private=False)
    fineweb.write("README.md", _FINEWEB_CARD.encode())
    fineweb.write("sample/0.jsonl", lines, large=True)
