"""`plimsoll train`, as a command or as a rank that the user's own torchrun started."""

import os
import time
from collections.abc import Sequence

from plimsoll import api
from plimsoll.cli.flags import parse_flags
from plimsoll.console import never_fail_to_print
from plimsoll.errors import PlimsollError
from plimsoll.launch import worker
from plimsoll.training.notes import notes_of_this_launch


def run(argv: Sequence[str]) -> int:
    never_fail_to_print()
    if "RANK" not in os.environ:
        api.start(parse_flags(argv))
        return 0
    notes = notes_of_this_launch()
    notes.first("started", time.monotonic())
    try:
        settings = parse_flags(argv)
    except PlimsollError as error:
        worker.fail(error, notes)
    return worker.work(settings, notes)
