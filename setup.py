"""Builds the C++ library with CMake, and the protobuf descriptors with protoc.

CMAKE_ARGS passes further options to CMake, and OPREG_CUDA=1 adds the CUDA plug-in.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("opreg._native")).resolve().parent
        self.compile_protos(package / "proto")
        build = os.environ.get("OPREG_BUILD_DIR", ROOT / "build" / sys.implementation.cache_tag)
        self.compile_library(ROOT, Path(build), package)
        if os.environ.get("OPREG_CUDA") == "1":
            found = f"-Dopreg_DIR={package / 'cmake'}"
            self.compile_library(ROOT / "csrc/cuda", Path(build) / "cuda", package, found)
        else:
            (package / "libopreg_cuda.so").unlink(missing_ok=True)  # It was for an earlier build.

    def compile_protos(self, target: Path) -> None:
        from grpc_tools import protoc

        target.mkdir(parents=True, exist_ok=True)
        options = [f"--descriptor_set_out={target / 'messages.desc'}", f"--pyi_out={target}"]
        if protoc.main(
            [
                "protoc",
                f"-I{ROOT / 'proto'}",
                *options,
                "caffe2.proto",
                "hsm.proto",
                "metanet.proto",
            ]
        ):
            raise SystemExit("protoc failed")
        stub = target / "metanet_pb2.pyi"
        stub.write_text(stub.read_text().replace("import caffe2_pb2", "from . import caffe2_pb2"))

    def compile_library(self, source: Path, build: Path, package: Path, *more: str) -> None:
        import ninja
        import pybind11

        import cmake

        program = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
        search_path = os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", "")])
        # Named on every configure, since an isolated build's tools move from run to run.
        options = [
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja', path=search_path)}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DPYBIND11_INCLUDE_DIR={pybind11.get_include()}",
            "-DCMAKE_BUILD_TYPE=Release",
            "-DCMAKE_INSTALL_MESSAGE=NEVER",
            *more,
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run([program, "-S", source, "-B", build, "-GNinja", *options], check=True)
        subprocess.run([program, "--build", build, "--", "-k0"], check=True)
        strip = [] if self.inplace or self.debug else ["--strip"]
        subprocess.run([program, "--install", build, "--prefix", package, *strip], check=True)


setup(ext_modules=[Extension("opreg._native", [])], cmdclass={"build_ext": CMakeBuild})
