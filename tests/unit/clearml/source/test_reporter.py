"""How several attempts are reported at once, with the test in the dispatcher's place."""

import math
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from task_agent.clearml.source import ClearmlSource, failures
from task_agent.clearml.source import uncertain_claims as uncertain_claims
from task_agent.clearml.source.hints import reword_log
from task_agent.dispatcher.sources.contract import EndedTask
from task_agent.model.attempt import Attempt, Facts, Outcome, Reason
from task_agent.model.errors import TaskAgentError
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.paths import Paths
from tests.rigs import clearml_endpoints
from tests.rigs.clearml import Clearml
from tests.rigs.clearml_server import StandIn
from tests.support.waiting import wait_for
from tests.unit.clearml.source.test_source import WORKER, queue_of

SUCCESS = Outcome(Reason.SUCCESS, exit_code=0)


class Dispatcher:
    """Keeps attempts, and what the source says about them, by their tasks' ids."""

    def __init__(self, clearml, root):
        self.clearml, self.paths, self.queue = clearml, Paths(root, root, root), queue_of(clearml)
        self.attempts, self.answers, self.stops, self.outcomes, self.memory = {}, {}, {}, {}, {}
        self.unstoppable = set()
        self.source = None

    def wake(self):
        pass

    def recall(self, key):
        return self.memory.get(key)

    def claimed(self, attempt, spec):
        self.answers[attempt.partition(".")[0]] = spec

    def refused(self, attempt, name, outcome):
        self.answers[attempt.partition(".")[0]] = outcome

    def unclaimed(self, attempt):
        del self.attempts[attempt.partition(".")[0]]

    def stop(self, attempt, stop):
        task = attempt.partition(".")[0]
        if task in self.unstoppable:
            raise TaskAgentError("its record cannot be written")
        self.stops.setdefault(task, []).append(stop)

    def reported(self, attempt, outcome):
        self.outcomes[attempt.partition(".")[0]] = outcome

    def serve(self):
        self.source = ClearmlSource(self)
        self.source.configure([self.queue])
        self.update()

    def update(self):
        self.source.update(list(self.attempts.values()), [WORKER])

    def claim(self, task):
        if not self.source:
            self.serve()
        wait_for(lambda: [offer.task for offer in self.source.offers("q")] == [task])
        self.attempts[task] = Attempt(task, 1, self.queue, WORKER.name, WORKER.gpus, time.time())
        self.source.claim(self.attempts[task])
        return wait_for(lambda: self.answers.get(task))

    def start(self, **fields):
        task = self.clearml.submit("pass", **fields)
        spec = self.claim(task)
        self.attempts[task] = replace(self.attempts[task], spec=spec)
        self.advance(task, started_at=time.time())
        return task

    def advance(self, task, **fields):
        self.attempts[task] = replace(self.attempts[task], progress=replace(self.attempts[task].progress, **fields))
        self.update()

    def end(self, task, outcome=SUCCESS, **fields):
        """Returns the outcome as the source reports it."""
        self.advance(task, outcome=outcome, ended_at=time.time(), **fields)
        return wait_for(lambda: self.outcomes.get(task))

    def folder(self, task):
        return AttemptFolder.of(self.paths, f"{task}.1")

    def wait_for_polls(self):
        requests = self.clearml.server.requests
        before = requests["queues.get_all"]
        wait_for(lambda: requests["queues.get_all"] > before + 2)


@pytest.fixture
def dispatcher(stand_in, tmp_path):
    dispatcher = Dispatcher(stand_in, tmp_path)
    yield dispatcher
    dispatcher.source.close()


def test_a_task_that_is_marked_failed_has_its_grace_and_fails(dispatcher, stand_in):
    slow, quick = dispatcher.start(), dispatcher.start()
    stand_in.call("tasks.failed", task=slow)
    [stop] = wait_for(lambda: dispatcher.stops.get(slow))
    assert (stop.reason, stop.delay_s) == (Reason.MARKED_FAILED, dispatcher.queue.stop_grace_s)
    stand_in.call("tasks.failed", task=quick)
    assert dispatcher.end(quick).reason is Reason.MARKED_FAILED


