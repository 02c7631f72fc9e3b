"""Which interpreter a task gets."""

import sys
from pathlib import Path

import pytest

from task_agent.model.errors import PrepareFailed
from tests.support.rigs import conda_tools


@pytest.fixture
def old(machine):
    machine.variables["PATH"] += f":{conda_tools('python3.7', 'python=3.7')}/bin"


def test_an_old_interpreter_gets_pip(machine, old):
    machine.wheel("toy", scripts={"toy": "sys:exit"})
    task = machine.prepare(packages=("toy",), python="3.7")
    assert task.python("import sys, toy; print(sys.version_info[:2])") == "(3, 7)"
    assert "Successfully installed toy" in task.log
    assert task.facts.python.startswith("3.7.")
    script = '# /// script\n# requires-python = "<3.8"\n# ///\n'
    assert machine.prepare({"main.py": script}).facts.python.startswith("3.7.")
    assert machine.prepare({".python-version": "3.7.1\n"}).facts.python.startswith("3.7.")
    assert machine.prepare(queue={"python": "3.7"}).facts.python.startswith("3.7.")


def test_a_missing_version(machine):
    own = "{}.{}.{}".format(*sys.version_info)
    with pytest.raises(PrepareFailed, match=rf"Python 3\.99 is not installed.*there is .*{own}"):
        machine.prepare(python="3.99")
    task = machine.prepare(python="3.99", queue={"python_mismatch": "fallback"})
    assert task.facts.substitutions[0].startswith(f"Python {own} is used in place of 3.99")


def test_uv_provides_it(machine):
    machine.offer_python_37()
    task = machine.prepare(python="3.7")
    assert task.python("import sys; print(sys.base_prefix)").startswith(str(machine.paths.cache / "python"))

    module = Path(task.python("import shlex; print(shlex.__file__)"))
    module.chmod(0o644)
    module.write_text("")
    assert machine.prepare(python="3.7").python("import shlex; print(shlex.quote(''))") == "''"

    (module.parents[2] / ".notes/.sealed").unlink()  # it must not pass for a new download, and be sealed as it is
    module.chmod(0o644)
    module.write_text("")
    assert machine.prepare(python="3.7").python("import shlex; print(shlex.quote(''))") == "''"
