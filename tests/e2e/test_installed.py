"""The package as users install it, away from this checkout, and a backend from another package."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.agent import Agent

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("installed")


def pip(python, *args):
    """With no network: the dependencies are those of the tests' own environment."""
    subprocess.run([python, "-m", "pip", *args, "-q", "--no-deps", "--no-index", "--no-build-isolation"], check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    clone, venv = folder / "clone", folder / "venv"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"))
    git = ["git", "-C", clone, "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *args], check=True)
    pip(sys.executable, "wheel", "--wheel-dir", folder, f"git+file://{clone}")
    pip(sys.executable, "wheel", "--wheel-dir", folder, clone / "examples/niced-backend")
    shutil.copy(clone / "examples/niced-backend/test_contract.py", folder)
    shutil.rmtree(clone)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [packages] = venv.glob("lib/*/site-packages")
    for dependency in Path(sysconfig.get_path("purelib")).iterdir():
        if "task_agent" not in dependency.name and dependency.name != "__pycache__":
            (packages / dependency.name).symlink_to(dependency)
    (venv / "bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
    pip(venv / "bin/python", "install", *folder.glob("*.whl"))
    return folder


def test_the_wheel_holds_every_file_of_the_two_packages_and_nothing_else(installed):
    [wheel] = installed.glob("task_agent-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = [(top, path) for top in (ROOT / "agent", ROOT / "backends") for path in top.rglob("*") if path.is_file()]
    wanted = {str(path.relative_to(top)) for top, path in sources}
    assert packed == {name for name in wanted if not re.search(r"__pycache__|\.egg-info|ruff", name)}


def test_it_runs_a_task_and_one_line_swaps_in_a_backend_that_is_installed_later(installed, tmp_path):
    python = installed / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "uninstall", "-qy", "task-agent-niced"], check=True)
    with Agent(tmp_path, command=installed / "venv/bin/task-agent") as agent:
        agent.write("train.py", "import os\nprint(os.nice(0))\n")
        agent.queue("default", "backend = venv")
        usual = int(agent("run", "train.py").stdout)
        pip(python, "install", *installed.glob("task_agent_niced-*.whl"))
        agent.queue("default", "niced.level = 3\nbackend = niced")
        agent("reload")
        assert int(agent("run", "train.py").stdout) == min(usual + 3, 19)


def test_the_example_backend_passes_the_contract_suite(installed):
    pytest = [installed / "venv/bin/python", "-m", "pytest", "-q", "--basetemp", installed / "tmp", "test_contract.py"]
    done = subprocess.run(pytest, cwd=installed, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
