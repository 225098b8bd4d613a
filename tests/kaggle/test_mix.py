"""A mix, built and published by a CPU session."""

from pathlib import Path

from plimsoll.cli.main import main
from plimsoll.kaggle.heartbeat import HEARTBEAT_BRANCH
from support.kaggle_jobs import FOLDER
from support.runs import write_jsonl

RECIPE = """
tokenizer = "bytes"
val_frac = 0.1
sources = [{ data = "texts/part-*.jsonl" }]
benchmarks = [{ data = "quiz-validation.jsonl", encoding = "utf-8" }]
"""


def test_a_session_publishes_the_mix_that_this_machine_would_build(cli, kaggle, hub):
    rows = [{"text": " ".join(f"word{row}x{word}" for word in range(20))} for row in range(40)]
    Path("texts").mkdir()
    for part in (0, 1):
        path = write_jsonl(f"texts/part-{part}.jsonl", rows[part::2])
        path.write_text(path.read_text(), "utf-16")
    write_jsonl("quiz-validation.jsonl", rows[:3])
    Path("recipe.toml").write_text(RECIPE)
    cli("token")
    cli("render", "mix", "recipe.toml", "--repo", "owner/mix", "--encoding", "utf-16")
    cli("push")
    finished = kaggle.run_session("disk")
    assert finished.status == 0, finished.output

    assert main(["mix", "recipe.toml", "--out", "here", "--workers", "1", "--encoding", "utf-16"]) == 0
    published, here = hub.repo("owner/mix", "dataset"), Path("here")
    files = [path.relative_to(here).as_posix() for path in here.rglob("*") if path.is_file() and path.name[0] != "."]
    assert "audit.json" in files
    assert {name: published.read(name) for name in files} == {name: (here / name).read_bytes() for name in files}
    assert (published.private, list(published.refs)) == (True, ["main"])
    assert HEARTBEAT_BRANCH in hub.repo("owner/mix-job").refs
    assert not kaggle.pushes[0].request.get("enableGpu")
    assert "nothing is pushed" in cli("push")


def test_a_test_split_is_refused_while_its_folder_still_says_so(cli):
    Path("bench/test").mkdir(parents=True)
    write_jsonl("bench/test/questions.jsonl", [{"text": "What is the draught?"}])
    Path("recipe.toml").write_text(RECIPE.replace("quiz-validation.jsonl", "bench/test/questions.jsonl"))
    assert "has a test split" in cli("render", "mix", "recipe.toml", "--repo", "owner/mix", status=2)


def test_only_the_data_set_is_public_and_only_if_asked(cli, hub):
    Path("recipe.toml").write_text('tokenizer = "bytes"\nsources = [{ data = "someone/corpus" }]')
    hub.create("owner/open", "dataset", private=False)
    assert "is public" in cli("render", "mix", "recipe.toml", "--repo", "owner/open", status=2)
    cli("render", "mix", "recipe.toml", "--repo", "owner/open", "--public")
    assert FOLDER.job().task.commands[-1][-1] == "--public"
    assert hub.repo("owner/open-job").private
