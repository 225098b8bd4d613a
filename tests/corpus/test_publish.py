"""A mix on the Hub: publishing it, verifying it, and training on it."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import DatasetCard

from plimsoll import CheckpointError, InputError
from plimsoll.cli.main import main
from plimsoll.data.shards.mix import Mix, find_mix
from plimsoll.data.shards.mix_manifest import MixManifest
from plimsoll.hub import folders, upload
from plimsoll.hub.workspace import Workspace
from plimsoll.release.identity import Release
from support.hub import refuse
from support.hub_state import flipped
from support.mixes import mix, prose, refusal, samples_of, text_file, text_of, tree
from support.processes import ROOT
from support.runs import assert_matches, train, write_jsonl

REPO = "owner/mix"
PUBLISH = ["publish", "mix", "--repo", REPO]
VERIFY = ["verify", REPO, "--with-token"]
TEXTS = prose(400)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Text and chats, with val/, a mask, and a shard large enough for LFS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("built"))
        turns = [[("user", text), ("assistant", text[:9])] for text in prose(20, seed=1)]
        chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
        mix(text_file("a.jsonl", TEXTS), write_jsonl("b.jsonl", chats), val_frac=0.05, license="mit")
        assert main(["audit", "mix", "--benchmark", text_file("dev.jsonl", TEXTS[:9])]) == 0
        return Path("mix").absolute()


@pytest.fixture(autouse=True)
def _own_copy(built, _in_own_folder):
    shutil.copytree(built, "mix")


def stored(hub):
    repo = hub.repo(REPO, "dataset")
    return {path: repo.read(path) for path in repo.tree() if not path.startswith(".")}


def test_a_mix_is_published_with_a_card_and_verified_without_a_token(hub, capsys):
    assert main([*PUBLISH, "--dry-run"]) == 0
    assert "train/shard-00000.tokens" in capsys.readouterr().out
    assert not hub.requests
    assert main([*PUBLISH, "--public"]) == 0
    files = stored(hub)
    card = DatasetCard(files.pop("README.md").decode())
    assert files == tree("mix")
    assert card.data.license == "mit"
    assert all(words in card.text for words in ("a.jsonl", "dev.jsonl", "9 masked", f"--data {REPO}"))
    hub.requests.clear()
    assert main(["verify", REPO]) == 0
    assert {request.token for request in hub.requests} == {None}
    assert hub.count("resolve") == len(files)


def test_one_flipped_byte_in_any_file_fails_verification_and_publishing_again_mends_it(hub, capsys):
    assert main(PUBLISH) == 0
    for name, content in tree("mix").items():
        hub.repo(REPO, "dataset").flip_a_byte(name)
        assert name in refusal(capsys, 4, *VERIFY)
        assert main(PUBLISH) == 0
        assert stored(hub)[name] == content
        Path("mix", name).write_bytes(flipped(content))
        assert name in refusal(capsys, 4, "verify", "mix")
        assert name in refusal(capsys, 4, *PUBLISH)
        Path("mix", name).write_bytes(content)
    assert main(VERIFY) == main(["verify", "mix"]) == 0


def test_an_interrupted_upload_is_no_mix_and_continues(hub, monkeypatch, capsys):
    monkeypatch.setattr(upload, "_COMMIT_FILES", 3)
    hub.fail(lambda request: request.route == "commit" and hub.count("commit") == 3, refuse(403))
    refusal(capsys, 4, *PUBLISH)
    assert "has not finished" in refusal(capsys, 4, *VERIFY)
    arrived, commits = len(stored(hub)), hub.count("commit")
    assert main(PUBLISH) == main(VERIFY) == 0
    assert arrived == 6
    assert hub.count("commit") - commits == len(range(arrived, len(tree("mix")) - 1, 3)) + 1


def test_a_mix_is_private_unless_asked(hub, capsys):
    assert main(PUBLISH) == 0
    assert "--with-token" in refusal(capsys, 4, "verify", REPO)
    assert main(["verify", REPO, "--with-token"]) == 0
    public = hub.create("owner/public", "dataset", private=False)
    assert "is public" in refusal(capsys, 2, "publish", "mix", "--repo", "owner/public")
    assert "not allowed with" in refusal(capsys, 2, *PUBLISH, "--private", "--public")
    assert list(public.tree()) == [".gitattributes"]
    assert main(["publish", "mix", "--repo", "owner/public", "--no-private"]) == 0


def test_what_a_user_wrote_in_the_mix_or_in_its_repo_is_kept(hub):
    assert main(PUBLISH) == 0
    repo = hub.repo(REPO, "dataset")
    card = repo.read("README.md") + b"Mine."
    repo.write("README.md", card)
    repo.write("audit.json", b"edited there")
    Path("mix/audit.json").write_text("edited here")
    Path("mix/masks/mine.mask").write_text("mine")
    assert main(["audit", "mix", "--reset"]) == main(PUBLISH) == 0
    assert [path.name for path in Path("mix/masks").iterdir()] == ["mine.mask"]
    assert Path("mix/audit.json").read_text() == "edited here"
    assert repo.read("README.md") == card
    assert [repo.read(path) for path in repo.tree() if path.endswith("audit.json")] == [b"edited there"]


def test_a_mix_is_published_with_no_path_and_its_names_stay_text(hub):
    shutil.rmtree("mix")
    mix(Path(text_file("x`<b>|y.jsonl", TEXTS[:9])).absolute())
    assert main(PUBLISH) == 0
    assert not any(str(Path.cwd()).encode() in content for content in stored(hub).values())
    assert stored(hub)["README.md"].decode().count("| x&#96;&lt;b&gt;&#124;y.jsonl |") >= 2


def test_a_mix_is_fetched_once_verified_and_by_its_revision(hub):
    assert main(PUBLISH) == 0
    repo, cache = hub.repo(REPO, "dataset"), Path("cache")
    audited, fingerprint = repo.resolve("main"), Mix(Path("mix")).training(64).fingerprint
    assert main(["audit", "mix", "--reset"]) == main(PUBLISH) == 0
    assert stored(hub).keys() == {*tree("mix"), "README.md"}
    assert Mix(find_mix(REPO, cache)).training(64).fingerprint != fingerprint
    hub.requests.clear()
    folder = find_mix(REPO, cache, audited)
    assert Mix(folder).training(64).fingerprint == fingerprint
    assert not any("shard" in request.path for request in hub.requests)
    assert main(["verify", str(folder)]) == 0

    hub.create("owner/plain", "dataset")
    assert [find_mix(name, cache) for name in ("owner/plain", "owner/none", "cache", "a.jsonl")] == [None] * 4
    repo.flip_a_byte("train/shard-00000.tokens")
    with pytest.raises(CheckpointError, match=r"shard-00000\.tokens does not match"):
        find_mix(REPO, Path("another-cache"))


def test_a_run_begun_on_the_folder_goes_on_from_the_hub_but_not_under_other_masks(hub):
    common = {"tokenizer": None, "max_steps": 4, "batch_size": 4}
    unbroken = train("unbroken", data="mix", **common)
    assert "val_loss" in unbroken[-1]
    train("run", data="mix", stop_after_steps=2, **common)
    assert main(PUBLISH) == main(["audit", "mix", "--reset"]) == 0
    with pytest.raises(InputError, match="data"):
        train("run", data="mix", **common)
    assert_matches(train("run", data=REPO, **common), unbroken)


def test_a_mix_of_format_1_is_read():
    folder = find_mix(str(ROOT / "tests/fixtures/mix-format-1"), Path("cache"))
    assert main(["verify", str(folder)]) == 0
    opened = Mix(folder)
    samples = samples_of(opened.training(64, pack=False))
    assert [text_of(each.tokens) for each in samples] == ["one", "three", "2+2=4"]
    assert samples[-1].targets.tolist() == [ord("4"), 256]
    assert opened.training(8).fingerprint == "9fb2cf37a46c94a1b22251778643f428ca046ab59df53d5ab521714149ecce7b"


@pytest.mark.parametrize("script", sorted((ROOT / "build").glob("*.py")), ids=lambda path: path.name)
def test_a_script_hands_over_to_its_command(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    command = script.stem.split("_")[0].replace("build", "mix")
    assert capsys.readouterr().out.startswith(f"usage: plimsoll {command} ")


def test_a_repo_holds_one_kind_of_thing(hub, capsys):
    assert list(folders.TABLES) == [kind.FILE for kind in (Workspace, MixManifest, Release)]
    assert main([*PUBLISH, "--private"]) == 0
    before = dict(hub.repo(REPO, "dataset").tree())
    assert "holds a published mix" in refusal(capsys, 2, "sync", "push", "mix", "--repo", REPO, "--force")
    assert hub.repo(REPO, "dataset").tree() == before
    for _ in range(2):
        assert main(["sync", "push", "mix", "--repo", "owner/copy"]) == 0
    assert "holds a synced folder" in refusal(capsys, 2, "publish", "mix", "--repo", "owner/copy")
