"""What needs a machine or a server that is hard to come by, with the test in the dispatcher's place."""

import math
import time

import msgspec
import pytest
from msgspec.structs import replace

from task_agent.clearml.source import ClearmlSource, failures, statistics
from task_agent.clearml.source import poller as poller
from task_agent.dispatcher.sources.contract import WorkerInfo
from task_agent.model.attempt import Attempt, Facts, Gpu, Outcome, Progress, Reason
from task_agent.model.logs import Part
from task_agent.model.settings import QueueSettings
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.gpus import GpuReading
from task_agent.node.paths import Paths
from tests.rigs.clearml_endpoints import Refusal
from tests.support.waiting import wait_for

WORKER = WorkerInfo("gpu1", (Gpu("1"),), ("q",))


def queue_of(clearml, **options):
    options = {"config": clearml.config, "queue": clearml.queue_name, "worker_name": "box", **options}
    return QueueSettings(name="q", source="clearml", sections={"clearml": options})


class Dispatcher:
    def __init__(self, clearml, root):
        self.paths, self.queue, self.answers = Paths(root, root, root), queue_of(clearml), {}
        self.source = ClearmlSource(self)

    def __getattr__(self, name):
        return lambda *arguments: self.answers.update({name: arguments})

    def serve(self):
        self.source.configure([self.queue])
        self.source.update([], [WORKER])

    def start(self):
        self.serve()
        offer = wait_for(lambda: self.source.offers("q"))[0]
        self.attempt = Attempt(offer.task, 1, self.queue, WORKER.name, WORKER.gpus, time.time())
        self.source.claim(self.attempt)
        self.change(spec=wait_for(lambda: self.answers.get("claimed"))[1])

    def change(self, **fields):
        self.attempt = replace(self.attempt, **fields)
        self.source.update([self.attempt], [WORKER])

    def end(self, **fields):
        self.change(progress=Progress(outcome=Outcome(Reason.SUCCESS), ended_at=time.time(), **fields))


@pytest.fixture
def dispatcher(stand_in, tmp_path):
    dispatcher = Dispatcher(stand_in, tmp_path)
    yield dispatcher
    dispatcher.source.close()


def test_a_worker_reports_its_own_gpus(dispatcher, stand_in, monkeypatch):
    readings = [GpuReading(str(n), "GPU", 10 + n, (n + 1) << 30, 8 << 30, 60 + n, ()) for n in range(2)]
    monkeypatch.setattr(statistics, "read_gpus", lambda: readings)
    dispatcher.serve()
    figures = wait_for(lambda: stand_in.server.state.workers.get("box:gpu1", {}).get("machine_stats"))
    of_gpus = {name: value for name, value in figures.items() if name.startswith("gpu")}
    assert of_gpus == {"gpu_usage": [11], "gpu_temperature": [61], "gpu_memory_used": [2048], "gpu_memory_free": [6144]}


def test_why_a_task_waits_is_its_status_message(dispatcher, stand_in):
    task = stand_in.submit("pass", runtime={"_abort_callback_timeout": 99, "kept": 1})
    dispatcher.start()
    assert {"_abort_callback_timeout", "kept"} & stand_in.task(task)["runtime"].keys() == {"kept"}
    for waiting, message in (("the pod is pending", "the pod is pending"), ("", "on box:gpu1")):
        dispatcher.change(progress=Progress(waiting=waiting))
        wait_for(lambda: stand_in.task(task)["status_message"] == message)  # noqa: B023
    dispatcher.end()
    wait_for(lambda: "reported" in dispatcher.answers)


@pytest.mark.parametrize(
    ("own", "image_arguments", "written"), [("", [], "default"), ("", ["--ipc=host"], ""), ("mine", [], "mine")]
)
def test_the_queues_image_is_written_back_if_a_clone_then_runs_the_same(
    dispatcher, stand_in, own, image_arguments, written
):
    sections = {**dispatcher.queue.sections, "docker": {"image_arguments": image_arguments}}
    dispatcher.queue = replace(dispatcher.queue, backend="docker", sections=sections)
    task = stand_in.submit("pass", container={"image": own, "setup_shell_script": "true"})
    dispatcher.start()
    dispatcher.end(facts=Facts(image="default"))
    wait_for(lambda: "reported" in dispatcher.answers)
    assert stand_in.task(task)["container"] == {"image": written, "setup_shell_script": "true"}


def test_the_status_goes_ahead_of_a_log_that_the_server_cannot_store_yet(dispatcher, stand_in, monkeypatch):
    monkeypatch.setattr(failures, "MAX_INTERNAL_ERRORS", 1)
    broken = stand_in.server.fault(Refusal(500, 100, "General data error"), "events.add_batch", times=1000)
    task = stand_in.submit("pass")
    dispatcher.start()
    append(AttemptFolder.of(dispatcher.paths, dispatcher.attempt.id).log(Part.TASK), b"hello\n")
    dispatcher.end()
    assert "does not take the log" in stand_in.wait(task)["status_message"]
    broken.release()
    wait_for(lambda: "reported" in dispatcher.answers)
    assert stand_in.log(task) == "hello\n"


def test_polling_is_fast_only_after_something_has_happened(dispatcher, stand_in, monkeypatch):
    monkeypatch.setattr(poller, "STARTED_S", 0)
    monkeypatch.setattr(poller, "MAX_BUSY_SHARE", math.inf)  # however busy this machine is
    dispatcher.serve()
    [(polling, _)] = dispatcher.source._pollers.values()
    wait_for(stand_in.workers)
    assert polling.pause_s == poller.SLOWEST_S

    dispatcher.source.update([], [WorkerInfo(f"gpu{number}", (), ("q",)) for number in range(8)])
    assert 60 / poller.SLOWEST_S < 60 / polling.pause_s < 8 * 24  # eight clearml-agent daemons, in a minute
    stand_in.submit("pass")
    wait_for(lambda: polling.pause_s == poller.FAST_S)


def test_a_queue_that_has_just_been_added_is_polled_fast(dispatcher, monkeypatch):
    monkeypatch.setattr(poller, "STARTED_S", 3600)
    dispatcher.serve()
    [(polling, _)] = dispatcher.source._pollers.values()
    wait_for(lambda: polling.pause_s < poller.SLOWEST_S)


def test_a_long_task_is_polled_more_often_than_the_queues(dispatcher, stand_in, monkeypatch):
    stand_in.submit("pass")
    dispatcher.start()
    monkeypatch.setattr(poller.ServerPoller, "_active", False)
    monkeypatch.setattr(poller.ServerPoller, "_idle_s", 3600)
    requests, polls = stand_in.server.requests, stand_in.server.requests["tasks.get_all"]
    wait_for(lambda: requests["tasks.get_all"] > polls + 2)
    requests.clear()
    wait_for(lambda: requests["tasks.get_all"] > 4)
    assert requests["queues.get_all"] <= 1
    dispatcher.end()
    wait_for(lambda: "reported" in dispatcher.answers)


def test_doctor_tells_server_keys_and_queue_apart(stand_in):
    def failing(**options):
        return [check.subject for check in ClearmlSource.probe(queue_of(stand_in, **options)) if not check.ok]

    wrong = msgspec.json.decode(msgspec.json.encode(stand_in.config).replace(b"stand-in-secret", b"wrong"))
    assert failing() == failing(queue="new", create_queue=True) == []
    assert failing(queue="new") == ["ClearML queue"]
    assert failing(config=wrong) == ["ClearML credentials"]
    with stand_in.server.outage():
        assert failing() == ["ClearML server"]
