from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.config.parsing import load_settings
from plimsoll.config.recipes import MIXES, PLANS, RUNS, recipes_in
from support.processes import ROOT


def test_the_checkouts_paths_lead_to_the_packages_recipes():
    linked = {path.resolve() for path in (ROOT / "config").rglob("*") if path.suffix in (".toml", ".yaml")}
    assert linked == {path.resolve() for path in recipes_in(RUNS, MIXES, PLANS).values()}


def test_a_name_is_a_recipe_whatever_lies_in_the_working_directory():
    Path("dpo").mkdir()
    Path("dpo.toml").write_text("lr = 1")
    settings = load_settings("dpo", {"data": "mine.jsonl"})
    assert (settings.objective, settings.data) == ("dpo", ("mine.jsonl",))
    assert load_settings("dpo.toml", {}).given() == {"lr": 1}


@pytest.mark.parametrize(
    ("words", "name"), [("train --config", "qlora"), ("mix --dry-run", "pretrain-1b"), ("plan", "olmo3-32b")]
)
def test_an_unknown_name_gets_the_list(words, name, capsys):
    assert main([*words.split(), "nope"]) == 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("words", ["mix pretrain-1b --dry-run", "plan olmo3-32b"])
def test_other_commands_take_names_too(words):
    assert main(words.split()) == 0
