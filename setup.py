"""Builds the Cython core. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

CORE = Path("replaymem/_core")
JOBS = os.cpu_count() or 1

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[str(CORE), numpy.get_include()],
        depends=[str(header) for header in sorted(CORE.glob("*.h"))],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_25_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_25_API_VERSION"),  # NumPy 1.26 has 1.25's C API
        ],
        extra_compile_args=[
            "-O3",
            "-g0",
            "-ffp-contract=off",  # the same sums on every processor
            "-fno-strict-aliasing",
            "-fvisibility=hidden",
            "-pthread",
        ],
        extra_link_args=["-pthread"],
    )
    for source in sorted(CORE.glob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "cdivision": True, "autotestdict": False},
    ),
    options={"build_ext": {"parallel": JOBS}},
)