def test_a_published_task_is_stopped_only_once_its_grace_is_over(dispatcher, stand_in):
    patient = dispatcher.start()
    dispatcher.queue = replace(dispatcher.queue, stop_grace_s=0.01)
    overdue = dispatcher.start()
    for task in (patient, overdue):
        stand_in.call("tasks.completed", task=task, publish=True)
    assert wait_for(lambda: dispatcher.stops.get(overdue))[0].message == "published on the ClearML server"
    assert patient not in dispatcher.stops
    assert dispatcher.end(patient) == SUCCESS


@pytest.mark.parametrize(("outcome", "status"), [(SUCCESS, "published"), (Outcome(Reason.EXIT_CODE), "failed")])
def test_publish_on_completion(dispatcher, stand_in, outcome, status):
    task = dispatcher.start(runtime={"_publish_on_complete": True})
    dispatcher.end(task, outcome)
    assert stand_in.status(task) == status


def test_a_task_that_is_syncing_is_not_completed_and_leaves_its_worker_to_the_next(dispatcher, stand_in):
    syncing = dispatcher.start()
    dispatcher.advance(syncing, outcome=SUCCESS, released_at=time.time())
    following = dispatcher.start()
    assert dispatcher.answers[following].environment["CLEARML_WORKER_ID"] == "box:gpu1"
    wait_for(lambda: [each.get("task", {}).get("id") for each in stand_in.workers().values()] == [following])
    assert stand_in.status(syncing) == "in_progress"
    dispatcher.end(syncing)
    assert stand_in.status(syncing) == "completed"


def test_substitutions_are_in_the_status_message_and_a_tag_that_a_clone_loses(dispatcher, stand_in):
    task = dispatcher.start(tags=["mine"])
    dispatcher.end(task, facts=Facts(substitutions=("Python 3.12 is used in place of 3.9",)))
    document = stand_in.task(task)
    assert document["status_message"] == "completed (on box:gpu1); substituted: Python 3.12 is used in place of 3.9"
    assert document["tags"] == ["mine", "substituted"]
    assert stand_in.task(dispatcher.start(tags=document["tags"]))["tags"] == ["mine"]


def test_hints_name_the_tasks_fields(dispatcher, stand_in):
    task, message = dispatcher.start(), "no Python 2\nhint: ask for another with --python"
    append(dispatcher.folder(task).log(Part.CLOSING), f"task-agent: {message}\n".encode())
    dispatcher.end(task, Outcome(Reason.SETUP_FAILED, message))
    for text in (stand_in.task(task)["status_message"], stand_in.log(task)):
        assert "ask for another with the task's Binary field" in text
    others = "usage: job --python X\nhint: try --image\ntask-agent: --python-version=3 --image=x\n"
    assert reword_log(others) == others


@pytest.mark.parametrize(("queue", "level"), [({}, "INFO"), ({"CLEARML_LOG_LEVEL": "DEBUG"}, "DEBUG")])
def test_the_sdks_log_level(dispatcher, queue, level):
    dispatcher.queue = replace(dispatcher.queue, environment=queue, inherited={})
    assert dispatcher.answers[dispatcher.start()].environment["CLEARML_LOG_LEVEL"] == level


@pytest.mark.parametrize("step_s", [7200, -7200])
def test_a_step_of_the_clock_loses_no_line_and_moves_no_stop(dispatcher, stand_in, monkeypatch, step_s):
    task = dispatcher.start()
    log = dispatcher.folder(task).log(Part.TASK)
    runtime = {**stand_in.task(task)["runtime"], "_abort_callback_timeout": 600}
    stand_in.call("tasks.edit", task=task, force=True, runtime=runtime)
    stand_in.call("tasks.stop", task=task)
    append(log, b"before\n")
    wait_for(lambda: stand_in.log(task) and task in dispatcher.stops)

    monkeypatch.setattr(time, "time", lambda now=time.time: now() + step_s)
    stand_in.server.fault("drop", "events.add_batch")
    append(log, b"after\n")
    wait_for(lambda: "after" in stand_in.log(task))
    dispatcher.wait_for_polls()
    append(log, b"last\n")
    dispatcher.end(task)
    assert stand_in.log(task) == "before\nafter\nlast\n"
    assert [stop.delay_s for stop in dispatcher.stops[task]] == [600]


