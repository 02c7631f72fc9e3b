"""The power-cut rig loses what a real cut may lose, and nothing else."""

import subprocess
from pathlib import Path

from tests.rigs.power import BOOT_ID, Power


def test_a_cut_keeps_only_what_was_synced(agent):
    real_boot = Path(BOOT_ID).read_text()
    with Power(agent) as power:
        first_boot = Path(BOOT_ID).read_text()
        folders = [agent.state, power.add_disk("data")]
        for folder, disk in zip(folders, power.disks, strict=True):
            (folder / "synced").write_text("whole")
            disk.sync()
            (folder / "named").write_text("lost")
            disk.commit_journal()
            (folder / "unsynced").write_text("lost")
        power.cut()
        for folder in folders:
            assert {path.name: path.read_text() for path in folder.iterdir()} == {"synced": "whole", "named": ""}
        assert len({real_boot, first_boot, Path(BOOT_ID).read_text()}) == 3
    assert Path(BOOT_ID).read_text() == real_boot
    assert str(agent.root) not in subprocess.run(["losetup", "--list"], capture_output=True, text=True).stdout


def test_a_cut_keeps_the_files_that_were_chosen_as_written_back(agent):
    with Power(agent) as power:
        for name in ("early", "late"):
            (agent.state / name).write_text("whole")
        power.cut(written_back=lambda path: path.name == "early")
        assert {path.name: path.read_text() for path in agent.state.iterdir()} == {"early": "whole", "late": ""}


def test_a_reboot_ends_tasks_in_good_order_and_keeps_everything(agent):
    with Power(agent) as power:
        script = "trap 'echo saved; exit 1' TERM; echo begun; while :; do sleep 0.05; done"
        task = agent.submit("--", "sh", "-c", script)
        agent.wait_for_output(task, "begun")
        (agent.state / "unsynced").write_text("whole")
        power.reboot()
        assert agent.processes() == []
        assert (agent.state / "unsynced").read_text() == "whole"
        agent("daemon", "--detached")
        assert agent.wait(task)["reason"] == "interrupted"
        assert "saved" in agent.log(task)
