"""Builds the Cython extensions. The metadata is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

# A fused multiply-add rounds differently, and results must not depend on the processor.
# Debugging information would take a third of the build's time.
COMPILE_ARGS = ["-O3", "-ffp-contract=off", "-g0"]
PACKAGES = find_packages("src")

extensions = [
    Extension(f"{package}.{source.stem}", [str(source)], extra_compile_args=COMPILE_ARGS)
    for package in PACKAGES
    for source in sorted(Path("src", *package.split(".")).glob("*.pyx"))
]

# QTM's fits are in C, which can state vectors and instruction sets.
KERNELS = Path("src/joulepace/qtm/kernels")
(mwls,) = (each for each in extensions if each.name == "joulepace.qtm._mwls")
mwls.sources += sorted(map(str, KERNELS.glob("*.c")))
mwls.depends = sorted(map(str, KERNELS.glob("*.h")))
mwls.include_dirs = [str(KERNELS)]
# The compiler adds no vectors of its own, so that the scalar kernel is what it says.
mwls.extra_compile_args = [*COMPILE_ARGS, "-fno-math-errno", "-fno-tree-vectorize"]

setup(
    package_dir={"": "src"},
    packages=[*PACKAGES, "joulepace.qtm.kernels"],
    options={"build_ext": {"parallel": min(4, os.cpu_count() or 1)}},
    package_data={"": ["*.pyi", "*.pyx", "*.pxd", "py.typed", "*.toml"]},
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["src"],
        language_level=3,
        compiler_directives={"annotation_typing": False, "auto_pickle": False},
    ),
)
