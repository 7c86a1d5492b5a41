"""Load and memory that something else can see."""

import tracemalloc

import numpy as np
import pytest

import opreg
from opreg.core import CreateOperator
from opreg.io import save_weights
from opreg.io.checkpoint import restoring

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")


def load(ws, **arrays):
    save_weights(arrays, "saved.minidb")
    ws.run(CreateOperator("Load", [], [], db="saved.minidb", load_all=1))


class Lender:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@pytest.fixture(params=["array", "map", "dlpack"])
def lent(request):
    """A workspace, and the memory of its blob "table"."""
    ws, memory = opreg.Workspace({"a": [0.0]}), np.zeros((2, 3), np.float32)
    if request.param == "map":
        memory = np.memmap("table.bin", np.float32, "w+", shape=(2, 3))
    ws.share("table", Lender(memory) if request.param == "dlpack" else memory)
    return ws, memory


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_shared_memory_is_filled_and_stays_the_blobs(lent, dtype):
    ws, memory = lent
    load(ws, table=np.full((2, 3), 2, dtype))
    assert (memory == 2).all() and np.shares_memory(ws.view("table"), memory)


@pytest.mark.parametrize("value", [np.ones((3, 2), np.float32), np.ones((2, 3)), b"text"])
def test_shared_memory_that_cannot_hold_the_value_is_refused(lent, value):
    ws, memory = lent
    with pytest.raises(opreg.Error, match=r"'table' is shared memory of float32\[2, 3\]"):
        load(ws, a=[1.0], table=value)
    assert not memory.any() and ws["a"] == 0
    del ws["table"]
    load(ws, table=value)
    assert ws["table"].shape == np.shape(value)


def test_a_blob_that_has_left_shared_memory_is_replaced(lent):
    ws, memory = lent
    ws["table"] = np.ones(5)
    load(ws, table=np.ones(7))
    load(ws, table=np.ones(9, np.float16))
    assert ws["table"].dtype == np.float16 and not memory.any()


def test_whoever_borrows_a_blob_sees_it_loaded():
    ws, worker = opreg.Workspace({"w": np.zeros(2)}), opreg.Workspace()
    worker.share("w", ws.tensor("w"))
    load(ws, w=np.ones(2))
    assert worker["w"].all()


def test_what_is_loaded_is_the_workspaces_own_to_optimize():
    ws, net = opreg.Workspace(), opreg.core.Net("net")
    load(ws, w=np.ones((16, 3), np.float32))
    net.FC(["x", "w"], "y")
    assert [op.type for op in opreg.optimize(net, ws).op] == ["FusedFC"]


@pytest.mark.parametrize("second", [1, 2])
def test_aliases_get_their_own_values(second):
    ws, memory = opreg.Workspace(), np.memmap("table.bin", np.int64, "w+", shape=2)
    ws.share("a", memory)
    ws.share("b", memory[1:])
    load(ws, a=np.int64([0, 1]), b=np.int64([second]))
    assert (ws["a"].tolist(), ws["b"].tolist()) == ([0, 1], [second])
    assert np.shares_memory(ws.view("a"), ws.view("b")) == (second == 1)


def test_a_mapped_table_is_never_held_in_memory(monkeypatch):
    monkeypatch.delattr(restoring, "tensor_memory")  # What it allocates, tracemalloc cannot see.
    ws, table = opreg.Workspace(), np.memmap("table.bin", np.float32, "w+", shape=10**6)
    source = opreg.Workspace({"table": np.arange(10**6, dtype=np.float32)})
    source.run(CreateOperator("Save", "table", [], db="saved", chunk_size=10**4))
    ws.share("table", table)
    tracemalloc.start()
    ws.run(CreateOperator("Load", [], "table", db="saved"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 10 and (table == source["table"]).all()

    table[:] = 0
    with open("saved", "r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    with pytest.raises(opreg.Error, match="checksum"):
        ws.run(CreateOperator("Load", [], "table", db="saved"))
    assert not table.any()


def test_a_mapped_table_is_not_filled_from_a_later_save(monkeypatch):
    ws, table = opreg.Workspace(), np.memmap("table.bin", np.float64, "w+", shape=2)
    ws.share("table", table)
    read = restoring.read_checkpoint

    def read_and_replace(*args):
        checkpoint = read(*args)
        save_weights({"table": np.full(2, 2.0)}, "saved.minidb")
        return checkpoint

    monkeypatch.setattr(restoring, "read_checkpoint", read_and_replace)
    with pytest.raises(opreg.Error, match="replaced while"):
        load(ws, table=np.ones(2))
    assert not table.any()
