import json

import pytest

from plimsoll.cli.main import main


@pytest.fixture
def ask(capsys):
    """The answer of `plimsoll plan` to a line of flags."""

    def ask(flags):
        assert main(["plan", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return ask
