import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from huggingface_hub import constants
from markdown_it import MarkdownIt

from plimsoll.checkpoint.checking import MismatchError, judge
from plimsoll.release import publishing
from plimsoll.release.identity import Release
from plimsoll.storage.contents import entry_of
from plimsoll.storage.ownership import Receipt
from support.hub import refuse
from support.models import save_model
from support.runs import metrics, read_json, train, write_jsonl

REPO = "owner/model"


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(publishing, "verify_published", lambda *_: None)


def card_of(hub):
    return hub.repo(REPO).read("README.md").decode()


def run_the_example(card):
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], {})


def test_the_repo_holds_the_model_its_records_and_a_card_of_real_figures(cli, hub, trained, texts, quick_room, capsys):
    cli("eval", trained, "--data", texts)
    cli("eval", trained / "checkpoints" / "step-00000030", "--data", texts, "--limit", 1)
    assert "passes" in cli("publish", trained / "final", "--repo", REPO).out
    repo, card, rows = hub.repo(REPO), card_of(hub), metrics(trained)
    for name in ("model.safetensors", "tokenizer.json", "cursor.json", "run_summary.json"):
        assert repo.read(name) == (trained / "final" / name).read_bytes()
    assert repo.private
    assert yaml.safe_load(card.split("---\n")[1])["library_name"] == "transformers"
    assert f"| Tokens | {sum(row['tokens'] for row in rows):,} |" in card
    assert f"| Loss of the last step | {rows[-1]['loss']:.4f} |" in card
    assert re.findall(r"perplexity +\| (\S+)", card) == [f"{rows[-1]['val_perplexity']:.4f}"]
    assert str(texts.parent) not in card
    run_the_example(card)
    assert capsys.readouterr().out.startswith("Once upon a time")


def test_the_clean_room_trusts_no_cache(cli, hub, trained, no_room, monkeypatch):
    cli("publish", trained, "--repo", REPO, "--private")
    cli("generate", REPO, "--prompt", "a", "--max_new=1")
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    hub.repo(REPO).flip_a_byte("model.safetensors")
    assert "model.safetensors does not match" in cli("publish", "--repo", REPO, "--verify-only", status=4).err


def test_damaged_weights_are_not_used_and_publishing_again_mends_them(cli, hub, trained, quick_room):
    cli("publish", trained, "--repo", REPO)
    hub.repo(REPO).flip_a_byte("model.safetensors")
    assert "does not match its SHA-256" in cli("generate", REPO, "--prompt", "a", status=4).err
    assert "passes" in cli("publish", trained, "--repo", REPO).out


def republish_with(hub, name, change):
    """As if the export itself had been wrong: the hashes match."""
    repo = hub.repo(REPO)
    release = Release.parse(repo.read(Release.FILE), Release.FILE)
    content = change(repo.read(name))
    assert content != repo.read(name)
    repo.write(name, content)
    repo.write(Release.FILE, release.model_copy(update={"files": release.files | {name: entry_of(content)}}).to_bytes())


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("config.json", b'"rope_theta": 10000.0', b'"rope_theta": 9000.0', "rounding explains"),
        ("config.json", b'"model_type": "llama"', b'"model_type": "alpaca"', "cannot load"),
        ("tokenizer.json", b'"normalizer": null', b'"normalizer": {"type": "Lowercase"}', "the recorded tokens"),
    ],
)
def test_the_clean_room_finds_what_hashes_cannot(cli, hub, trained, no_room, quick_room, name, old, new, said):
    cli("publish", trained, "--repo", REPO)
    republish_with(hub, name, lambda content: content.replace(old, new))
    assert said in cli("publish", "--repo", REPO, "--verify-only", status=4).err


