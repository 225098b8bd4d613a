import hashlib
import io
import json
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import plimsoll
from plimsoll.kaggle import bundle
from plimsoll.kaggle.bundle import FILES_BRANCH
from plimsoll.kaggle.heartbeat import Beat
from plimsoll.kaggle.job_spec import Job
from plimsoll.kaggle.render import JobFolder
from plimsoll.storage.ownership import Receipt
from support.hub import TOKEN, corrupt
from support.kaggle_jobs import FOLDER, REPO, render_run, render_script, run_settings, session_here, shipped
from support.models import save_model
from support.processes import ROOT
from support.runs import TINY, flags, ragged_file, read_json, train


def pins():
    return runpy.run_path(str(FOLDER.script))["PINS"]


def unpacked():
    bundle.download_inputs(REPO, FOLDER.job().inputs, Path("there"))
    return Path("there")


def test_a_run_is_rendered_with_its_code_and_data_pinned_and_no_token(cli, hub):
    render_run(cli, out="here", cache_dir="here")
    assert read_json("kaggle-job/kernel-metadata.json") == read_json(ROOT / "kernels" / "kernel-metadata.json")
    repo, pinned = hub.repo(REPO), pins()
    assert repo.private
    assert list(repo.tree()) == [".gitattributes"]
    for name in ("code", "job"):
        assert hashlib.sha256(shipped(hub, pinned[name])).hexdigest() == pinned[name]
    archive = zipfile.ZipFile(io.BytesIO(shipped(hub, pinned["code"])))
    assert archive.read("plimsoll/api.py") == Path(plimsoll.api.__file__).read_bytes()
    assert any(each.startswith("transformers") for each in pinned["requirements"])
    assert not any(each.startswith(("deepspeed", "pytest")) for each in pinned["requirements"])

    settings = read_json(unpacked() / "run.json")
    assert Path("there", settings["data"]).read_bytes() == Path("ragged.jsonl").read_bytes()
    assert not settings.keys() & {"out", "cache_dir"}
    everything = [path.read_bytes() for path in FOLDER.path.iterdir()]
    everything += [repo.read(path, FILES_BRANCH) for path in repo.tree(FILES_BRANCH)]
    assert not any(TOKEN.encode() in content for content in everything)


def test_weights_and_a_limit_on_rows_reach_the_session_and_its_rehearsal(cli, hub):
    render_run(cli, "--data", ragged_file("more.jsonl"), data_weights="2,0.5", max_rows="20%")
    folder = unpacked()
    for settings in map(read_json, (folder / "run.json", folder / "rehearsal.json")):
        assert [Path(each).name for each in settings["data"]] == ["ragged.jsonl", "more.jsonl"]
        assert (settings["data_weights"], settings["max_rows"]) == ([2, 0.5], "20%")


def test_rendering_again_uploads_nothing_and_changes_nothing(cli, hub):
    render_run(cli)
    script, commits = FOLDER.script.read_text(), hub.count("commit")
    render_run(cli)
    assert (FOLDER.script.read_text(), hub.count("commit")) == (script, commits)


def test_the_branch_holds_on_to_nothing_of_main(cli, hub):
    hub.create(REPO).write("notes/big.safetensors", b"weights", large=True)
    render_run(cli)
    assert {path.split("/")[0] for path in hub.repo(REPO).tree(FILES_BRANCH)} == {".gitattributes", "files"}
    assert hub.repo(REPO).read("notes/big.safetensors") == b"weights"


def test_wrong_bytes_are_sent_again_and_then_refused(cli, hub):
    hub.fail("put", corrupt, times=None)
    assert "after 3 uploads" in render_run(cli, status=4)
    assert not FOLDER.path.exists()
    hub.heal()
    render_run(cli)
    assert hashlib.sha256(shipped(hub, pins()["code"])).hexdigest() == pins()["code"]


