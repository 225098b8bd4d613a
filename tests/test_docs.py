"""The manual is run as it is written, but that models are shrunk and training stops after a step."""

import re
import runpy
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest

import plimsoll
import plimsoll.plan
from plimsoll.cli.flags import build_parser
from plimsoll.cli.main import main
from support import manual
from support.processes import ROOT
from support.runs import flags

TINY = {"layers": 1, "hidden": 32, "heads": 2, "kv_heads": 2, "ffn": 32}
# They install, test or measure, and CI or the benchmarks page answers for them.
ELSEWHERE = ("make", "pip", "export", "pytest")


def name_of(path):
    return path.name


def shrunk(words):
    if words[0] != "train" or "--dry-run" in words:
        return words
    step = {"batch_tokens": 1024} if {"ounce100m", "config/ounce100m.toml"} & {*words} else {"batch_size": 2}
    is_new_model = "--preset" in words or "--config" in words
    return [*words, *flags({"max_steps": 1} | step | (TINY if is_new_model else {}))]


def run_script(path, words):
    with mock.patch.object(sys, "argv", [path, *words]), pytest.raises(SystemExit) as ended:
        runpy.run_path(path, run_name="__main__")
    return ended.value.code


@pytest.fixture
def reader(hub, kaggle, warm_python, monkeypatch):
    for extra in ("kaggle", "peft", "gguf", "lm_eval", "tensorboard"):
        if not find_spec(extra):
            pytest.skip(f"{extra} is not installed")
    manual.lay_out_files()
    manual.fill_hub(hub)
    monkeypatch.setattr("plimsoll.release.clean_room.sys", SimpleNamespace(executable=warm_python))
    # The search for the longest sample is most of a plan's time. tests/preflight/ has it.
    monkeypatch.setattr("plimsoll.training.probe.estimate.Estimate.longest_sample", lambda _: 0)
    # These two last as long as a session does. tests/kaggle/ runs them to their ends.
    with mock.patch("plimsoll.cli.kaggle.rehearse"), mock.patch("plimsoll.kaggle.driver.Driver.run"):
        yield


def runnable(page):
    return [w for w in manual.commands(page) if w[0] not in ELSEWHERE and not w[1].startswith("probes/")]


@pytest.mark.parametrize("page", [page for page in manual.PAGES if runnable(page)], ids=name_of)
def test_every_command_runs(page, reader, capsys):
    manual.lay_out_runs(page)
    for program, *words in runnable(page):
        status = {"plimsoll": lambda w: main(shrunk(w)), "python": lambda w: run_script(w[0], w[1:])}[program](words)
        assert status == 0, (words, capsys.readouterr())


def test_the_python_examples_run_and_give_what_their_comments_say(reader, capsys):
    *training, arithmetic = (block for page in manual.PAGES for block in manual.blocks(page, "python"))
    exec("\n".join(training), names := {})
    assert "\nruns/mine/final " in capsys.readouterr().out
    assert names["losses"] and names["perplexity"] > 1 and names["first"].targets
    lines = [line.split("  # ") for line in arithmetic.splitlines() if "  # " in line]
    assert len(lines) == 4
    for call, said in lines:
        assert eval(call, vars(plimsoll.plan).copy()) == pytest.approx(float(said), rel=5e-3)


def test_the_api_page_has_the_public_names_and_no_others():
    text = (ROOT / "docs" / "api.md").read_text()
    assert set(re.findall(r"`plimsoll\.(\w+)", text)) == {*plimsoll.__all__, "plan"}
    assert set(re.findall(r"^\| `(\w+)\(", text, re.MULTILINE)) == set(plimsoll.plan.__all__)


@pytest.mark.parametrize("page", manual.PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings], link


def test_every_flag_in_the_table_for_other_trainers_exists():
    by_hand = (ROOT / "docs" / "migrating.md").read_text().partition("\n## By hand\n")[2]
    rows = [line for line in by_hand.splitlines() if line.startswith("|")]
    # Ours open a code span. Theirs do not, as in `accelerate launch --num_processes`.
    named = set(re.findall(r"`(--[\w-]+)", "\n".join(rows)))
    assert {"--accum", "--lr", "--no-grad-ckpt"} <= named
    assert named - set(re.findall(r"(?:^  |, )(--[\w-]+)", build_parser().format_help(), re.MULTILINE)) == set()


def test_the_settings_page_is_current():
    rendered = runpy.run_path(str(ROOT / "docs" / "generate_settings.py"))["render"]()
    assert rendered == (ROOT / "docs" / "settings.md").read_text(), "run `python docs/generate_settings.py`"


def test_the_table_of_families_is_that_of_the_records():
    rendered = runpy.run_path(str(ROOT / "docs" / "generate_families.py"))["render"]()
    assert rendered == (ROOT / "docs" / "models.md").read_text(), "run `python docs/generate_families.py`"


@pytest.mark.parametrize(
    "recipe", sorted(p for p in (ROOT / "config").rglob("*.*") if ".py" not in p.suffix), ids=name_of
)
def test_every_recipe_passes_a_dry_run(recipe, capsys):
    if recipe.parent.name == "mixes":
        words, expected = ["mix", recipe, "--dry-run"], "Held out"
    elif recipe.suffix == ".toml":
        words, expected = ["train", "--config", recipe, "--dry-run"], "parameters"
    elif recipe.suffix == ".yaml":
        words, expected = ["plan", recipe], "655,652"
    else:
        words, expected = ["train", "--model", recipe, "--dry-run"], "parameters"
    assert main([str(word) for word in words]) == 0
    assert expected in capsys.readouterr().out
