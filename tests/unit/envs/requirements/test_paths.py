"""Requirements that name a file or a folder. The index here has a package of each name, which must never be taken."""

import json
import subprocess

import pytest

from task_agent import envs
from task_agent.envs.plan.packages import make_plans
from task_agent.model.errors import InvalidSpec, PrepareFailed
from tests.rigs.environments import project_files, serve, user_environment, write_files
from tests.support.wheels import build_wheel

WHEEL = "own-1.0+fork-py3-none-any.whl"


@pytest.fixture(autouse=True)
def namesake(machine):
    machine.wheel("own", "9.0")
    machine.wheel("user", requires=["own"])


@pytest.mark.parametrize(
    "text",
    [
        f"own @ file:///absent/{WHEEL}",
        f"own[x]@file://localhost/absent/{WHEEL}#sha256=00",
        "own @ /absent/own",
        "own @ file:///absent/work",
        "own @ wheels/own.tar.gz",
        "own @ ~/absent",
        "own @ file:../beside",
        "own @ file://./gone",
        f"file:///absent/{WHEEL}",
        f"/absent/{WHEEL}",
        "file:///absent#egg=own",
        "-e file:///absent#egg=own",
        "-e own",
        "own-9.0.tgz",
        "-f ./gone\nown",
        "own @ file:///root/.clearml/venvs-builds/3.11/task_repository/repo.git/gone",
    ],
)
def test_a_missing_path_fails_the_task(machine, text):
    with pytest.raises((InvalidSpec, PrepareFailed), match=r"there is no"):
        machine.prepare({"requirements.txt": "-r more/nested.txt", "more/nested.txt": text})


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_a_constraint_on_a_missing_path_fails_the_task(machine, installer):
    files = {"requirements.txt": "user\n-c pins.txt", "pins.txt": f"own @ file:///absent/{WHEEL}"}
    with pytest.raises(PrepareFailed, match="could not install"):
        machine.prepare(files, queue={"installer": installer})


def test_a_missing_path_for_another_platform_does_not_count(machine):
    task = machine.prepare(packages=("own @ file:///C:/own ; os_name == 'nt'", "own ; os_name != 'nt'"))
    assert task.version("own") == "9.0"


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("/home/conda/feedstock_root/build_artifacts/own_1695434853/work", "own"),
        ("/tmp/build/80754af9/own_1644875935023/work", "own"),
        ("/C:/b/abs_1/croot/own_1682607685022/work", "own"),
        (
            "/croot/own_and_base_1708638617955/work/dist/own-1.26.4-cp311-cp311-linux_x86_64.whl#sha256=00",
            "own==1.26.4",
        ),
    ],
)
def test_where_conda_built_a_package_is_no_requirement(machine, path, line):
    planned = make_plans(machine.job({"requirements.txt": f"own @ file://{path}"}))
    assert planned.plans[0].lines == [line]
    assert "where conda built it" in planned.substitutions[0]


@pytest.mark.parametrize("left_over", [True, False])
@pytest.mark.parametrize("checkout", ["venvs-builds.1/3.11/task_repository/repo.git", f"tasks/{'a' * 32}/1/code"])
@pytest.mark.parametrize(
    ("text", "local"),
    [
        ("own @ file://OLD", "."),
        ("own[x] @ file://OLD/sub", "./sub[x]"),
        ("own @ file://OLD#subdirectory=sub", "./sub"),
        ("-e OLD/sub", "-e ./sub"),
        ("-e git+file://OLD@0123abc#egg=own&subdirectory=sub", "-e ./sub"),
        (f"own @ file://OLD/{WHEEL}", f"./{WHEEL}"),
        ("-r file://OLD/more.txt", "./sub"),
    ],
)
def test_a_path_into_an_old_checkout_means_the_tasks_own(machine, left_over, checkout, text, local):
    files = {"setup.py": "", "sub/setup.py": "", WHEEL: "", "more.txt": "./sub"}
    if left_over:
        write_files(machine.root / checkout, {**files, "more.txt": "stale"})
    [one] = make_plans(machine.job(files, recorded=text.replace("OLD", str(machine.root / checkout)))).plans
    assert (one.lines, one.local) == ([], [local])


def test_the_tasks_own_commit_is_what_gets_installed(machine):
    old = machine.root / "venvs-builds/3.11/task_repository/repo"
    write_files(old, project_files("own", "VERSION = 'another commit'"))
    task = machine.prepare(project_files("own", "VERSION = 'this commit'"), recorded=f"user\nown @ {old.as_uri()}")
    assert (task.version("own"), task.facts.packages) == ("this commit", ("user==1.0", "."))


def test_a_package_that_the_image_got_from_that_path_meets_the_line(machine):
    wheel = build_wheel(machine.root / "removed", "own", "1.0+fork")
    image, line = user_environment(machine.root / "image", wheel), f"own @ {wheel.as_uri()}"
    wheel.unlink()
    task = machine.prepare(recorded=line, existing_python=image)
    assert (task.version("own"), task.facts.packages) == ("1.0+fork", (line,))
    with pytest.raises(PrepareFailed, match="there is no such file"):
        machine.prepare(recorded=f"own @ file:///absent/{WHEEL}", existing_python=image)


def test_a_list_that_is_built_elsewhere_is_frozen_with_its_paths_and_indexes(machine):
    there = machine.root / "only on the cluster"
    with serve(machine.wheels) as (url, _):
        lines = [f"--find-links {url}", f"own @ {(there / WHEEL).as_uri()}"]
        job = machine.job(recorded="\n".join(lines))
        envs.write_bundle(job, machine.root / "bundle", image=False, gpus=False)
        build_wheel(there, "own", "1.0+fork")
        build = ["sh", machine.root / "bundle/build.sh", job.root, machine.root / "built"]
        subprocess.run(build, env={**machine.variables, "TASK_AGENT_UV": envs.uv_path()}, check=True)
    assert json.loads((machine.root / "built/facts.json").read_text())["packages"] == lines
