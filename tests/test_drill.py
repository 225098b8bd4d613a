import sys

import pytest

from support.processes import ROOT, run


def test_a_short_drill():
    pytest.importorskip("deepspeed")
    finished = run([sys.executable, ROOT / "probes" / "drill.py", "--faults", 8])
    assert finished.status == 0, finished.output
    assert "each final weight within" in finished.output
