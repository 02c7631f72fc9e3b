"""The daemon's own folders and small files are damaged, and get repaired."""

import os
import stat

import pytest

from task_agent.dispatcher.profile_marks import Mark, live_marks, write_mark
from task_agent.model.settings import QueueSettings
from task_agent.protocol import messages as m


def test_folders_that_a_task_closed_get_their_modes_back(rig):
    rig.start().run()
    rig.paths.tasks.chmod(0o2750)
    rig.pass_time(1)
    folders = (rig.paths.records, rig.paths.tasks, rig.paths.state)
    before = [stat.S_IMODE(folder.stat().st_mode) for folder in folders]
    for folder in folders:
        folder.chmod(0)
    rig.run()
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == before


@pytest.mark.parametrize("damage", [lambda path: None, lambda path: path.write_bytes(b"\xff\0"), os.mkdir])
def test_the_daemons_small_files_heal(rig, damage):
    rig.start().call(m.SetProfile("profile", (QueueSettings(name="extra"),)))
    (rig.paths.run / "profiles").mkdir()
    os.close(write_mark(rig.paths, Mark("profile", held=False)))
    agent_id = os.readlink(link := rig.paths.internal / "agent-id")
    rig.stop()
    files = [link, rig.paths.interrupted, rig.paths.run / "control", rig.paths.internal / "workers"]
    for path in (*files, rig.paths.records.with_name("counters"), *rig.paths.run.glob("profiles/*")):
        path.unlink(missing_ok=True)
        damage(path)
    rig.start().run()
    status = rig.status()
    assert (os.readlink(link), status.profiles, status.problems, live_marks(rig.paths)) == (
        agent_id,
        ("profile",),
        (),
        [],
    )
