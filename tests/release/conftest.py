import pytest

from plimsoll.cli.main import main
from support.runs import train, write_jsonl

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
