import os

import pytest
from hypothesis import settings

from support.processes import Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.close()


def pytest_sessionfinish(session):
    """CI installs every program that a test needs, so a skip there is a test that was lost."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("JOULEPACE_NO_SKIPS") and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped, and JOULEPACE_NO_SKIPS forbids that.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