@pytest.mark.parametrize(
    ("data", "there", "files"),
    [
        ("my [data]", "my [data]", ["my [data]/a.jsonl", "my [data]/deep/b.jsonl", "my [data]/notes.txt"]),
        ("my [data]/**/*.jsonl", "**/*.jsonl", ["a.jsonl", "deep/b.jsonl"]),
        ("my [data]/deep/../a.jsonl", "a.jsonl", ["a.jsonl"]),
    ],
)
def test_folders_and_globs_travel_without_hidden_files(cli, data, there, files):
    Path("my [data]/deep").mkdir(parents=True)
    for seed, name in enumerate(["a.jsonl", "deep/b.jsonl", "notes.txt", ".env"]):
        ragged_file(f"my [data]/{name}", seed=seed)
    render_run(cli, data=data)
    assert read_json(unpacked() / "run.json")["data"] == f"inputs/data/{there}"
    assert [name for name in FOLDER.job().inputs if "/" in name] == [f"inputs/data/{name}" for name in files]


def test_a_run_that_has_begun_takes_a_smaller_micro_batch(cli):
    sizes = {"batch_size": None, "micro_batch": 4}
    plimsoll.train(**run_settings(out="run", stop_after_steps=1) | {"nproc": None, "batch_size": 8})
    render_run(cli, **sizes | {"micro_batch": 2})
    assert "batch_size" not in read_json(unpacked() / "run.json")


