import pytest

from support.processes import ROOT, run


def test_a_short_drill(warm_python, warm_ranks):
    pytest.importorskip("deepspeed")
    finished = run([warm_python, ROOT / "probes" / "drill.py", "--faults", 8])
    assert finished.status == 0, finished.output
    assert "each final weight within" in finished.output
