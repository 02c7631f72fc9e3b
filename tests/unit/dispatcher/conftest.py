import pytest

from task_agent.dispatcher import active_settings
from task_agent.plugins import load_plugin, plugin_names
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import Rig, ScriptedSource

ON_THE_GPU = 'gpu_groups = ["0"]'


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Not started yet. Each start counts as that of a new daemon."""
    rig = Rig(tmp_path)
    monkeypatch.setattr(active_settings, "_supervisor_id", lambda: str(rig.starts))
    yield rig
    rig.stop()


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Installs the source "scripted"."""
    info = tmp_path / "site/scripted-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[task_agent.sources]\nscripted = {ScriptedSource.__module__}:ScriptedSource\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(ScriptedSource, "waiting", {})
    monkeypatch.setattr(ScriptedSource, "broken", {})
    yield ScriptedSource
    plugin_names.cache_clear()
    load_plugin.cache_clear()


@pytest.fixture
def mixed(rig, source):
    """Three queues on one GPU."""
    remote = f"{ON_THE_GPU}\nsource = scripted"
    rig.configure(gpus=["0"], default=ON_THE_GPU, first=f"{remote}\npriority = 1", second=remote)
    return rig


@pytest.fixture
def drained(rig):
    rig.start().call(m.Drain(True))
    return rig