def test_what_depends_on_this_machine_is_settled_here(cli, monkeypatch):
    monkeypatch.setenv("TOKENIZER_ID", "someone/tokenizer-1.5")
    render_run(cli, data="someone/corpus", tokenizer=None, batch_size=None, micro_batch=4, accum=32, engine="zero2")
    settings = read_json(unpacked() / "run.json")
    assert (settings["data"], settings["tokenizer"]) == ("someone/corpus", "someone/tokenizer-1.5")
    assert settings["batch_size"] == 4 * 32 * 2
    assert any(each.startswith("deepspeed") for each in pins()["requirements"])


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        ([], {"hub_repo": None}, "--hub-repo"),
        ([], {"precision": "bf16"}, "T4s have no bf16"),
        ([], {"optim": "adamw_bf16"}, "T4s have no bf16"),
        ([], {"resume": "never"}, "name a new --hub-repo"),
        ([], {"max_time": "11h"}, "--session-time"),
        ([], {"data": "data/corpsu.jsonl"}, "no file at data/corpsu.jsonl"),
        ([], {"data": "/kaggle/input/corpus"}, "no file at /kaggle/input/corpus"),
        (["--session-steps", 5], {}, "--session-steps 4"),
        (["--session-time", "13h"], {}, "12 hours"),
        (["--session-time", "soon"], {}, "11.5h"),
        (["--kernel", "My Run"], {}, "OWNER/SLUG"),
        (["--lrr", 1], {}, "--lr?"),
        (["--code", "nowhere"], {}, "Cannot get the code"),
        (["--job", ROOT / "kernels"], {}, "not a rendered job"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_uploaded(cli, hub, words, settings, message):
    assert message in render_run(cli, *words, status=2, **settings)
    assert not hub.routes.repos


def test_a_public_repo_needs_the_flag_and_never_gets_local_data(cli, hub):
    hub.create(REPO, private=False)
    assert "is public" in render_run(cli, status=2)
    assert "give --public" in render_run(cli, data="someone/corpus", status=2)
    assert "local files" in render_run(cli, public=True, status=2)
    assert "give --public" in cli("render", "eval", "someone/model", "--hub-repo", REPO, status=2)
    assert not hub.count("commit")
    render_run(cli, data="someone/corpus", public=True)
    assert FOLDER.job().public is read_json(unpacked() / "run.json")["public"] is True
    cli("render", "eval", "someone/model", "--hub-repo", REPO, "--public")
    assert "--public" in FOLDER.job().task.commands[0]
    render_script(cli, "", "--public")
    assert session_here().run() == 0


def test_a_session_sends_no_log_to_a_repo_that_has_become_public(cli, hub):
    render_script(cli, "")
    hub.repo(REPO).private, commits = False, hub.count("commit")
    assert session_here().run() == 2
    assert hub.count("commit") == commits


def test_a_model_goes_without_strays_and_nothing_goes_with_a_token(cli, hub):
    model = save_model("model")
    own = {path.name for path in Path(model).iterdir()}
    for name in ("model/diary.txt", "model/model-mine.safetensors", "model/train.py", "set/hf_token.txt", "set/a.env"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    ragged_file("set/rows.jsonl")
    render_run(cli, "--cpu", **dict.fromkeys(TINY) | {"tokenizer": "model"}, model="model", data="set")
    assert {Path(name).name for name in FOLDER.job().inputs} == own | {"rows.jsonl", "run.json", "rehearsal.json"}
    commits = hub.count("commit")
    Path("set/notes.txt").write_text(f"Log in with {TOKEN}.")
    assert "notes.txt holds your Hugging Face token" in render_run(cli, data="set", status=2)
    Path("task.py").touch()
    assert "token" in cli("render", "script", "task.py", "--hub-repo", REPO, "--", TOKEN, status=2)
    assert hub.count("commit") == commits


def test_only_a_rendered_job_that_is_unchanged_is_rendered_over(cli, hub):
    Path("d").mkdir()
    Path("d/job.json").write_text("{}")
    Path("d/bootstrap.py").write_text("mine")
    assert "job.json, bootstrap.py" in render_run(cli, "--job", "d", status=2)
    assert (Path("d/bootstrap.py").read_text(), hub.count("commit")) == ("mine", 0)
    render_run(cli)
    render_run(cli, seed=1)
    FOLDER.script.write_text("edited")
    assert "bootstrap.py" in render_run(cli, status=2)
    # As the first release left it.
    (FOLDER.path / Receipt.FILE).unlink()
    render_run(cli)
    assert [path.read_text() for path in FOLDER.path.glob("replaced-*/bootstrap.py")] == ["edited"]


def test_settings_of_another_run_than_the_repos_are_refused(cli):
    plimsoll.train(**run_settings(stop_after_steps=2))
    assert "step 2 of 6" in render_run(cli)
    assert "--seed: 0 -> 1" in render_run(cli, status=2, seed=1)


def test_code_comes_from_the_named_commit(cli, hub):
    def git(*words):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", "fork", *identity, *words], text=True).strip()

    (session := Path("fork/src/plimsoll/kaggle/session.py")).parent.mkdir(parents=True)
    shutil.copy(ROOT / "pyproject.toml", "fork")
    git("init", "--quiet")
    for text in ("first", "second"):
        session.write_text(text)
        git("add", ".")
        git("commit", "--quiet", "-m", text)
    first = git("rev-parse", "HEAD~")
    assert first in render_run(cli, "--code", f"{Path('fork').absolute().as_uri()}#{first[:10]}", engine="zero1")
    assert zipfile.ZipFile(io.BytesIO(shipped(hub, pins()["code"]))).read("plimsoll/kaggle/session.py") == b"first"
    assert any(each.startswith("deepspeed") for each in pins()["requirements"])


def test_an_installation_without_a_clone_gives_its_recorded_requirements(monkeypatch):
    (module := Path("site-packages/plimsoll/kaggle/bundle.py").absolute()).parent.mkdir(parents=True)
    monkeypatch.setattr(bundle, "__file__", str(module))
    requirements = [Requirement(text) for text in bundle.installed_code(["zero"]).requirements]
    assert {each.name for each in requirements} & {"torch", "deepspeed", "pytest"} == {"torch", "deepspeed"}
    assert not any(each.marker for each in requirements)


def test_a_script_takes_its_own_modules_along_and_asks_for_no_gpu(cli):
    Path("helper.py").write_text("")
    Path("private.py").write_text("")
    render_script(cli, "import json, helper", "--token-dataset", "none", "--", "--my_flag", "--cpu")
    job, metadata = FOLDER.job(), read_json("kaggle-job/kernel-metadata.json")
    assert sorted(job.inputs) == ["script/helper.py", "script/task.py"]
    assert job.task.commands == [["script/task.py", "--my_flag", "--cpu"]]
    assert (metadata["enable_gpu"], metadata.get("machine_shape"), metadata["dataset_sources"]) == (False, None, [])


def test_lora_brings_its_library(cli):
    render_run(cli, **dict.fromkeys(TINY), model="owner/base", lora_rank=4)
    assert any(each.startswith("peft") for each in pins()["requirements"])


def test_a_rehearsal_takes_a_local_models_tokenizer(cli):
    Path("base").mkdir()
    Path("base/config.json").write_text("{}")
    render_run(cli, **dict.fromkeys(TINY), model="base")
    assert read_json(unpacked() / "rehearsal.json")["tokenizer"] == "inputs/model/base"


def test_format_1_is_still_read():
    folder = ROOT / "tests" / "fixtures" / "kaggle-1"
    job = Job.read(folder / "job.json")
    assert (job.task.settings["max_steps"], job.session_steps) == (6, 2)
    assert JobFolder(folder).last_push(job.kernel).version == 1
    assert Beat.read(folder / "heartbeat.json").job_id == job.id


def test_nothing_here_loads_torch_or_the_kaggle_client(kaggle):
    source = "import json, sys, plimsoll.cli.kaggle, plimsoll.kaggle.session; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", source]))
    assert not {"torch", "transformers", "kaggle"} & set(modules)


