"""Caffe2's base class for tests, and its helpers."""

import os
import shutil
import tempfile
import unittest
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from opreg.compat.handles import WorkspaceHandle
from opreg.graph.net import Net
from opreg.graph.tensors import Array
from opreg.runtime import current

__all__ = [
    "TestCase",
    "caffe2_flaky",
    "get_default_test_flags",
    "is_flaky_test_mode",
    "numOps",
    "randBlob",
    "randBlobFloat32",
    "randBlobsFloat32",
    "rand_array",
    "str_compare",
]

F = TypeVar("F", bound=Callable[..., Any])


def rand_array(*dims: int) -> Array:
    return np.array(np.random.uniform(-0.5, 0.5, dims), np.float32)


def randBlob(name: str, type: Any, *dims: int, offset: float = 0.0) -> None:
    current.current_workspace()[name] = np.random.uniform(offset, offset + 1, dims).astype(type)


def randBlobFloat32(name: str, *dims: int, **kwargs: float) -> None:
    randBlob(name, np.float32, *dims, **kwargs)


def randBlobsFloat32(names: Iterable[str], *dims: int, **kwargs: float) -> None:
    for name in names:
        randBlobFloat32(name, *dims, **kwargs)


def numOps(net: Net) -> int:
    return len(net.Proto().op)


def str_compare(a: str | bytes, b: str | bytes, encoding: str = "utf8") -> bool:
    left, right = (text.decode(encoding) if isinstance(text, bytes) else text for text in (a, b))
    return left == right


def get_default_test_flags() -> list[str]:
    return ["caffe2"]


def is_flaky_test_mode() -> bool:
    return os.environ.get("CAFFE2_RUN_FLAKY_TESTS") == "1"


def caffe2_flaky(test_method: F) -> F:
    """Run the test only when CAFFE2_RUN_FLAKY_TESTS is 1."""
    return unittest.skipUnless(is_flaky_test_mode(), "marked as flaky")(test_method)


class TestCase(unittest.TestCase):
    """Each test starts with the current workspace empty, and a second one in `self.ws`."""

    # Python 3.12 dropped these spellings, which Caffe2's tests use.
    assertEquals = unittest.TestCase.assertEqual
    assertNotEquals = unittest.TestCase.assertNotEqual
    assertAlmostEquals = unittest.TestCase.assertAlmostEqual
    assertRaisesRegexp = unittest.TestCase.assertRaisesRegex

    def setUp(self) -> None:
        self.ws = WorkspaceHandle()
        current.reset()

    def tearDown(self) -> None:
        current.reset()

    def make_tempdir(self) -> Path:
        folder = tempfile.mkdtemp(prefix="opreg_test.")
        self.addCleanup(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)
