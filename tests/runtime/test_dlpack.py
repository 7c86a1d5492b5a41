"""DLPack in and out, with NumPy as the other side."""

import gc
import weakref

import numpy as np
import pytest

import opreg
from opreg import core

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.3.0", reason="NumPy's DLPack is of an older version"
)

NEGATE = core.CreateOperator("Negative", "x", "x")


class Foreign:
    def __init__(self, array, **forced):
        self.array, self.forced = array, forced

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.forced)


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def read_only():
    array = np.ones(2)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("copy", [None, False, True])
def test_an_export_is_writable_and_is_a_copy_only_on_request(copy):
    ws = opreg.Workspace({"x": np.ones(2)})
    np.from_dlpack(ws.tensor("x"), device="cpu", copy=copy)[0] = 5
    assert ws["x"].tolist() == ([1, 1] if copy else [5, 1])


def test_read_only_memory_stays_so_both_ways():
    ws, array = opreg.Workspace(), read_only()
    ws.share("x", Foreign(array))
    exported = np.from_dlpack(ws.tensor("x"))
    assert np.shares_memory(exported, array) and not exported.flags.writeable
    assert np.from_dlpack(ws.tensor("x"), copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        ws.tensor("x").__dlpack__()
    ws.run(NEGATE)
    assert (array.tolist(), ws["x"].tolist()) == ([1, 1], [-1, -1])


@pytest.mark.parametrize(
    ("version", "name"),
    [(None, "dltensor"), ((0, 8), "dltensor"), ((2, 0), "dltensor_versioned")],
)
def test_the_capsule_is_of_a_version_that_the_consumer_reads(version, name):
    tensor = opreg.Workspace({"x": 1}).tensor("x")
    assert f'"{name}"' in repr(tensor.__dlpack__(max_version=version))


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (1, {"dl_device": (2, 0), "copy": False}, "needs a copy"),
        (1, {"dl_device": (8, 0)}, "device"),
        (1, {"stream": 1}, "not a stream of cpu"),
        ("text", {}, "cannot carry"),
    ],
)
def test_an_export_that_cannot_be_made_is_a_buffer_error(value, options, message):
    with pytest.raises(BufferError, match=message) as caught:
        opreg.Workspace({"x": value}).tensor("x").__dlpack__(**options)
    assert isinstance(caught.value, opreg.Error)


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError):
        opreg.Workspace({"x": 1}).tensor("x").__dlpack__(cpoy=True)


@pytest.mark.parametrize("producer", [Foreign, Unversioned])
def test_imported_memory_is_updated_and_then_let_go(producer):
    ws, array = opreg.Workspace(), np.ones(2)
    ws.share("x", producer(array))
    ws.run(NEGATE)
    assert array.tolist() == [-1, -1]
    alive, unused = weakref.ref(array), ws.tensor("x").__dlpack__(max_version=(1, 0))
    del array, ws
    assert alive() is not None
    del unused
    gc.collect()
    assert alive() is None


def test_a_copy_is_not_taken_for_shared_memory():
    with pytest.raises(opreg.Error, match="as a copy"):
        opreg.Workspace().share("x", Foreign(np.ones(2), copy=True))
