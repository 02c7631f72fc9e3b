"""From a submitter's options to a spec."""

import pytest

from task_agent.client.options import TaskOptions
from task_agent.client.spec import SpecBuilder
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Command


@pytest.mark.parametrize(
    ("options", "command"),
    [
        (TaskOptions(["train.py", "-x"]), Command("python", ("train.py", "-x"))),
        (TaskOptions(["pkg.train"], module=True), Command("python", ("-m", "pkg.train"))),
        (TaskOptions(["run.sh"]), Command("program", ("bash", "run.sh"))),
        (TaskOptions(["tool"]), Command("program", ("./tool",))),
        (TaskOptions(["true"]), Command("program", ("true",))),  # on PATH, which comes before the project's file
    ],
)
def test_the_first_argument_decides_how_the_command_is_run(project, variables, options, command):
    for name in ("tool", "true"):
        (project / name).touch(0o755)
    assert SpecBuilder(options, project, variables).base.command == command


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"arguments": []}, "no command"),
        ({"arguments": ["missing.py"]}, "there is no file missing.py"),
        ({"arguments": ["../outside.py"]}, "outside the project"),
        ({"commit": "abc"}, "choose within --repo"),
        ({"python": "2.7"}, "not a version of Python 3"),
        ({"env": {"UNSET": None}}, "no such variable"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "leased"),
        ({"links": ["missing"]}, "no such file or folder"),
        ({"links": ["."]}, "the project itself"),
        ({"requirements": "missing.txt"}, "no such file"),
    ],
)
def test_wrong_options_are_refused(project, variables, fields, problem):
    (project.parent / "outside.py").touch()
    with pytest.raises(InvalidSpec, match=problem):
        SpecBuilder(TaskOptions(**{"arguments": ["train.py"], **fields}), project, variables).for_snapshot(project)


@pytest.mark.parametrize("first", ["venv", "conda"])
def test_of_two_activated_environments_the_first_on_path_counts(tmp_path, project, first):
    for name in ("venv", "conda"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin/python").touch()
    path = f"{tmp_path}/{first}/bin:{tmp_path}/venv/bin:{tmp_path}/conda/bin"
    variables = {"VIRTUAL_ENV": f"{tmp_path}/venv", "CONDA_PREFIX": f"{tmp_path}/conda", "PATH": path}
    spec = SpecBuilder(TaskOptions(["train.py"]), project, variables).base
    assert spec.requirements.activated == f"{tmp_path}/{first}/bin/python"
