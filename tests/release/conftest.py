import json

import pytest

from plimsoll.cli.main import main
from plimsoll.release import clean_room, clean_room_script
from support.runs import read_json, train, write_jsonl

LINES = [f"The {thing} is {count} feet deep." for thing in ("ship", "dock", "café") for count in range(1, 13)]


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("texts") / "texts.jsonl", [{"text": line} for line in LINES])


@pytest.fixture(scope="session")
def trained(_private_cache, tmp_path_factory, texts):
    """A finished run with the byte tokenizer, which has learnt enough to write words. Tests only read it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    train(out, data=texts, val_data=texts, max_steps=60, lr=1e-2, save_every_steps=30)
    return out


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit status, and gives what it printed."""

    def call(*words, status=0):
        capsys.readouterr()
        actual = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert actual == status, printed
        assert ("\nFix: " in printed.err) == bool(status)
        return printed

    return call


@pytest.fixture
def quick_room(monkeypatch, tmp_path_factory):
    """The clean room's code with an empty cache, but in this process, which saves importing torch."""

    def ask(request):
        room = tmp_path_factory.mktemp("room")
        (room / "request").write_text(json.dumps(request))
        with monkeypatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(room))
            clean_room_script.main(room / "request", room / "answer")
        return read_json(room / "answer")

    monkeypatch.setattr(clean_room, "_load_in_new_process", ask)
