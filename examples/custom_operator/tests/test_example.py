import subprocess
import sys

import opreg_example.records  # noqa: F401
import pytest

import opreg.ops
from opreg.testing import check_operator


@pytest.mark.parametrize("name", [n for n in dir(opreg.ops) if "Lion" in n] + ["Squareplus"])
def test_record(name):
    assert check_operator(name) > 0


def test_the_entry_point_loads_the_plug_in():
    code = "import opreg; print(opreg.ops.Squareplus(0.0))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0\n"
