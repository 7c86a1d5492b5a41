"""The CUDA plug-in, built by the host compiler as a stand-in device, and life without it.

The stand-in is loaded through OPREG_CUDA_LIBRARY. It defers work until that is waited for, runs
threads in a scrambled order, and crashes if host code touches its memory. It cannot test what it
replaces: the CUDA calls and CUB's sort in runtime/cuda.cu, the warp operations in runtime/launch.h,
the GPU's float16 conversions and math library, and the exchange with PyTorch.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT

import opreg
from opreg import core, workspace
from opreg.graph import devices


def test_on_the_emulated_device(tmp_path):
    cmake, ninja = pytest.importorskip("cmake"), pytest.importorskip("ninja")
    program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
    env = os.environ | {"PATH": os.pathsep.join([ninja.BIN_DIR, os.environ["PATH"]])}
    options = ["-GNinja", f"-Dopreg_DIR={opreg.get_cmake_dir()}", "-DOPREG_CUDA_EMULATION=ON"]
    subprocess.run(
        [program, "-S", ROOT / "csrc/cuda", "-B", tmp_path, *options], env=env, check=True
    )
    subprocess.run([program, "--build", tmp_path], env=env, check=True)

    # In a process of its own, since a device cannot be unloaded.
    env["OPREG_CUDA_LIBRARY"] = str(tmp_path / "libopreg_cuda.so")
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "tests/programs/on_cuda.py"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr


@pytest.mark.skipif(workspace.NumGpuDevices() > 0, reason="there is a GPU")
def test_without_a_gpu_the_cpu_stands_in():
    gpu = core.DeviceOption(workspace.GpuDeviceType)
    with core.DeviceScope(gpu):
        workspace.FeedBlob("x", np.float32([-1, 2]))
        with pytest.warns(opreg.OpregWarning, match="not available; running on the CPU"):
            workspace.RunOperatorOnce(core.CreateOperator("Abs", "x", "y"))
    assert workspace.FetchBlob("y").tolist() == [1, 2]


def test_a_library_that_does_not_load_is_the_reason_given(tmp_path):
    code = "from opreg.graph import devices; print(devices.why_no_device())"
    env = os.environ | {"OPREG_CUDA_LIBRARY": str(tmp_path / "absent.so")}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.stdout.startswith("cannot load")


def test_a_tensor_on_an_absent_device_is_refused_with_the_reason():
    class Foreign:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 2, 200

    with pytest.raises(opreg.Error, match=f"cuda:200: {devices.why_no_device(200)}"):
        opreg.Workspace().share("x", Foreign())
