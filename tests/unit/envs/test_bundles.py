"""Environments that are built with no agent present, as in a pod, with and without a cache volume."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from task_agent import envs
from task_agent.model.task import Provenance
from task_agent.node.disk.files import remove_tree
from tests.rigs.environments import build_sdist, project_files, serve, user_environment
from tests.rigs.git import Repo
from tests.support.wheels import build_wheel


@pytest.mark.parametrize("uv", [envs.uv_path(), "none"], ids=["uv", "pip"])
def test_it_builds_with_no_agent(machine, uv):
    machine.wheel("toy")
    head = Repo(machine.root / "dep", project_files("dep")).head
    files = {"requirements.txt": f"toy\n-e .\ngit+file://{machine.root}/dep", **project_files("own")}
    wants_uv, _, facts = machine.build_bundle(machine.job(files), TASK_AGENT_UV=uv, TASK_AGENT_PYTHON=sys.executable)
    assert wants_uv
    assert facts["packages"] == [f"dep @ git+file://{machine.root}/dep@{head}", "toy==1.0", "-e ."]


def test_a_volume_keeps_bases_that_are_unchanged(machine):
    machine.wheel("toy")
    variables = {"TASK_AGENT_UV": envs.uv_path(), "TASK_AGENT_ENV_CACHE": str(machine.root / "volume")}
    first, second = (machine.build_bundle(machine.job(packages=("toy",)), **variables)[1] for _ in range(2))
    assert (second.stdout, "reusing" in second.stderr) == (first.stdout, True)
    assert list(Path(first.stdout.strip()).parent.glob("__pycache__/*.pyc"))
    Path(first.stdout.strip()).chmod(0o644)
    Path(first.stdout.strip()).write_text("")
    assert machine.build_bundle(machine.job(packages=("toy",)), **variables)[1].stdout != first.stdout


def test_a_volume_notices_a_new_wheel_file_in_the_original_list(machine):
    variables = {"TASK_AGENT_UV": envs.uv_path(), "TASK_AGENT_ENV_CACHE": str(machine.root / "volume")}
    for text in ("# first", "# second"):
        wheel = build_wheel(machine.root, "toy", files={"toy.py": text})
        job = machine.job(
            {wheel.name: wheel.read_bytes()},
            recorded="gone==1",
            original=f"./{wheel.name}",
            provenance=Provenance.FROZEN,
        )
        assert Path(machine.build_bundle(job, **variables)[1].stdout.strip()).read_text() == text


def test_an_images_own_python(machine):
    python = user_environment(machine.root / "image", machine.wheel("toy"))
    variables = {"PATH": f"{python.parent}:/usr/bin:/bin", "TASK_AGENT_UV": envs.uv_path()}
    wants_uv, _, facts = machine.build_bundle(machine.job(), image=True, **variables)
    assert (wants_uv, facts["packages"]) == (False, ["toy==1.0"])
    machine.wheel("toy", "2.0")
    _, done, facts = machine.build_bundle(machine.job(packages=("toy>1",)), "--globally", **variables)
    assert done.stdout.startswith(str(machine.root / "image"))
    assert facts["packages"] == ["toy==2.0"]


@pytest.fixture
def on_volume(machine):
    """Builds with a cache volume, and returns the path of the module `toy` and the log."""

    def run(job, **variables):
        variables |= {"TASK_AGENT_UV": envs.uv_path(), "TASK_AGENT_ENV_CACHE": str(machine.root / "volume")}
        done = machine.build_bundle(job, **variables)[1]
        return Path(done.stdout.strip()), done.stderr

    return run


def overwrite(path, text):
    path.chmod(0o755)
    path.write_text(text)


def test_a_volume_refreshes_unpinned_names_unless_the_index_is_down(machine, on_volume):
    machine.variables["PIP_RETRIES"] = "0"
    machine.wheel("toy")
    with serve(machine.wheels) as (url, _):
        machine.variables["PIP_FIND_LINKS"] = url
        first, _ = on_volume(machine.job(packages=("toy",)))
        second, _ = on_volume(machine.job(packages=("toy",), queue={"refresh": 0}))
    assert second != first and first.exists()  # a pod may still be running on it
    remove_tree(machine.root / "volume/downloads")
    third, log = on_volume(machine.job(packages=("toy",), queue={"refresh": 0}))
    assert third == second and "using the earlier environment" in log


@pytest.mark.parametrize("variable", ["CFLAGS", "TASK_AGENT_IMAGE_ID"])
def test_a_volume_keeps_apart_what_was_built_differently(machine, on_volume, variable):
    build_sdist(machine.wheels, "toy", at_build=f"text = '# ' + os.environ[{variable!r}]")
    for value in ("first", "second"):
        module, _ = on_volume(machine.job(packages=("toy==1.0",)), **{variable: value})
        assert module.read_text() == f"# {value}"


def test_a_volume_fetches_a_damaged_download_again(machine, on_volume):
    machine.wheel("toy", files={"toy.py": "# right"})
    on_volume(machine.job(packages=("toy",)))
    overwrite(next(machine.root.glob("volume/downloads/*/archive-v*/*/toy.py")), "# wrong")
    assert on_volume(machine.job(packages=("toy==1.0",)))[0].read_text() == "# right"


def test_a_volume_deletes_only_what_went_unused_for_a_month(machine, on_volume):
    machine.wheel("toy")
    old, used = (on_volume(machine.job(packages=(line,)))[0] for line in ("toy==1.0", "toy==1"))
    for meta in machine.root.glob("volume/*/*/.notes"):
        os.utime(meta, (0, 0))
    on_volume(machine.job(packages=("toy==1",)))
    on_volume(machine.job(packages=("toy",)))
    assert (old.exists(), used.exists()) == (False, True)


@pytest.mark.parametrize(
    ("image_has_python", "file"),
    [(True, "lib/python3.7/csv.py"), (False, "lib/python3.7/this.py"), (False, "lib/python3.7/json/decoder.py")],
    ids=["beside the image's", "the only one", "the only one, and the program cannot start"],
)
def test_a_volume_replaces_a_damaged_interpreter(machine, on_volume, image_has_python, file):
    machine.offer_python_37()
    machine.wheel("toy")
    if not image_has_python:
        (programs := machine.root / "programs").mkdir()
        for name in ("sh", "dirname", "mkdir", "rm", "chmod", "find", "sync"):
            (programs / name).symlink_to(shutil.which(name))
        machine.variables["PATH"] = str(programs)
    on_volume(machine.job(packages=("toy",), python="3.7"))
    [module] = {path.resolve() for path in machine.root.glob(f"volume/python/*/{file}")}
    text = module.read_text()
    overwrite(module, "")
    assert "is damaged; deleting it" in on_volume(machine.job(packages=("toy",), python="3.7"))[1]
    assert not module.exists() or module.read_text() == text
