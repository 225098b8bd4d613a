"""Many cases in one torchrun launch, since the launch costs more than all of them.

A test module lists its cases in a `Cases`. Each is a function that every rank calls, in a folder that they share.
"""

import gc
import json
import os
import runpy
import sys
from pathlib import Path

from plimsoll import PlimsollError
from plimsoll.launch.launcher import die_with_parent
from plimsoll.libraries import loading_for_good
from support.processes import run, torchrun


class Cases:
    def __init__(self):
        self.functions = {}

    def add(self, function, name=None):
        self.functions[name or function.__name__] = function
        return function

    def launch(self, module_file, variable, nproc, folder):
        """What each case returned or raised, on each rank."""
        finished = run(torchrun(nproc, "-m", "support.ranks", module_file, variable), cwd=folder)
        assert finished.status == 0, finished.output
        by_rank = [json.loads((folder / f"{variable}-{rank}.json").read_text()) for rank in range(nproc)]
        return {name: [outcomes[name] for outcomes in by_rank] for name in self.functions}


def _run_cases(module_file, variable):
    die_with_parent()
    outcomes = {}
    with loading_for_good():
        from support.runs import without_reports
        from support.shortcuts import collect_cycles_seldom

        without_reports().start()
        cases = runpy.run_path(module_file)[variable]
    collect_cycles_seldom()
    for name, function in cases.functions.items():
        gc.collect()
        gc.freeze()
        print(f"--- {name}", flush=True)
        try:
            outcomes[name] = function()
        except PlimsollError as error:
            outcomes[name] = {"status": error.exit_status, "error": str(error)}
    Path(f"{variable}-{os.environ['RANK']}.json").write_text(json.dumps(outcomes, default=str))


if __name__ == "__main__":
    _run_cases(*sys.argv[1:])
