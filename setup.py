"""Builds the Cython core. Everything else about the package is in pyproject.toml.

REPLAYMEM_BUILD=checked adds bounds checks, AddressSanitizer and UBSan. REPLAYMEM_BUILD=none
compiles nothing, for an editable install beside a core that is already built.
"""

import gc
import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("replaymem")
HEADERS = PACKAGE / "_core/include"
MODE = os.environ.get("REPLAYMEM_BUILD", "release")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS = {"release": ["-g0"], "checked": ["-O1", "-g1", "-DRM_CHECKED", *SANITIZERS]}
# Optimising calls to Python takes most of a build and gains nothing, so each gets what it needs.
LEVELS = dict.fromkeys(["buffer", "gather", "memory"], "-O3")
LEVELS |= dict.fromkeys(["contents", "engine", "interrupts"], "-O1")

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
            "-pthread",
        ],
        extra_link_args=["-pthread", *(SANITIZERS if MODE == "checked" else [])],
    )
    for source in ([] if MODE == "none" else sorted(PACKAGE.rglob("*.pyx")))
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
            "annotation_typing": False,  # they are for readers, and must not convert arguments
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count() or 1}},
)
