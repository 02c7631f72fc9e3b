"""The cache after a real power cut, and after a reboot."""

import pytest

from task_agent.envs.cache import integrity
from tests.rigs.environments import serve
from tests.rigs.power import Power
from tests.support.wheels import build_wheel

SHOW = "import toy; print(toy.VERSION)"


@pytest.fixture(autouse=True)
def index(agent):
    build_wheel(agent.wheels, "toy", files={"toy.py": "#" * 5000 + "\nVERSION = 'right'\n"})
    build_wheel(agent.wheels, "more")
    agent.write("show.py", SHOW)
    with serve(agent.wheels) as (url, _):
        agent.env["PIP_FIND_LINKS"] = url
        yield


def test_what_a_power_cut_emptied_is_fetched_again(agent):
    with Power(agent) as power:
        agent("daemon", "--detached")
        power.sync()
        # It is still running, since the end of a task syncs the disk.
        agent.wait_for_output(agent.submit("--package=toy", "--", "sh", "-c", "python show.py; sleep 300"), "right")
        power.state.commit_journal()
        power.cut()
        [module] = agent.state.glob("cache/envs/*/lib/*/site-packages/toy.py")
        if module.stat().st_size:  # another process has called sync()
            module.write_bytes(b"")
        assert agent("run", "--package=toy", "show.py").stdout == "right\n"
        assert agent("run", "--package=toy", "--package=more", "show.py").stdout == "right\n"


@pytest.mark.parametrize("ending", ["a reboot", "a power cut after the flush"])
def test_what_reached_the_disk_is_kept(agent, ending):
    with Power(agent) as power:
        agent("run", "--package=toy", "show.py")
        if ending == "a reboot":
            power.reboot()
        else:
            integrity.flush(agent.state / "cache")
            power.cut()
        [archive] = agent.state.glob("cache/uv/*/archive-v*/*")
        assert "reusing the environment" in agent("run", "--package=toy", "show.py").stderr
        other = agent("run", "--package=toy", "--package=more", "show.py")
        assert (other.stdout, "fail their check" in other.stderr, archive.exists()) == ("right\n", False, True)
