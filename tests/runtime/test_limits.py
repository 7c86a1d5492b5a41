"""The limits that docs/reliability.md states: each can be reached, and is named once passed."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import opreg
from opreg import core, ops
from opreg.proto.caffe2_pb2 import NetDef


def test_rank():
    x = np.ones((1,) * 15 + (2,), np.float32)
    assert ops.Transpose(x).shape == x.shape[::-1]
    with pytest.raises(opreg.Error, match="rank 17 is over the limit of 16"):
        ops.ExpandDims(x, dims=[0])


def nested(depth):
    net = NetDef(op=[core.CreateOperator("Not", "yes", "no")])
    for _ in range(depth - 1):
        net = NetDef(op=[core.CreateOperator("If", "yes", "no", then_net=net)])
    return net


@pytest.mark.parametrize(
    "run",
    [
        lambda net: opreg.Workspace({"yes": True}).run(net),
        lambda net: opreg.Predictor(NetDef(), net).run([True]),
        lambda net: opreg.Predictor(net.SerializeToString()).run([True]),
        lambda net: opreg.Predictor(str(net).encode()).run([True]),
    ],
    ids=["workspace", "predictor", "binary", "text"],
)
def test_nesting(run):
    run(nested(24))
    with pytest.raises(opreg.Error, match="nested more than 24 deep"):
        run(nested(25))


def test_threads(threads):
    with pytest.raises(opreg.Error, match="from 1 to 1024"):
        threads(1025)


def test_an_empty_tensor_may_be_vast():
    x = np.empty((2**40, 0), np.float32)
    assert ops.Softmax(x).shape == x.shape
    assert ops.Transpose(x).shape == x.shape[::-1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the address space")
def test_sizes_are_refused_under_a_cap_on_memory_and_time():
    script = """
        import resource, opreg
        ws = opreg.Workspace({"x": [1, 2]})
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for shape in ([2**62, 4], [2**24, 2**24, 2], [2**40 + 1], [2**30], [2**32, -1]):
            try:
                ws.run(opreg.core.CreateOperator("ConstantFill", [], "x", shape=shape))
            except opreg.Error as error:
                print(error)
        print(ws["x"])
    """
    command = [sys.executable, "-c", "import opreg.core\n" + textwrap.dedent(script)]
    lines = subprocess.check_output(command, text=True).splitlines()
    causes = ["2^48 elements", "2^48 elements", "4 TiB", "out of memory", "negative", "[1 2]"]
    assert [cause for cause, line in zip(causes, lines, strict=True) if cause not in line] == []
