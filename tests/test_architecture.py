"""What docs/architecture.md says of the source, checked against the source and against traces of a real run."""

import ast
import re
import sys
import threading
import tomllib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest

import plimsoll
from plimsoll.config.settings import Settings
from plimsoll.engine import optimizers
from plimsoll.engine.specs import ENGINES, OPTIMIZERS
from plimsoll.training import job, monitor, same_run
from plimsoll.training.checkpointer import Checkpointer
from support.faults import on_step
from support.runs import ragged_file, train

SOURCE = Path(plimsoll.__file__).parent
ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/architecture.md").read_text()
TREES = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}


def files_named_in(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return {name for line in section.splitlines() if re.match(r"\d+\. |   ", line) for name in names_in(line)}


def names_in(text):
    return set(re.findall(r"`([\w/]+\.py)`", text))


class Trace:
    """The source files in which any thread runs code while it `is_on`."""

    def __init__(self):
        self.files, self.is_on = set(), False

    def __call__(self, frame, event, _):
        if self.is_on and event == "call" and (path := Path(frame.f_code.co_filename)).is_relative_to(SOURCE):
            self.files.add(path.relative_to(SOURCE).as_posix())

    def of(self, owner, name):
        real = getattr(owner, name)

        def traced(*arguments, **options):
            was_on, self.is_on = self.is_on, True
            try:
                return real(*arguments, **options)
            finally:
                self.is_on = was_on

        return mock.patch.object(owner, name, traced)


@contextmanager
def tracing():
    trace = Trace()
    sys.setprofile(trace), threading.setprofile(trace)
    try:
        yield trace
    finally:
        sys.setprofile(None), threading.setprofile(None)


def test_a_step_runs_in_the_15_files_that_the_page_names(monkeypatch):
    monkeypatch.setattr(monitor, "_SECONDS_BETWEEN_LINES", 1e9)

    def switch(step, _):
        trace.is_on = step.number in (2, 3)

    with tracing() as trace, on_step("after", switch):
        train("run", data=ragged_file(), micro_tokens=64)
    assert trace.files == files_named_in("The way of a step")
    assert len(trace.files) <= 15


def test_a_resume_runs_in_the_12_files_that_the_page_names():
    train("run", data=ragged_file(), stop_after_steps=2)
    with (
        tracing() as trace,
        trace.of(Checkpointer, "find"),
        trace.of(same_run, "settled"),
        trace.of(same_run, "require_same_run"),
        trace.of(same_run, "with_base_revision"),
        trace.of(same_run, "total_steps"),
        trace.of(Checkpointer, "weights_of"),
        trace.of(Checkpointer, "restore"),
        trace.of(job, "carried_over"),
    ):
        train("run", data=ragged_file())
    assert trace.files == files_named_in("The way of a resume")
    assert len(trace.files) <= 12


def test_every_file_that_the_page_names_exists():
    assert [name for name in names_in(PAGE) if name not in TREES and not (ROOT / name).exists()] == []


def strings_in(tree):
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_no_string_names_a_higher_package():
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    depth = {name: number for number, layer in enumerate(layers) for name in layer.split(" | ")}
    for file, tree in TREES.items():
        own = re.split(r"[/.]", file)[0]
        named = {name for text in strings_in(tree) for name in re.findall(r"\bplimsoll\.(\w+)", text)} & depth.keys()
        assert all(name == own or depth[name] > depth.get(own, -1) for name in named), file


def test_only_the_engines_and_the_schema_spell_an_engines_name():
    spelling = {file for file, tree in TREES.items() if ENGINES.keys() & set(strings_in(tree))}
    assert {file for file in spelling if not file.startswith("engine/")} == {"config/settings.py"}


def test_each_public_type_has_a_name_of_its_own():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


@pytest.mark.parametrize(
    ("setting", "table"), [("engine", ENGINES), ("optim", OPTIMIZERS), ("optim", optimizers._BUILDERS)]
)
def test_every_choice_of_a_setting_has_its_entry(setting, table):
    assert set(get_args(Settings.model_fields[setting].annotation)) - {"auto"} == table.keys()