def test_verifying_names_what_is_absent_or_is_another_model(cli, hub, trained, no_room):
    verify = ("--repo", REPO, "--verify-only")
    cli("publish", *verify, status=4)
    repo = hub.create(REPO)
    assert "no model was published" in cli("publish", *verify, status=2).err
    cli("publish", trained / "checkpoints" / "step-00000030", "--repo", REPO)
    assert "another model" in cli("publish", trained, *verify, status=4).err
    repo.write("tokenizer.json", None)
    assert "lacks tokenizer.json" in cli("publish", *verify, status=4).err
    repo.flip_a_byte(Release.FILE)
    assert Release.FILE in cli("publish", *verify, status=4).err


def test_an_interrupted_upload_continues_and_anothers_model_is_left_alone(cli, hub, trained, no_room):
    hub.fail(lambda request: request.route == "commit" and b"release.json" in request.body, refuse(400))
    cli("publish", trained, "--repo", REPO, status=4)
    sent = hub.count("put")
    cli("publish", trained, "--repo", REPO)
    assert hub.count("put") == sent > 0
    hub.create("owner/theirs").write("model.safetensors", b"theirs", large=True)
    assert "did not publish" in cli("publish", trained, "--repo", "owner/theirs", status=2).err
    assert hub.repo("owner/theirs").read("model.safetensors") == b"theirs"


def test_a_dry_run_sends_nothing_and_a_folders_own_card_is_kept(cli, hub, trained, no_room):
    assert "| Steps | 60 |" in cli("publish", trained, "--repo", REPO, "--dry-run").out
    assert "no run_summary.json" in cli("publish", save_model("foreign"), "--repo", REPO, status=2).err
    assert "no results" in cli("publish", trained, "--repo", REPO, "--dry-run", "--evals", "evals", status=2).err
    assert not hub.requests
    shutil.copytree(trained / "final", "model")
    for text in ("Mine.", "Mine, revised."):
        Path("model/README.md").write_text(text)
        cli("publish", "model", "--repo", REPO)
        assert card_of(hub) == text


def test_nothing_goes_to_a_public_repo_unasked(cli, hub, trained, texts, no_room):
    repo = hub.create(REPO, private=False)
    commands = [("publish", trained, "--repo", REPO), ("eval", trained, "--data", texts, "--hub-repo", REPO)]
    for command in commands:
        assert "give --public" in cli(*command, status=2).err
    assert list(repo.tree()) == [".gitattributes"]
    for command in commands:
        cli(*command, "--public")
    cli("publish", trained, "--repo", "owner/new", "--no-private")
    assert not hub.repo("owner/new").private


def test_what_was_written_on_the_hub_is_kept_and_an_untouched_card_is_renewed(cli, hub, trained, no_room):
    cli("publish", trained, "--repo", REPO, "--step", 30)
    hub.repo(REPO).write("generation_config.json", b"edited")
    cli("publish", trained, "--repo", REPO)
    assert "| Steps | 60 |" in card_of(hub)
    assert [hub.repo(REPO).read(path) for path in hub.repo(REPO).tree() if "replaced-" in path] == [b"edited"]
    for card in (card_of(hub) + "Edited.", "By hand."):
        hub.repo(REPO).write("README.md", card.encode())
        assert "is kept" in cli("publish", trained, "--repo", REPO, "--step", 30).out
        assert card_of(hub) == card


@pytest.mark.parametrize("has_receipt", [True, False])
def test_only_the_models_files_go_and_with_no_local_path(cli, hub, trained, texts, no_room, has_receipt):
    model = Path(shutil.copytree(trained / "final", "model"))
    own = {path.name for path in model.iterdir()} - {Receipt.FILE}
    if not has_receipt:
        (model / Receipt.FILE).unlink()
    for name in ("diary.txt", ".env", "model-mine.safetensors", "notes.json", "train.py"):
        (model / name).write_text("mine")
    settings = read_json(model / "run_summary.json")["settings"] | {"data": [str(texts), "clients/acme"]}
    for name, more in {
        "run_summary.json": {"settings": settings},
        "config.json": {"_name_or_path": str(texts.parent)},
        "tokenizer_config.json": {"special_tokens_map_file": str(texts)},
    }.items():
        (model / name).write_text(json.dumps(read_json(model / name) | more))
    assert "diary.txt" in cli("publish", model, "--repo", REPO).out
    repo = hub.repo(REPO)
    assert repo.tree().keys() == own | {".gitattributes", "README.md", Release.FILE}
    for place in (str(texts.parent.parent), "clients/"):
        assert not [name for name in repo.tree() if place.encode() in repo.read(name)]
    assert "| Data | `texts.jsonl`, `acme` |" in card_of(hub)


