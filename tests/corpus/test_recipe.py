"""Recipes as people write them."""

import json
from pathlib import Path

import pytest

from plimsoll import InputError
from plimsoll.corpus.recipe import distinct_names, load_recipe
from support.processes import ROOT

PLAIN = {"budget_tokens": 2_000_000, "val_frac": 0.0006, "sources": [{"data": "café.csv", "config": "no", "weight": 2}]}
SPELLINGS = {
    "a.toml": 'Budget-Tokens = "2M"\nval_frac = 6e-4\n[[sources]]\ndata = "café.csv"\nconfig = "no"\nweight = 2\n',
    "a.yaml": "budget tokens: 2e6\nval_frac: 6e-4\nlicense:\nsources:\n- {Data: café.csv, config: no, weight: 2}\n",
    "pasted.yml": "```\nbudget_tokens:\xa02M\nval_frac: 6e-4\nsources: [{data: café.csv, config: no, weight: 2}]\n```",
    "merged.yaml": "<<: [{budget_tokens: 2M, val_frac: 0.1}]\nval_frac: 6e-4\n"
    "sources: [{<<: {data: café.csv, config: no}, weight: 2}]",
    "remarks.json": f"// mine\n{json.dumps(PLAIN)[:-1]},\n}}",
    "a.JSON": json.dumps(PLAIN, ensure_ascii=False),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_one_recipe(name, encoding):
    Path(name).write_text(SPELLINGS[name], encoding=encoding, newline="\r\n")
    assert load_recipe(Path(name), {}) == load_recipe(None, PLAIN)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", '[[sources]]\ndata = "a"\n[[sources]]\ndata = "b"\nwieght = 1', "entry 2: .* did you mean `weight`"),
        ("a.toml", '[[sources]]\ndata = "a"\nweight = 0', "`weight`: input should be greater than 0"),
        ("a.toml", '[[sources]]\ndata = "a"\nprompt_field = "q"', "`prompt_field` with `response_field`"),
        ("a.toml", "[[sources]]\nweight = 1", "`data`: field required"),
        ("a.toml", 'budget_tokens = "lots"', "a whole number such as"),
        ("a.toml", "near_duplicates = true", "`near_duplicates`"),
        ("a.toml", "sources = ", "cannot be parsed"),
        ("a.yaml", "val_frac: 0\nval-frac: 0.1", "given twice"),
        ("a.json", "[]", "expected names"),
        ("a.ini", "", "\n.*Name the file .toml"),
    ],
)
def test_a_mistake_is_named_with_its_place(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}".replace(" did", r" \(did")):
        load_recipe(Path(name), {})


def test_quotas_add_up_to_the_budget_and_names_are_distinct():
    sources = [{"data": f"/{name}/train.jsonl", "weight": w} for name, w in (("a", 0.1), ("b", 0.2), ("c", 0.7))]
    recipe = load_recipe(None, {"budget_tokens": "1B", "sources": sources})
    assert recipe.quotas() == [100_000_000, 200_000_000, 700_000_000]
    assert distinct_names(recipe.sources) == ["train.jsonl", "train.jsonl (2)", "train.jsonl (3)"]


@pytest.mark.parametrize("path", sorted((ROOT / "config" / "mixes").iterdir()), ids=lambda path: path.name)
def test_the_recipes_that_are_shipped_load_and_survive_a_dump(path):
    recipe = load_recipe(path, {})
    Path("dump.json").write_text(recipe.model_dump_json())
    assert recipe.sources
    assert load_recipe(Path("dump.json"), {}) == recipe
