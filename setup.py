"""Builds each `.pyx` file into an extension module. The metadata is in pyproject.toml."""

import os
import runpy
import zlib
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("src")
PACKAGES = find_packages(str(SOURCE))
# The flags and directives are in the package, because deploy compiles with them too.
COMPILATION_FILE = SOURCE / "joulepace/firmware_tools/compilation.py"
COMPILATION = runpy.run_path(str(COMPILATION_FILE))
# Each job takes a few hundred megabytes, and a board has little memory.
JOBS = min(4, len(os.sched_getaffinity(0)))


def make_extension(pyx_file):
    """Describe the extension module of one `.pyx` file."""
    module = pyx_file.relative_to(SOURCE).with_suffix("").as_posix()
    extension = Extension(
        module.replace("/", "."),
        sources=[str(pyx_file)],
        depends=[str(COMPILATION_FILE)],
        extra_compile_args=COMPILATION["c_flags"](module),
    )
    if module in COMPILATION["C_FOLDERS"]:
        folder = SOURCE / COMPILATION["C_FOLDERS"][module]
        extension.sources += sorted(map(str, folder.glob("*.c")))
        extension.depends += sorted(map(str, folder.glob("*.h")))
        extension.include_dirs = [str(folder)]
    return extension


class BuildExtensions(build_ext):
    """Runs Cython only when extensions are built, and not for an sdist or for the metadata."""

    def build_extensions(self):
        # Cython 0.29 picks up another distutils if it is imported before setuptools.
        from Cython.Build import cythonize

        directives = COMPILATION["CYTHON_DIRECTIVES"]
        translated = cythonize(
            self.extensions,
            # Cython would reuse C files that it generated under other directives.
            build_dir=f"build/cython/{zlib.crc32(repr(directives).encode()):08x}",
            include_path=[str(SOURCE)],
            compiler_directives=directives,
            nthreads=JOBS,
        )
        by_name = {extension.name: extension for extension in translated}
        for extension in self.extensions:
            # This also takes over the `# distutils:` comments of the module.
            vars(extension).update(vars(by_name[extension.name]))
        # The largest go first, so that no core is left alone with one at the end.
        self.extensions.sort(key=source_bytes, reverse=True)
        super().build_extensions()


def source_bytes(extension):
    """Return the size of an extension's sources."""
    return sum(Path(source).stat().st_size for source in extension.sources)


# Cython's worker processes may import this file.
if __name__ == "__main__":
    setup(
        package_dir={"": str(SOURCE)},
        packages=[*PACKAGES, "joulepace.qtm.kernels"],
        package_data={"": ["*.pyi", "*.pyx", "*.pxd", "py.typed", "*.toml"]},
        ext_modules=[
            make_extension(pyx_file)
            for package in PACKAGES
            for pyx_file in sorted(SOURCE.joinpath(*package.split(".")).glob("*.pyx"))
        ],
        cmdclass={"build_ext": BuildExtensions},
        options={"build_ext": {"parallel": JOBS}},
    )
