"""How long `execute` waits for its daemon. tests/e2e/test_clearml_commands.py runs the whole command."""

from types import SimpleNamespace

from task_agent.clearml.commands import execute
from task_agent.model.attempt import State
from task_agent.model.settings import QueueSettings
from task_agent.node.paths import Paths


class RecordingClient:
    """Has run the task already, and records the timeout of each request."""

    def __init__(self, paths):
        self.paths, self.timeout_s, self.timeouts = paths, 1, []

    def status(self):
        self.timeouts.append(("status", self.timeout_s))
        return SimpleNamespace(unreported=0)

    def show(self, task):
        self.timeouts.append(("show", self.timeout_s))
        return SimpleNamespace(name="test", queue="execute", state=State.COMPLETED, attempts=1)

    def set_profile(self, name, queues):
        pass


def test_it_outwaits_a_stopped_daemon_for_its_task_but_not_for_the_last_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(execute, "follow_to_the_end", lambda *args, **options: 0)
    client = RecordingClient(Paths(tmp_path, tmp_path, tmp_path))
    client.paths.create()
    assert execute._run(client, QueueSettings(name="execute"), "7", None) == 0
    assert client.timeouts == [("status", 1), ("show", None), ("show", None), ("status", execute.REPORT_WAIT_S)]
