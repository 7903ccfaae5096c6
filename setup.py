"""Builds the Cython core. Everything else about the package is in pyproject.toml.

REPLAYMEM_BUILD=checked adds bounds checks, AddressSanitizer and UBSan. REPLAYMEM_BUILD=none
compiles nothing, for an editable install beside a core that is already built.
REPLAYMEM_WINDOWS_PYTHON names the folder of a Windows Python to compile for, on another system.
"""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("replaymem")
HEADERS = PACKAGE / "_core/include"
SOURCES = sorted([*PACKAGE.rglob("*.pyx"), PACKAGE / "_core/api/faces.py"])
MODE = os.environ.get("REPLAYMEM_BUILD", "release")
ON_WINDOWS = sys.platform == "win32"
WINDOWS_PYTHON = sys.base_prefix if ON_WINDOWS else os.environ.get("REPLAYMEM_WINDOWS_PYTHON", "")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS = {"release": ["-g0"], "checked": ["-O1", "-g1", "-DRM_CHECKED", *SANITIZERS]}
# Optimising calls to Python takes most of a build and gains nothing, so each gets what it needs.
LEVELS = dict.fromkeys(["adding", "faces", "gather", "reading"], "-O3")
LEVELS |= dict.fromkeys(["arrays", "contents", "engine", "interrupts", "restore"], "-O1")
LEVELS |= dict.fromkeys(["gates", "placing"], "-O0")
# These take GCC long on generated code, and gain nothing that the benchmarks can see.
SLOW_PASSES_OFF = ["-Wno-misleading-indentation", "-fno-schedule-insns2", "-fno-gcse"]


class BuildForWindows(build_ext):
    """The core needs GNU C and pthreads, which MSVC lacks. Zig brings both, and comes from PyPI."""

    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.pyd"

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        python = Path(WINDOWS_PYTHON)
        headers = [python / "include", *python.glob("Lib/site-packages/numpy/_core/include")]
        headers = extension.include_dirs + headers if ON_WINDOWS else [HEADERS, *headers]
        command = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
        command += ["-shared", "-s", "-w", "-DNDEBUG", "-DMS_WIN64", *extension.extra_compile_args]
        command += [f"-I{folder}" for folder in headers]
        command += [f"-D{name}={value}" for name, value in extension.define_macros]
        library = max(python.glob("libs/python3*[0-9].lib"))  # python311.lib, and not python3.lib
        subprocess.run([*command, *extension.sources, library, "-o", output], check=True)


extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[str(HEADERS), numpy.get_include()],
        depends=[str(header) for header in sorted(HEADERS.glob("*.h"))],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_25_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_25_API_VERSION"),  # NumPy 1.26 has 1.25's C API
        ],
        extra_compile_args=[
            LEVELS.get(source.stem, "-O2"),
            "-ftree-vectorize",
            *FLAGS[MODE],
            "-ffp-contract=off",  # the same sums on every processor
            "-fno-strict-aliasing",
            "-fvisibility=hidden",
            *SLOW_PASSES_OFF,
            "-pthread",
        ],
        extra_link_args=["-pthread", *(SANITIZERS if MODE == "checked" else [])],
    )
    for source in ([] if MODE == "none" else SOURCES)
]

gc.disable()  # Cython would spend a third of its time there
setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "cdivision": True,
            "autotestdict": False,
            "emit_code_comments": False,
            "optimize.unpack_method_calls": False,  # much code at every call, to save little
            "annotation_typing": False,  # they are for readers, and must not convert arguments
        },
    ),
    cmdclass={"build_ext": BuildForWindows} if WINDOWS_PYTHON else {},
    options={"build_ext": {"parallel": os.cpu_count() or 1}},
)
