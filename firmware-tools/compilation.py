"""Defines how the `.pyx` modules are compiled, for `setup.py` and for deploy alike.

A board that compiles for itself thus runs the same code as an installation from a wheel.
`setup.py` loads this file before the package is installed, so it imports nothing of ours.
Modules are named by their path without the suffix, such as `joulepace/agent/_sampler`.
"""

import sysconfig

# Each is stated, since Cython 0.29 and Cython 3 have different defaults.
CYTHON_DIRECTIVES = {
    "language_level": 3,
    "always_allow_keywords": True,
    # Annotations are for readers, and must not change what a function accepts.
    "annotation_typing": False,
    # Nothing pickles a compiled object's fields or inspects a compiled function, and the code
    # that would allow it is slow to compile.
    "auto_pickle": False,
    "binding": False,
}

# Without this, importing a module would turn the GIL back on. Only Cython 3.1 and later know it.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    CYTHON_DIRECTIVES["freethreading_compatible"] = True

# The modules that also have plain C files, with the folder of those. QTM's fits are in C, which
# can state vectors and instruction sets.
C_FOLDERS = {"joulepace/qtm/_mwls": "joulepace/qtm/kernels"}

# A fused multiply-add rounds differently, and results must not depend on the processor.
# Debugging information would take a third of the build's time.
_COMMON_FLAGS = ("-DNDEBUG", "-fwrapv", "-ffp-contract=off", "-g0")
# The compiler adds no vectors of its own, so that the scalar kernel really is scalar.
_KERNEL_FLAGS = ("-fno-math-errno", "-fno-tree-vectorize")


def c_flags(module: str) -> list[str]:
    """Return the C compiler's flags for a module."""
    # Only QTM has the numeric loops that repay the longer compilation of -O3.
    level = "-O3" if module.startswith("joulepace/qtm/") else "-O2"
    kernel_flags = _KERNEL_FLAGS if module in C_FOLDERS else ()
    return [level, *_COMMON_FLAGS, *kernel_flags]
