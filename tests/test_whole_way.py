"""From raw text to a published chat model, with the commands that a user would type."""

import re
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from support.mixes import text_file, write_recipe
from support.processes import TRAIN_SCRIPT, run, torchrun
from support.runs import flags, metrics, read_json, settings_for, write_jsonl
from support.tasks import saved_scores, write_task

pytest.importorskip("lm_eval")
pytest.importorskip("peft")

REPLIES = {"ship": "nine feet", "dock": "ten fathoms"}


@pytest.mark.slow
def test_the_whole_way(hub, warm_ranks, capsys):
    def plimsoll(*words):
        capsys.readouterr()
        status, printed = main([str(word) for word in words]), capsys.readouterr()
        assert status == 0, printed
        return printed.out

    lines = [f"Log {day}: the {thing} is {depth} deep." for day in range(100) for thing, depth in REPLIES.items()]
    plimsoll("mix", write_recipe(text_file("logs.jsonl", lines), val_frac=0.1), "--out", "mix", "--workers", 1)

    pretraining = settings_for("base", data="mix", tokenizer=None, max_steps=40, lr=1e-2)
    finished = run(torchrun(2, TRAIN_SCRIPT, *flags(pretraining)))
    assert finished.status == 0, finished.output
    plimsoll("eval", "base", "--data", "mix", "--out", "base-evals")
    assert saved_scores("base-evals")["mix", "loss"] == pytest.approx(metrics("base")[-1]["val_loss"], rel=1e-4)
    assert metrics("base")[-1]["val_loss"] < metrics("base")[0]["loss"] / 3

    turns = [
        [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in REPLIES.items()
    ]
    chats = write_jsonl("chats.jsonl", [{"messages": messages} for messages in turns * 2])
    tuning = settings_for("chat", model="base/final", data=chats, lora_rank=8, batch_size=4, max_steps=120, lr=1e-2)
    plimsoll("train", *flags(tuning))

    questions = [{"question": ask, "choices": list(REPLIES.values()), "answer": n} for n, ask in enumerate(REPLIES)]
    task = write_task("depths", extra='target_delimiter: ""\n', rows=questions)
    plimsoll("eval", "chat", "--tasks", task, "--chat")
    assert saved_scores()["depths", "acc"] == 1

    plimsoll("export", "chat", "--out", "model", "--merge")
    assert "every hash matches" in plimsoll("publish", "model", "--repo", "owner/depths")
    card = hub.repo("owner/depths").read("README.md").decode()
    assert re.search(r"depths +\| acc +\| 1\.0000", card)
    assert f"| Tokens | {read_json('model/cursor.json')['tokens_consumed']:,} |" in card

    for folder in ("base", "chat", "model"):
        Path(folder).rename(f"{folder}-is-gone")
    assert {ask: plimsoll("generate", "owner/depths", "--prompt", ask, "--greedy") for ask in REPLIES} == REPLIES
