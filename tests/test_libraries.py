import sys
from importlib.util import find_spec

import pytest

from support.processes import run


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
def test_bitsandbytes_loads_in_silence(hub):
    """peft imports it for any LoRA run. On a CPU with AVX-512 BF16 it then asks for a kernel from the Hub."""
    program = "from plimsoll.libraries import quieten_libraries; quieten_libraries(); import bitsandbytes"
    finished = run([sys.executable, "-c", program])
    assert (finished.status, finished.output) == (0, "")
