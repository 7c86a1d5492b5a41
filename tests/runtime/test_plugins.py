"""Loading C++ plug-ins. CI also builds examples/custom_operator, through CMake."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT

import opreg
from opreg import core, dyndep

SOURCE = """
#include <opreg/core/operator.h>
#include <opreg/core/traits.h>
using namespace opreg;
static void run(RunContext& c) { std::fill_n(c.output<float>(0), c.output(0).size(), 7.f); }
OPREG_OPERATOR(%s).input("X", DType::Float32, "").output("Y", "").plan(plan_like_input).cpu(run);
%s
"""


def build(folder, name, extra="", flags=()):
    include, library = opreg.get_include(), folder / f"lib{name}.so"
    command = [
        os.environ.get("CXX", "c++"),
        *os.environ.get("CXXFLAGS", "").split(),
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


def test_the_passes_act_on_a_plug_ins_traits(tmp_path):
    declaration = """OPREG_OPERATOR(TestPointwise).input("X", DType::Float32, "").output("Y", "")
        .trait(traits::kPointwise).plan(plan_like_input).cpu(run);"""
    opreg.load_library(build(tmp_path, "TestOpaque", declaration))
    for op_type, position in (("TestOpaque", 3), ("TestPointwise", 2)):
        net = core.Net("net")
        net.add_operator(op_type, net.Conv(["x", "w"]))
        fast = opreg.optimize(net, opreg.Workspace({"w": np.ones((2, 2, 1, 1), np.float32)}))
        assert [op.type for op in fast.op].index(op_type) == position  # After NHWC2NCHW, or before.


def test_a_duplicate_name_refuses_the_whole_library(tmp_path):
    library = build(
        tmp_path, "TestInnocent", "OPREG_OPERATOR(Relu).plan(plan_like_input).cpu(run);"
    )
    for _ in range(2):
        with pytest.raises(opreg.Error, match="Relu is already registered"):
            opreg.load_library(library)
    assert not core.IsOperator("TestInnocent")


def test_another_abi_is_refused(tmp_path):
    (tmp_path / "opreg").mkdir()
    header = Path(opreg.get_include(), "opreg/abi.h").read_text()
    (tmp_path / "opreg/abi.h").write_text(header.replace("::abi_", "::abi_old_"))
    with pytest.raises(opreg.Error, match=r"another ABI.*Rebuild"):
        opreg.load_library(build(tmp_path, "TestStale", flags=[f"-I{tmp_path}"]))
    assert not core.IsOperator("TestStale")


def test_the_abi_number_follows_the_installed_headers_alone(tmp_path):
    program = Path(pytest.importorskip("cmake").CMAKE_BIN_DIR) / "cmake"
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")

    def abi_after_changing(name):
        with open(tmp_path / "csrc" / name, "a") as header:
            header.write("struct Added;\n")
        script = ROOT / "tools/PluginHeaders.cmake"
        subprocess.run(
            [program, f"-DROOT={tmp_path}", f"-DOUT={tmp_path}", "-P", script], check=True
        )
        return (tmp_path / "abi.cc").read_text()

    first, second, third = map(abi_after_changing, ["core/net.h", "core/net.h", "core/shape.h"])
    assert first == second != third
    assert not (tmp_path / "include/opreg/core/net.h").exists()


BORROWING = """
#include <atomic>
#include <thread>
static std::atomic<int> teams{0};
static void lend(void (*work)(void*), void* data, int threads) {
  ++teams;
  std::vector<std::thread> others;
  for (int i = 1; i < threads; ++i) others.emplace_back(work, data);
  work(data);
  for (std::thread& each : others) each.join();
}
static void borrow(RunContext& c) {
  const BorrowedThreads threads(lend, 5);
  float* y = c.output<float>(0);
  std::atomic<int> sum{0};
  parallel_tasks(100, [&](int64_t i) { parallel_tasks(2, [&](int64_t) { sum += i; }); });
  y[0] = sum, y[1] = teams, y[2] = task_count(1000, 1);
  parallel_tasks(9, [&](int64_t i) { OPREG_CHECK(i != *c.input<float>(0), "task ", i); });
}
OPREG_EXTEND(Relu).kernel(DeviceType::CPU, "BORROW", Kernel(borrow, DType::Float32));
"""


def test_loops_run_on_borrowed_threads(tmp_path):
    opreg.load_library(build(tmp_path, "TestBorrowing", BORROWING, ["-pthread"]))
    before = opreg.get_num_threads()
    assert opreg.ops.Relu(np.float32([-1] * 3), engine="BORROW").tolist() == [9900, 1, 5]
    with pytest.raises(opreg.Error, match="task 7"):
        opreg.ops.Relu(np.float32([7] * 3), engine="BORROW")
    assert opreg.get_num_threads() == before


def test_what_is_not_a_library_is_refused(tmp_path):
    with pytest.raises(opreg.Error, match="no such file"):
        opreg.load_library(tmp_path / "absent.so")
    with pytest.raises(opreg.Error, match="cannot load"):
        opreg.load_library(__file__)
