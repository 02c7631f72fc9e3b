"""From the command line of `submit` to the client's options."""

import pytest
from click.testing import CliRunner

from task_agent.cli.submit import submit
from task_agent.client import Client
from task_agent.client.options import TaskOptions
from task_agent.model.errors import InvalidSpec


@pytest.fixture
def parse(monkeypatch, tmp_path):
    submitted = []
    monkeypatch.setenv("TASK_AGENT_STATE_DIR", str(tmp_path))
    monkeypatch.setattr(Client, "submit", lambda self, options, folder: submitted.append(options) or ("1", "2"))

    def parse(*arguments):
        assert CliRunner().invoke(submit, arguments, catch_exceptions=False).output == "1\n2\n"
        return submitted.pop()

    return parse


def test_the_defaults_are_the_librarys_and_what_follows_the_script_is_its_own(parse):
    assert parse("train.py", "--name", "x") == TaskOptions(("train.py", "--name", "x"))


def test_variables_durations_and_sweeps_are_parsed(parse):
    options = parse("-e", "A=1=2", "-e", "B=", "-e", "C", "--timeout", "2m", "--sweep", "n=[1,2], [3],", "true")
    assert (options.env, options.timeout_s) == ({"A": "1=2", "B": "", "C": None}, 120)
    assert options.sweep == {"n": ("[1,2]", "[3]")}


@pytest.mark.parametrize("sweeps", [["n"], ["n="], ["a b=1"], ["n=1", "n=2"], ["n=[1,2"]])
def test_a_malformed_sweep_is_refused(parse, sweeps):
    with pytest.raises(InvalidSpec, match="--sweep"):
        parse(*(f"--sweep={sweep}" for sweep in sweeps), "true")
