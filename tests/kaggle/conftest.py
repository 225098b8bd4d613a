import pytest


@pytest.fixture
def kaggle(hub, tmp_path_factory):
    """A loopback Kaggle beside the loopback Hub. The client must not be imported without it."""
    from support.kaggle import Kaggle

    with Kaggle().in_use(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def cli(kaggle, capsys):
    """Runs `plimsoll kaggle ...` in this process, checks its exit status, and gives what it printed."""
    from plimsoll.cli.main import main

    def call(*words, status=0):
        capsys.readouterr()
        actual = main(["kaggle", *map(str, words)])
        output = "".join(capsys.readouterr())
        assert actual == status, output
        return output

    return call
