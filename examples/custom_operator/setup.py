"""Builds the plug-in against the opreg that is installed, hence `--no-build-isolation`."""

import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

import opreg

try:
    from cmake import CMAKE_BIN_DIR
except ImportError:
    CMAKE_BIN_DIR = ""  # The system's.


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("opreg_example.library")).resolve().parent
        options = [f"-Dopreg_DIR={opreg.get_cmake_dir()}", "-DCMAKE_BUILD_TYPE=Release"]
        with tempfile.TemporaryDirectory() as build:
            for arguments in (
                ["-S", Path(__file__).resolve().parent, "-B", build, *options],
                ["--build", build, "--parallel"],
                ["--install", build, "--prefix", package],
            ):
                subprocess.run([Path(CMAKE_BIN_DIR, "cmake"), *arguments], check=True)


setup(ext_modules=[Extension("opreg_example.library", [])], cmdclass={"build_ext": CMakeBuild})
