import inspect
import pydoc
import runpy
from pathlib import Path

import jedi
import pytest

import plimsoll
from plimsoll.config.settings import FLAGS
from plimsoll.release.options import EvaluationOptions, ExportOptions, GenerationOptions
from support.processes import ROOT

SCHEMAS = {"generate": GenerationOptions, "evaluate": EvaluationOptions, "export": ExportOptions}
MEANINGS = {
    name: {key: field.description for key, field in each.model_fields.items()} for name, each in SCHEMAS.items()
}
MEANINGS |= {name: {key: about.help for key, about in FLAGS.items()} for name in ("train", "preview")}


def test_the_stub_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_settings.py"))
    assert generator["render_stub"]() == generator["STUB"].read_text(), "run `python docs/generate_settings.py`"


@pytest.mark.parametrize("name", MEANINGS)
def test_an_editor_and_help_know_every_keyword_and_its_meaning(name, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", "jedi")
    project = jedi.Project(".", sys_path=[str(Path(plimsoll.__file__).parents[1])])
    script = jedi.Script(
        f"import plimsoll\nplimsoll.{name}(", project=project, environment=jedi.InterpreterEnvironment()
    )
    (signature,), function = script.get_signatures(), getattr(plimsoll, name)
    assert [each.name for each in signature.params] == list(inspect.signature(function).parameters)
    completed = {each.name for each in script.complete()}
    for text in (signature.docstring(raw=True), pydoc.render_doc(function)):
        for keyword, meaning in MEANINGS[name].items():
            assert f"{keyword}=" in completed
            assert f"{keyword}: {meaning}" in " ".join(text.split())


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: plimsoll.generate("run", "a", max_tokens=3), "Did you mean `max_new_tokens`"),
        (lambda: plimsoll.generate("run", ["a", "b"]), "neither a text nor a list of messages"),
        (lambda: plimsoll.generate(None, "a"), "`run` is a path"),
        (lambda: plimsoll.evaluate("run", limit=0), "--limit cannot be 0"),
        (lambda: plimsoll.export("run", "model", gguf_type="q8_0"), "ends in .gguf"),
        (lambda: plimsoll.preview(rows=[{"text": "a"}]), "Rows go in `data`"),
    ],
)
def test_a_mistake_in_a_keyword_is_named(call, said):
    with pytest.raises(plimsoll.InputError, match=said):
        call()
