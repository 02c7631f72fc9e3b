import pytest

from task_agent.backend import Handle, Paths, Pending, ProcessBackend, suite
from task_agent.model.settings import QueueSettings


def test_a_wait_that_times_out_says_what_the_backend_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "DEADLINE_S", 0)
    monkeypatch.setattr(ProcessBackend, "inspect", lambda self, handles: [Pending("no node")])
    bench = suite.Bench(QueueSettings(name="q"), Paths(tmp_path / "config", tmp_path / "state", tmp_path / "cache"))
    with pytest.raises(AssertionError, match=r"1\.1 should end, but `inspect` returns Pending\(why='no node'\)"):
        bench.end(Handle("venv", "1.1"))
