"""Submitting over the socket: what is sent, and what restarts and interrupts do to it."""

import random
import shutil
import subprocess

import pytest

from task_agent.client import listing
from task_agent.client.options import TaskOptions
from task_agent.model.errors import InvalidSpec
from task_agent.protocol import messages as m

TRAIN = TaskOptions(["train.py"])
DATA = random.Random(0).randbytes(2 * m.MAX_CHUNK_BYTES + 1000)
WITH_UPLOAD = ["Submit", "UploadChunk", "UploadChunk", "UploadChunk", "Submit"]


@pytest.fixture
def large_project(project):
    (project / "data.bin").write_bytes(DATA)
    return project


def stored_file(rig, task, name):
    snapshot = rig.dispatcher.store.spec(task).code
    git_dir = rig.paths.snapshots / snapshot.store
    return subprocess.check_output(["git", f"--git-dir={git_dir}", "cat-file", "blob", f"{snapshot.tree}:{name}"])


def at_reply(transport, number, action):
    """Do this when that reply, counted from 1, has come and before the client sees it."""

    def on_reply(kind):
        if len(transport.sent) == number:
            transport.on_reply = lambda kind: None
            action()

    transport.on_reply = on_reply


def test_a_small_submit_is_one_request(rig, client, transport, project):
    for text in ("first", "edited", "edited"):
        (project / "train.py").write_text(text)
        [task] = client.submit(TRAIN, project)
        assert (transport.take_sent()[0], stored_file(rig, task, "train.py")) == (["Submit"], text.encode())


def test_a_large_snapshot_goes_in_chunks_and_only_once(rig, client, transport, large_project, monkeypatch):
    monkeypatch.setattr(listing, "_RECENT_S", -60)  # a file that was only just written is always sent again
    [task] = client.submit(TRAIN, large_project)
    assert max(size for _, size in transport.sent) < m.MAX_CHUNK_BYTES + 1000
    assert (transport.take_sent()[0], stored_file(rig, task, "data.bin")) == (WITH_UPLOAD, DATA)

    (large_project / "train.py").write_text("edited")
    [task] = client.submit(TRAIN, large_project)
    kinds, size = transport.take_sent()
    assert (kinds, size < 2000, stored_file(rig, task, "data.bin")) == (["Submit"], True, DATA)

    shutil.rmtree(rig.paths.cache / "submits")  # the client no longer knows what the daemon has
    client.submit(TRAIN, large_project)
    assert transport.take_sent()[0] == ["Submit"]


def test_history_and_files_both_arrive_in_one_upload(rig, client, transport, large_project):
    for args in (["init"], ["add", "data.bin"], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "one"]):
        subprocess.run(["git", *args], cwd=large_project, check=True, capture_output=True)
    [task] = client.submit(TRAIN, large_project)
    assert [stored_file(rig, task, name) for name in ("data.bin", "train.py")] == [DATA, b"print(1)\n"]


def test_a_daemon_that_lost_its_store_gets_everything_again(rig, client, transport, large_project):
    client.submit(TRAIN, large_project)
    shutil.rmtree(rig.paths.snapshots)
    transport.take_sent()
    [task] = client.submit(TRAIN, large_project)
    assert (transport.take_sent()[0], stored_file(rig, task, "data.bin")) == (["Submit", *WITH_UPLOAD], DATA)


@pytest.mark.parametrize("number", range(1, len(WITH_UPLOAD) + 1))
def test_a_restart_that_loses_any_one_reply_makes_one_whole_task(rig, client, transport, large_project, number):
    def restart():
        rig.stop()
        rig.start()
        raise ConnectionResetError

    at_reply(transport, number, restart)
    assert client.submit(TRAIN, large_project) == ("1",)
    assert (list(rig.states()), stored_file(rig, "1", "data.bin")) == (["1"], DATA)


@pytest.mark.parametrize("number", range(1, len(WITH_UPLOAD) + 1))
def test_a_request_that_arrives_twice_at_once_counts_once(rig, client, transport, large_project, number):
    send = transport.send

    def send_twice(frames):
        send(frames)
        if len(transport.sent) == number:
            send(frames)

    transport.send = send_twice
    assert client.submit(TRAIN, large_project) == ("1",)
    assert (list(rig.states()), stored_file(rig, "1", "data.bin")) == (["1"], DATA)


@pytest.mark.parametrize(("number", "states"), [(1, {}), (3, {}), (5, {"1": "aborted"})])
def test_an_interrupted_submit_leaves_no_task_to_run(rig, client, transport, large_project, number, states):
    def interrupt():
        raise KeyboardInterrupt

    at_reply(transport, number, interrupt)
    with pytest.raises(KeyboardInterrupt):
        client.submit(TRAIN, large_project)
    rig.settle()
    assert rig.states() == states


def test_a_wrong_queue_is_refused_before_any_upload(client, transport, large_project):
    with pytest.raises(InvalidSpec, match="no queue 'other'"):
        client.submit(TaskOptions(["train.py"], queue="other"), large_project)
    assert transport.take_sent()[0] == ["Submit"]


def test_only_the_given_folder_and_variables_count(rig, client, project, variables, monkeypatch):
    monkeypatch.setenv("COLOUR", "of the process")
    monkeypatch.setenv("GIT_CONFIG_COUNT", "not a number")  # every git that gets this fails
    variables["COLOUR"] = "given"
    for name in ("sub/run.py", "sub/pins.txt", "data/file"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    subprocess.run(["git", "init"], cwd=project, env=variables, check=True, capture_output=True)
    options = TaskOptions(["../sub/run.py"], env={"COLOUR": None}, requirements="pins.txt", links=["../data"])
    [task] = client.submit(options, project / "sub")
    spec = rig.dispatcher.store.spec(task)
    assert (spec.workdir, spec.command.args, spec.requirements.file) == ("sub", ("run.py",), "sub/pins.txt")
    assert (spec.environment, spec.links) == ({"COLOUR": "given"}, {"data": str(project / "data")})


def test_notices_go_to_the_callback_and_nothing_is_printed(client, project, notices, capfd):
    assert client.submit(TaskOptions(["train.py"], sweep={"lr": ["1", "2"]}), project) == ("1", "2")
    assert notices == ["no argument holds {lr}, so the tasks of the sweep differ only in their names"]
    assert capfd.readouterr() == ("", "")
