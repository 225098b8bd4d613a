"""What differs in a user's installation: there is no clone, and torch's usual build comes with triton."""

import shlex
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

from plimsoll.errors import missing_extra

EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", ["zero", "qlora", "8bit", "kaggle"])
def test_the_command_for_a_missing_extra_names_its_libraries_and_no_clone(extra):
    pip, install, *wanted = shlex.split(missing_extra("It", "a library", extra).fix.split("`")[1])
    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, wanted)) == set(map(Requirement, EXTRAS[extra]))


def test_source_that_is_not_installed_names_the_missing_library():
    with mock.patch.object(metadata, "requires", side_effect=metadata.PackageNotFoundError):
        assert missing_extra("LoRA", "peft", "lora").fix == "Run `pip install peft`."


def test_tritons_objects_are_freed_at_exit_or_it_would_report_them_as_leaks():
    Path("triton.py").write_text(
        "import os\n"
        "class Binding:\n"
        "    def __del__(self, write=os.write):\n"
        "        write(1, b'freed')\n"
        "binding = Binding()\n"
        "binding.cycle = binding\n"
    )
    program = "from plimsoll.libraries import loading_for_good\nwith loading_for_good():\n    import triton"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout == b"freed"
