"""Whose files a task uses, and what `rm` makes of that."""

import os

import pytest

from task_agent.model.errors import TaskAgentError
from task_agent.model.task import InPlace
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec

USES = {
    "link": lambda path: {"spec": spec(links={"out": path})},
    "in place": lambda path: {"spec": spec(code=InPlace(path))},
    "argument": lambda path: {"spec": spec("eval", f"--checkpoint={path}/model.pt")},
    "script": lambda path: {"spec": spec("sh", "-c", f"cp '{path}/../../9/../1/x' .")},
    "variable": lambda path: {"spec": spec(environment={"SEARCH": f"/data:{path}"})},
    "through a link of the user's": lambda path: {"spec": spec("/home/latest"), "real_paths": (path,)},
    "sweep": lambda path: {"spec": spec(path[:-3] + "{n}/1"), "sweep": {"n": ("1",)}},
}


@pytest.mark.parametrize("use", USES)
def test_rm_refuses_a_task_whose_files_another_uses(rig, use):
    rig.start().run(wrote=["model.pt"])
    rig.call(m.Submit("token", **USES[use](f"{rig.paths.tasks}/1/1")))
    rig.end("2")
    with pytest.raises(TaskAgentError, match="files of task 1 are used by task 2"):
        rig.remove("1")
    assert (rig.paths.tasks / "1/1/model.pt").exists()
    rig.remove("1", "2")
    assert (rig.states(), os.listdir(rig.paths.records), list(rig.paths.tasks.glob("[!.]*"))) == ({}, [], [])


def test_force_removes_it_and_a_longer_id_is_no_use_of_it(rig):
    rig.start().run(wrote=["model.pt"])
    rig.run(f"{rig.paths.tasks}/1/1", wrote=["model.pt"])
    rig.run(f"{rig.paths.tasks}/21/1")
    rig.remove("1", force=True)
    rig.remove("2")
    assert list(rig.states()) == ["3"]


def test_a_servers_task_uses_files_too(rig, source):
    rig.configure(default="", remote="source = scripted")
    rig.start().run(wrote=["model.pt"])
    source.broken["arguments"], source.waiting["remote"] = ["cat", f"{rig.paths.tasks}/1/1/model.pt"], ["abc"]
    rig.end("abc")
    with pytest.raises(TaskAgentError, match="used by task abc"):
        rig.remove("1")
