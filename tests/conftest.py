import os

import pytest
from hypothesis import settings

from tests.support.agent import Agent
from tests.support.gates import Gates

pytest.register_assert_rewrite("task_agent.backend.suite")
pytest_plugins = ["tests.rigs.clearml"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"])
settings.load_profile("seeded")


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
