"""Runs a user's program of a few files, in a process of its own."""

import subprocess
import sys
import textwrap

# Every program starts with this. `said` has the text of each warning.
PRELUDE = """
import os, sys, time, warnings
import numpy as np
import joulepace
said = []
warnings.simplefilter("always")
warnings.showwarning = lambda message, *_: said.append(str(message))
"""

C_LIBRARY = """
static double scale = 1;
void set_scale(double value) { scale = value; }
double get_scale(void) { return scale; }
void fill(double *x, long start, long stop) { while (start < stop) x[start++] = scale; }
"""


def build_library(folder):
    """Compile a C library with a variable, as `libstate.so`."""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libstate.so"]
    subprocess.run(command, input=C_LIBRARY, text=True, check=True)


def write_program(folder, main, **modules):
    """Write a program and its modules, and return the command that runs it."""
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    (folder / "main.py").write_text(PRELUDE + textwrap.dedent(main))
    return [sys.executable, folder / "main.py"]


def run_program(folder, main, *arguments, **modules):
    """Run a program, which must end well, and return what it has printed."""
    command = [*write_program(folder, main, **modules), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
