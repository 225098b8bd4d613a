"""What a test expects to happen in any of its processes, kept in files because a fault may kill the one that knows."""

import os
from pathlib import Path

VARIABLE = "PLIMSOLL_TEST_LEDGER"


def expect(name):
    """Gives the function that says it has happened. Outside the tests, as in a probe, no ledger is kept."""
    if VARIABLE not in os.environ:
        return lambda: None
    Path(os.environ[VARIABLE], f"{name}.expected").touch()
    return Path(os.environ[VARIABLE], f"{name}.seen").touch


def settle():
    """What was expected and has not happened. The ledger is empty afterwards."""
    entries = set(Path(os.environ[VARIABLE]).iterdir())
    for entry in entries:
        entry.unlink()
    return sorted(entry.stem for entry in entries if entry.with_suffix(".seen") not in entries)
