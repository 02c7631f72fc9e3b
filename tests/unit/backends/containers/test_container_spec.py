from unittest.mock import Mock

import pytest

from task_agent.backend import Paths
from task_agent.backend.suite import Bench
from task_agent.model.settings import QueueSettings
from task_agent_backends.containers.container_spec import make_server_reachable


@pytest.mark.parametrize("source", ["clearml", "local"])
@pytest.mark.parametrize(("url", "network"), [("http://localhost:8008", "host"), ("http://server:8008", None)])
def test_a_task_of_any_source_reaches_a_server_on_localhost(tmp_path, source, url, network):
    paths = Paths(tmp_path / "config", tmp_path / "state", tmp_path / "cache")
    job = Bench(QueueSettings(name="q", source=source), paths).job("")
    spec = {"environment": {"CLEARML_API_HOST": url}, "ports": []}
    make_server_reachable(spec, Mock(shares_loopback=lambda: True), job)
    assert spec.get("network_mode") == network
