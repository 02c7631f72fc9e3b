import os
import signal

import pytest
from hypothesis import settings

from tests.support.agent import Agent
from tests.support.gates import Gates

pytest.register_assert_rewrite("task_agent.backend.suite", "tests.contract.shipped", "tests.support.released")
pytest_plugins = ["tests.rigs.clearml"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"])
settings.load_profile("seeded")


def pytest_configure():
    """Give the programs that tests start the default handling of a terminal's signals.

    A background job starts with SIGINT and SIGQUIT ignored, and nohup ignores SIGHUP. Children inherit that, but not
    a handler. With one that does nothing, pytest itself stays as deaf as it was started.
    """
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def agent(tmp_path):
    with Agent(tmp_path) as agent:
        yield agent


@pytest.fixture
def gates(agent):
    return Gates(agent)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI everything is installed, so a skip means that the installation is broken."""
    report = yield
    excused = item.get_closest_marker("gpu") or item.get_closest_marker("real_server")
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
