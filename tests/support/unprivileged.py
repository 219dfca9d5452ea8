"""Lets a test meet file permissions, which root never does."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

NOBODY = 65534


@pytest.fixture
def open_folder():
    """Yield a temporary folder that other users can enter, unlike `tmp_path`."""
    if os.geteuid() != 0:
        pytest.skip("it takes root to be two users")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@contextlib.contextmanager
def as_nobody():
    """Act as the user nobody for the length of a `with` block."""
    os.setegid(NOBODY)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
