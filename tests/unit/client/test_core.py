"""The client's methods, with a daemon and without one."""

import pytest

from task_agent.client import Client, IfStopped, core
from task_agent.client.options import TaskOptions
from task_agent.model.attempt import Reason, State
from task_agent.model.errors import Conflict, InvalidConfig, InvalidSpec, NoSuchTask, Unreachable
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.logs.secret_list import add_secrets


def write_log(rig, attempt, text):
    folder = AttemptFolder.of(rig.paths, attempt)
    add_secrets(folder, [])
    with folder.log(Part.TASK).open("a") as log:
        log.write(text)


def text_of(chunks):
    return b"".join(chunk.data for chunk in chunks).decode()


@pytest.fixture
def two_attempts(rig, client):
    """Task 1 has failed once, and is running again."""
    rig.submit(retries=1)
    write_log(rig, "1.1", "first\n")
    rig.end("1", Reason.EXIT_CODE)
    write_log(rig, "1.2", "second\n")


def test_errors_keep_their_type_across_the_socket(rig, client, project):
    running = rig.submit()
    for call in (client.show, client.retry, lambda task: client.abort([task]), lambda task: client.wait([task])):
        with pytest.raises(NoSuchTask, match="there is no task '9'\nhint: `task-agent ls`"):
            call("9")
    with pytest.raises(Conflict, match="task 1 is running"):
        client.retry(running)
    with pytest.raises(Conflict, match="task 1 is running"):
        client.remove([running])
    with pytest.raises(InvalidSpec, match="gives a task"):
        client.submit(TaskOptions(["true"], gpus=99, in_place=True), project)
    rig.configure(default="slots = many")
    with pytest.raises(InvalidConfig, match="The old settings stay in force"):
        client.reload()
    assert "the last reload failed" in client.status().problems[0]


def test_tasks_are_listed_in_pages_and_by_filter(rig, client, project, monkeypatch):
    monkeypatch.setattr(core, "PAGE_SIZE", 2)
    client.drain()
    client.submit(TaskOptions(["echo", "{n}"], sweep={"n": list("abcde")}, in_place=True), project)
    client.abort(["2"])

    def ids(**filters):
        return "".join(task.id for task in client.tasks(**filters))

    assert (ids(), ids(states=[State.QUEUED]), ids(queue="other")) == ("12345", "1345", "")
    assert (ids(limit=2), ids(limit=2, oldest=True)) == ("45", "12")


def test_a_log_is_read_across_attempts_or_for_one_or_from_a_cursor(rig, client, two_attempts):
    chunks = list(client.read_log("1"))
    assert (text_of(chunks), text_of(client.read_log("1", attempt=1))) == ("first\nsecond\n", "first\n")
    write_log(rig, "1.2", "more\n")
    assert text_of(client.read_log("1", start=chunks[-1].next)) == "more\n"
    with pytest.raises(InvalidSpec, match="has had 2 attempts"):
        list(client.read_log("1", attempt=3))


def test_following_ends_with_the_task(rig, client, two_attempts):
    text = ""
    for chunk in client.read_log("1", follow=True):
        text += chunk.data.decode()
        if chunk.data == b"second\n":
            write_log(rig, "1.2", "last\n")
            rig.end("1")
    assert text == "first\nsecond\nlast\n"


def test_with_no_daemon_tasks_are_read_from_disk_only_if_asked(rig, two_attempts, notices):
    rig.stop()
    (rig.paths.run / "control").unlink(missing_ok=True)  # ZeroMQ closes the socket a moment later
    with Client(rig.paths) as client, pytest.raises(Unreachable, match="not running"):
        client.tasks()
    with Client(rig.paths, IfStopped.USE_DISK, notify=notices.append) as client:
        assert (len(client.tasks()), client.show("1").attempts, client.cache_entries()) == (1, 2, [])
        assert text_of(client.read_log("1")) == "first\nsecond\n"
        with pytest.raises(NoSuchTask):
            client.show("9")
        with pytest.raises(Unreachable):
            client.abort(["1"])
    assert notices == ["the daemon is not running, so tasks that were under way may have ended since"]
