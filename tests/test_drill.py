import os

import pytest

from support import ledger
from support.processes import ROOT, run


@pytest.mark.slow
def test_a_short_drill(warm_python, warm_ranks):
    pytest.importorskip("deepspeed")
    # A launch that stops on a signal does not reach its later faults. The drill counts those that struck.
    environment = {name: value for name, value in os.environ.items() if name != ledger.VARIABLE}
    finished = run([warm_python, ROOT / "probes" / "drill.py", "--faults", 8], environment=environment)
    assert finished.status == 0, finished.output
    assert "Ctrl-C through a pipe" in finished.output
    assert "each final weight within" in finished.output
