"""What envs relies on in uv and pip that they do not promise. Run these before raising a bound in pyproject.toml."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from task_agent import envs
from task_agent.envs.install.packages import _own_pip
from task_agent.envs.portable import interpreters
from task_agent.envs.portable.cache import downloads
from task_agent.envs.portable.install import frozen, uv_or_pip, venvs
from tests.rigs.environments import build_sdist, serve


@pytest.mark.parametrize("name", ["uv", "pip"])
def test_the_tool_has_an_upper_bound_that_it_meets(name):
    pyproject = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())
    [specifier] = [
        line.specifier for line in map(Requirement, pyproject["project"]["dependencies"]) if line.name == name
    ]
    assert "<" in str(specifier) and importlib.metadata.version(name) in specifier


def test_the_layout_of_uvs_cache(machine):
    machine.wheel("toy", files={"toy.py": ""})
    build_sdist(machine.wheels, "built")
    with serve(machine.wheels) as (url, _):
        machine.variables["PIP_FIND_LINKS"] = url
        task = machine.prepare(packages=("toy", "built"))
    [cache] = machine.paths.cache.glob("uv/*/")
    paths = {str(path.relative_to(cache)): path for path in cache.rglob("*")}

    [module] = [name for name in paths if name.endswith("/toy.py")]
    assert downloads._UV_PACKAGE.fullmatch(os.path.dirname(module))
    assert paths[module].samefile(next(task.base.glob("lib/*/site-packages/toy.py")))
    [source] = [name for name in paths if name.endswith("/BUILD.py")]
    assert downloads._UV_SOURCES.fullmatch(os.path.dirname(source))
    [pointer] = [path for name, path in paths.items() if re.fullmatch(r"wheels-v\d+/.*/toy/.*\.http", name)]
    assert pointer.with_suffix("").resolve() == paths[module].parent


@pytest.mark.parametrize(
    ("requirement", "pattern"),
    [
        ("absent", "not found in the (package registry|provided)"),
        ("toy==1.0 --hash=sha256:" + "0" * 64, "Hash mismatch"),
        ("toy==1.0+vendor", frozen._PLATFORM),
        ("foreign", frozen._PLATFORM),
        ("broken", r"Failed to (?:download and )?build\s+`broken"),
        ("down @ URL/down-1.0-py3-none-any.whl", uv_or_pip._NETWORK),
    ],
)
def test_the_wording_of_uvs_failures(machine, requirement, pattern):
    machine.wheel("toy")
    machine.wheel("foreign").rename(machine.wheels / "foreign-1.0-py3-none-win_amd64.whl")
    build_sdist(machine.wheels, "broken", at_build="import absent")
    with serve(machine.wheels) as (closed, _):
        (machine.root / "list.txt").write_text(requirement.replace("URL", closed))
    argv = [envs.uv_path(), "pip", "install", "--no-cache", "--no-index", "-f", machine.wheels, "-p", sys.executable]
    argv += ["--target", machine.root / "target", "-r", machine.root / "list.txt"]
    done = subprocess.run(argv, env=machine.variables | {"UV_HTTP_RETRIES": "0"}, capture_output=True, text=True)
    assert done.returncode and re.search(pattern, " ".join(done.stderr.split())), done.stderr


def test_a_copy_of_the_agents_pip_runs_and_hides_what_is_below_from_a_build(machine, monkeypatch):
    """The second part depends on how pip finds the folders to hide; see `venvs.create`."""
    below, root = machine.root / "below", machine.root / "venv"
    below.mkdir()
    (below / "hidden.py").touch()
    venvs.create(root, interpreters.describe(), [str(below), str(machine.root / "lent")])
    with monkeypatch.context() as patched:
        patched.setattr(os, "__file__", str(machine.root / "os.py"))  # as for an interpreter without ensurepip
        venvs.provide_pip(machine.root / "lent", str(_own_pip()))
    assert (machine.root / "lent/pip/__main__.py").exists()
    build_sdist(machine.wheels, "toy", at_build="import importlib.util as u; assert not u.find_spec('hidden')")
    subprocess.run([root / "bin/python", "-m", "pip", "install", "toy"], env=machine.variables, check=True)
    subprocess.run([root / "bin/python", "-c", "import hidden, toy"], check=True)