def test_data_that_is_also_the_validation_data_keeps_one_name(cli):
    Path("set").mkdir()
    for seed, split in enumerate(("train", "validation")):
        ragged_file(f"set/{split}.jsonl", seed=seed)
    render_run(cli, data="set", val_data="set")
    settings = read_json(unpacked() / "run.json")
    assert settings["data"] == settings["val_data"] == "inputs/data/set"


def test_a_file_that_two_sources_name_is_sent_once_and_a_run_within_the_data_is_not(cli):
    Path("set").mkdir()
    files = [ragged_file(f"set/{name}.jsonl", seed=seed) for seed, name in enumerate("ab")]
    train("set/run", data=files[0], max_steps=1)
    render_run(cli, data="set/", val_data=files[1])
    assert [name for name in FOLDER.job().inputs if "/" in name] == [f"inputs/data/{file}" for file in files]
    assert read_json(unpacked() / "run.json")["val_data"] == "inputs/data/set/b.jsonl"


@pytest.mark.parametrize("setting", ["model", "warmstart_from"])
def test_a_run_from_an_earlier_ones_export_moves_between_this_machine_and_sessions(cli, setting, monkeypatch):
    train("earlier", data=ragged_file())
    settings = dict.fromkeys(TINY) | {setting: "earlier/final"}
    plimsoll.train(**run_settings(**settings, out="here", stop_after_steps=2))
    assert "step 2 of 6" in render_run(cli, **settings)
    with monkeypatch.context() as in_a_session:
        in_a_session.chdir(unpacked())
        assert plimsoll.train("run.json", out="run", stop_after_steps=2).step == 4
    assert "step 4 of 6" in cli("plan", *flags(run_settings(**settings)))
    assert plimsoll.train(**run_settings(**settings, out="back")).step == 6
    shutil.copytree("earlier", "another")
    assert "another run" in render_run(cli, **settings | {setting: "another/final"}, status=2)
    assert "a whole run" in render_run(cli, **settings | {setting: "earlier"}, status=2)


def test_a_run_that_is_shortened_to_its_present_step_completes(cli):
    plimsoll.train(**run_settings(out="here", stop_after_steps=2))
    assert "complete" not in render_run(cli, max_steps=2)
    plimsoll.train(**run_settings(out="here", max_steps=2))
    assert "complete, at step 2" in render_run(cli, max_steps=2)


def test_an_adapter_on_a_local_base_is_refused_since_it_would_name_a_sessions_folder(cli):
    Path("base").mkdir()
    assert "plimsoll publish base" in render_run(cli, **dict.fromkeys(TINY), model="base", lora_rank=2, status=2)
