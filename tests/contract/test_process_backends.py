import psutil
import pytest

from task_agent.backend import Lost
from task_agent.backend.suite import WAITS, BackendContract, processes_with
from task_agent.model.settings import QueueSettings


class TestVenv(BackendContract):
    @pytest.fixture
    def queue(self):
        return QueueSettings(name="contract", backend="venv")

    def test_a_killed_shim_takes_its_task_with_it(self, bench):
        script = "import os\nif os.fork() == 0:\n    os.setsid()\n" + WAITS
        handle = bench.start(bench.job(script, token := f"token-{id(bench)}"))
        bench.until(lambda: bench.log(handle).count("ready") == 2)
        tasks = processes_with(token)
        [shim] = {process.ppid() for process in tasks} - {process.pid for process in tasks}
        psutil.Process(shim).kill()
        assert isinstance(bench.end(handle), Lost)
        assert processes_with(token) == []
