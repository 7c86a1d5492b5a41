"""Loading C++ plug-ins. CI also builds examples/custom_operator, through CMake."""

import os
import subprocess

import numpy as np
import pytest

import opreg
from opreg import core, dyndep

SOURCE = """
#include <opreg/core/operator.h>
using namespace opreg;
static void run(RunContext& c) { std::fill_n(c.output<float>(0), c.output(0).size(), 7.f); }
OPREG_OPERATOR(%s).input("X", DType::Float32, "").output("Y", "").plan(plan_like_input).cpu(run);
%s
"""


def build(folder, name, extra="", flags=()):
    include, library = opreg.get_include(), folder / f"lib{name}.so"
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++17",
        "-shared",
        "-fPIC",
        *flags,
        "-o",
        library,
    ]
    command += [f"-I{include}", f"-I{include}/opreg", "-xc++", "-", f"-L{include}/..", "-lopreg"]
    subprocess.run(command, input=SOURCE % (name, extra), text=True, check=True)
    return library


def test_a_plug_in_adds_operators_and_engines(tmp_path):
    library = build(
        tmp_path,
        "TestSevens",
        'OPREG_EXTEND(Softmax).kernel(DeviceType::CPU, "SEVEN", Kernel(run, DType::Float32));',
    )
    dyndep.InitOpsLibrary(str(library))
    opreg.load_library(library)
    x = np.zeros((1, 2), np.float32)
    assert opreg.ops.TestSevens(x).tolist() == [[7, 7]]
    assert opreg.ops.Softmax(x, engine="ABSENT,SEVEN").tolist() == [[7, 7]]
    assert (
        opreg.ops.Softmax(x).tolist()
        == opreg.ops.Softmax(x.astype(float), engine="SEVEN").tolist()
        == [[0.5, 0.5]]
    )


def test_a_duplicate_name_refuses_the_whole_library(tmp_path):
    library = build(
        tmp_path, "TestInnocent", "OPREG_OPERATOR(Relu).plan(plan_like_input).cpu(run);"
    )
    for _ in range(2):
        with pytest.raises(opreg.Error, match="Relu is already registered"):
            opreg.load_library(library)
    assert not core.IsOperator("TestInnocent")


def test_another_abi_is_refused(tmp_path):
    with pytest.raises(opreg.Error, match=r"another ABI.*Rebuild"):
        opreg.load_library(build(tmp_path, "TestStale", flags=["-DOPREG_ABI=999"]))


def test_what_is_not_a_library_is_refused(tmp_path):
    with pytest.raises(opreg.Error, match="no such file"):
        opreg.load_library(tmp_path / "absent.so")
    with pytest.raises(opreg.Error, match="cannot load"):
        opreg.load_library(__file__)