def test_a_files_name_stays_text_in_the_card(cli, texts):
    name = "x`<b>|\x1b[31m*y*\n.jsonl"
    train("run", data=shutil.copy(texts, name), max_steps=1)
    card = cli("publish", "run", "--repo", REPO, "--dry-run").out
    page = MarkdownIt().enable("table").render(card)
    assert "<td><code>x`&lt;b&gt;|\\x1b[31m*y*\n.jsonl</code></td>" in page


def test_a_folder_that_is_gone_is_not_taken_for_a_repo(cli, hub, texts):
    train("run", model=save_model("models/base"), data=texts, max_steps=1)
    shutil.rmtree("models")
    card = cli("publish", "run", "--repo", REPO, "--dry-run").out
    assert "`base`, fine-tuned" in card
    assert "base_model" not in card


def test_results_on_the_hub_reach_the_card(cli, hub, texts, no_room):
    train("run", data=texts, max_steps=2, hub_repo="owner/run")
    cli("eval", "run", "--data", texts, "--hub-repo", "owner/run", "--out", "elsewhere")
    cli("publish", "owner/run", "--repo", REPO)
    assert "bits_per_byte" in card_of(hub)


def test_an_adapter_is_published_if_others_can_get_its_base(cli, hub, trained, quick_room, capsys):
    pytest.importorskip("peft")
    turns = [{"role": "user", "content": "Deep?"}, {"role": "assistant", "content": "Yes."}]
    tuning = {"data": write_jsonl("chats.jsonl", [{"messages": turns}] * 8), "lora_rank": 2, "lr": 1e-2, "max_steps": 3}
    train("on-a-folder", model=trained / "final", **tuning)
    assert "--merge" in cli("publish", "on-a-folder", "--repo", REPO, status=2).err
    cli("publish", trained, "--repo", "owner/base")
    train("on-the-hub", model="owner/base", **tuning)
    cli("publish", "on-the-hub", "--repo", REPO)
    assert "base_model: owner/base" in card_of(hub)
    run_the_example(card_of(hub))
    assert "### Assistant:" in capsys.readouterr().out
    cli("publish", "on-the-hub", "--repo", REPO, "--merge")
    assert not [name for name in hub.repo(REPO).tree() if name.startswith("adapter")]


def test_the_alibi_models_code_goes_along_and_runs_only_when_trusted(cli, hub, texts):
    train("run", data=texts, preset="small", max_steps=2, kv_heads=4)
    assert "passes" in cli("publish", "run", "--repo", REPO).out
    assert "trust_remote_code=True" in card_of(hub)
    past_its_length = ("--prompt", "The ship " * 10, "--max_new=20", "--seed=0")
    assert cli("generate", REPO, *past_its_length).out == cli("generate", "run", *past_its_length).out != ""
    assert "give --trust-remote-code" in cli("publish", "--repo", REPO, "--verify-only", status=2).err


def test_a_table_of_format_1_is_read_and_its_bare_logits_are_compared():
    release = Release.read(Path(__file__).parents[1] / "fixtures" / "release-1" / Release.FILE)
    assert "model.safetensors" in release.files
    assert release.trial.tokens[0] == ord(release.trial.text[0])
    scores = np.array([position.logits for position in release.trial.positions]) - 7
    assert judge(release.trial, {"exact": scores, "jittered": scores}).size < 1e-9
    with pytest.raises(MismatchError):
        judge(release.trial, {"exact": 1.01 * scores, "jittered": 1.01 * scores})
