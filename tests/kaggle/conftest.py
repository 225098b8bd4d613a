import pytest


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
