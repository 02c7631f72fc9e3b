import psutil
import pytest

from task_agent.backend import BackendUnavailable, Lost
from task_agent.backend.suite import WAITS, processes_with
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Command
from tests.contract.shipped import ShippedBackendContract


class TestVenv(ShippedBackendContract):
    @pytest.fixture
    def queue(self):
        return QueueSettings(name="contract", backend="venv")

    def test_a_shim_that_dies_before_the_start_is_no_fault_of_the_task(self, bench, monkeypatch, tmp_path):
        (tmp_path / "shim.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
        job = bench.job("print('ran')")
        with monkeypatch.context() as patch, pytest.raises(BackendUnavailable):
            patch.setattr("task_agent.backend.process.SHIM", tmp_path / "shim.py")
            bench.start(job)
        assert bench.exit_code(bench.start(job)) == 0

    @pytest.mark.parametrize("name", ["record", "lock", "boot"])
    @pytest.mark.parametrize("text", [None, b"\0\xff 1"])
    def test_a_damaged_file_of_the_shims_leads_to_an_ending(self, bench, name, text):
        handle = bench.start(job := bench.job(WAITS, token := f"token-{id(bench)}"))
        bench.ready(handle)
        (job.folder.scratch / name).unlink() if text is None else (job.folder.scratch / name).write_bytes(text)
        processes_with(token)[0].parent().kill()
        assert isinstance(bench.end(handle), Lost)
        assert processes_with(token) == []

    def test_a_killed_shim_takes_along_a_daemon_that_has_left_its_session_and_its_variables(self, bench):
        daemon = 'env -i setsid -f sh -c "echo ready; sleep 600; :" "$0"; exec sleep 600'
        token = f"token-{id(bench)}"
        handle = bench.start(job := bench.job("", command=Command("program", ("sh", "-c", daemon, token))))
        bench.ready(handle)
        [shim] = processes_with(str(job.folder.scratch))
        bench.until(lambda: [each.parent() for each in processes_with(token)] == [shim])
        shim.kill()
        assert isinstance(bench.end(handle), Lost)
        assert processes_with(token) == []

    def test_a_killed_shim_takes_its_task_with_it(self, bench):
        script = "import os\nif os.fork() == 0:\n    os.setsid()\n" + WAITS
        handle = bench.start(bench.job(script, token := f"token-{id(bench)}"))
        bench.until(lambda: bench.log(handle).count("ready") == 2)
        tasks = processes_with(token)
        [shim] = {process.ppid() for process in tasks} - {process.pid for process in tasks}
        psutil.Process(shim).kill()
        assert isinstance(bench.end(handle), Lost)
        assert processes_with(token) == []
