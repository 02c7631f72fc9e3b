import math

import psutil
import pytest

from task_agent.backend import Lost, Running
from task_agent.backend.suite import WAITS, processes_with
from task_agent.model.logs import Part
from task_agent.model.settings import QueueSettings
from task_agent.node.paths import Paths
from task_agent_backends.containers.control import ControlFolder
from tests.contract.shipped import ImageBackendContract
from tests.rigs.engines import Docker, Podman

pytestmark = pytest.mark.xdist_group("engine-contract")


@pytest.fixture(scope="module", params=[Docker, Podman])
def engine(request):
    with request.param() as engine:
        yield engine
        assert engine.containers() == []


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


class TestEngine(ImageBackendContract):
    @pytest.fixture
    def paths(self, tmp_path, cache):
        return Paths(tmp_path / "config", tmp_path / "state", cache)

    @pytest.fixture
    def queue(self, engine):
        section = {"host": engine.host, "image": engine.base()}
        return QueueSettings(name="contract", backend=engine.backend, sections={engine.backend: section})

    def test_a_container_that_was_made_but_not_started_is_replaced(self, bench):
        job, backend = bench.job("print('once')"), bench.backend()
        prepared = backend.prepare(job)
        prepared.sandbox.open_log(Part.TASK)
        backend.engine.create(prepared.sandbox.containers.name(job.attempt), prepared.spec)
        assert backend.find(job.attempt) is None
        handle = bench.start(job)
        assert (bench.exit_code(handle), bench.log(handle)) == (0, "once\n")

    def test_the_result_survives_a_start_or_a_removal_from_outside(self, bench, engine):
        handle = bench.start(bench.job("print('once')\nraise SystemExit(7)"))
        assert bench.exit_code(handle) == 7
        [name] = engine.containers()
        engine("start", name)
        assert bench.exit_code(handle) == 7
        engine("rm", name)
        assert (bench.exit_code(bench.backend().find(handle.attempt)), bench.log(handle)) == (7, "once\n")

    def test_a_stop_that_comes_after_the_command_has_ended_leaves_its_result(self, bench):
        lingers = "import os, signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nos.fork() or signal.pause()"
        handle = bench.start(job := bench.job(lingers))
        bench.until(lambda: ControlFolder(job.folder.scratch / "task").exit_record())
        bench.backend().stop(handle, 0)
        status = bench.end(handle)
        assert (status.code, status.by_itself) == (0, True)

    def test_the_engine_is_not_asked_again_about_a_container_that_is_waited_for(self, bench, monkeypatch):
        handle, backend = bench.start(bench.job(WAITS)), bench.backend()
        backend.poll_s = math.inf
        assert backend.inspect([handle]) == [Running()]
        monkeypatch.setattr(backend.engine, "state", None)
        assert backend.inspect([handle]) == [Running()]

    def test_a_reboot_is_told_from_a_failure(self, bench, engine):
        handle = bench.start(job := bench.job(WAITS))
        bench.ready(handle)
        engine("kill", *engine.containers())
        (job.folder.scratch / "boot").write_text("an earlier boot")
        assert bench.end(handle) == Lost("the machine restarted while it ran")

    def test_with_no_worker_the_container_syncs_its_files_itself(self, bench):
        waits = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.02)"
        for worker_lives in (True, False):
            job, backend = bench.job(waits), bench.backend()
            handle = backend.start(job, backend.prepare(job))
            if not worker_lives:
                backend._announced.pop(job.attempt).close()
            (job.cwd / "go").touch()
            backend.engine.wait(backend._containers.name(job.attempt))
            assert bench.end(handle).synced is not worker_lives

    def test_output_that_the_log_cannot_take_just_now_is_not_lost(self, bench):
        """A limit on the copier's file size stands in for a full disk."""
        script = "import os, time\nprint('ready')\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
        handle = bench.start(job := bench.job(script + "print(*range(9000))"))
        bench.ready(handle)
        copiers = processes_with("/.task-agent/log_copier.py")
        [copier] = (each for each in copiers if str(job.folder.output) in each.environ().values())
        copier.rlimit(psutil.RLIMIT_FSIZE, (100, psutil.RLIM_INFINITY))
        (job.cwd / "go").touch()
        bench.until(lambda: "draining" in ControlFolder(job.folder.scratch / "task").notes())
        copier.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
        assert bench.exit_code(handle) == 0
        assert bench.log(handle).split() == ["ready", *map(str, range(9000))]

    def test_the_sweep_removes_only_this_agents_leftovers(self, bench, engine):
        kept, _ = (bench.start(bench.job(WAITS)) for _ in range(2))
        engine("create", "--name=task-agent-another-9.1-task", engine.base(), "true")
        bench.backend().sweep(lambda attempt: attempt == kept.attempt)
        assert {name.split("-")[3] for name in engine.containers()} == {kept.attempt, "9.1"}
        engine("rm", "task-agent-another-9.1-task")