def test_infinity_in_a_document_is_read(dispatcher, stand_in):
    task = dispatcher.start(runtime={"loss": math.nan})
    runtime = {**stand_in.task(task)["runtime"], "_abort_callback_timeout": math.inf}
    stand_in.call("tasks.edit", task=task, force=True, runtime=runtime)
    stand_in.call("tasks.stop", task=task)
    assert wait_for(lambda: dispatcher.stops.get(task))[0].delay_s == 1800


@pytest.mark.parametrize("damaged", ["document", "record"])
def test_a_task_that_cannot_be_followed_hides_no_other(dispatcher, stand_in, caplog, damaged):
    bad, good = dispatcher.start(), dispatcher.start()
    (stand_in.server.state.damaged if damaged == "document" else dispatcher.unstoppable).add(bad)
    stand_in.server.state.tasks[bad]["status_message"] = "stopping"
    wait_for(lambda: f"task {bad}: its status on the server cannot be followed" in caplog.text)
    stand_in.call("tasks.stop", task=good)
    wait_for(lambda: good in dispatcher.stops)
    assert dispatcher.end(dispatcher.start()) == SUCCESS
    assert caplog.text.count(f"task {bad}: its status") == 1


def test_a_log_that_cannot_be_read_does_not_hold_up_the_status(dispatcher, stand_in, monkeypatch, caplog):
    monkeypatch.setattr(failures, "MAX_INTERNAL_ERRORS", 1)
    task = dispatcher.start()
    dispatcher.folder(task).log(Part.TASK).mkdir()  # unlike a mode, this stops root too
    dispatcher.end(task)
    assert stand_in.status(task) == "completed"
    assert f"task {task}: the worker cannot send the log" in caplog.text


def test_without_its_list_of_secrets_a_task_gets_its_status_and_no_message(dispatcher, stand_in):
    task = dispatcher.start()
    dispatcher.folder(task).secrets.write_text("damaged")
    dispatcher.end(task, Outcome(Reason.SETUP_FAILED, "hunter2 is refused"))
    assert stand_in.status(task) == "failed"
    assert "hunter2" not in stand_in.task(task)["status_message"]


def test_a_task_whose_folder_cannot_be_made_fails(dispatcher, stand_in):
    task = stand_in.submit("pass")
    in_the_way = dispatcher.folder(task).path
    in_the_way.parent.mkdir(parents=True)
    in_the_way.touch()
    assert dispatcher.claim(task).reason is Reason.SETUP_FAILED


def test_damaged_records_keep_no_other_task_from_being_reported(dispatcher, stand_in, caplog):
    damaged = replace(dispatcher.queue, sections={"clearml": {"report": "perhaps"}})
    dispatcher.attempts["a1"] = Attempt("a1", 1, damaged, WORKER.name, (), time.time())
    dispatcher.memory[uncertain_claims.KEY] = [{"task": "b2"}]
    assert dispatcher.end(dispatcher.start()) == SUCCESS
    assert caplog.text.count("task a1: ") == caplog.text.count("task b2: ") == 1
    assert "a1" not in dispatcher.attempts


def test_a_task_counts_as_deleted_only_if_its_own_server_says_so(dispatcher, stand_in, monkeypatch):
    deleted, kept = dispatcher.start(), dispatcher.start()
    monkeypatch.setitem(clearml_endpoints.OWNER, "company", "another workspace")
    hidden = dispatcher.start()
    monkeypatch.undo()
    for task in (deleted, kept, hidden):
        dispatcher.end(task)
    for task in (deleted, hidden):
        stand_in.call("tasks.delete", task=task, force=True)
    tasks = [EndedTask(task, f"{task}.1", "q") for task in (deleted, kept, hidden, "unmarked")]
    tasks.append(EndedTask("unserved", "unserved.1", "a removed queue"))
    assert dispatcher.source.find_deleted(tasks) == [deleted, "unmarked"]
    with stand_in.server.outage():
        assert dispatcher.source.find_deleted(tasks) == []
    with closing(StandIn()) as other:
        dispatcher.source.configure([queue_of(Clearml(other))])
        assert dispatcher.source.find_deleted(tasks[:3]) == []
