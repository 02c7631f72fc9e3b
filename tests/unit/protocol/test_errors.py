"""An error's code gives its type back."""

import pytest

from task_agent.code.git import GitFailed
from task_agent.model.errors import Conflict, InvalidConfig, InvalidSpec, NoSuchTask, TaskAgentError, Unreachable
from task_agent.protocol.errors import SnapshotBaseMissing, UploadRequired, error_code, error_type


@pytest.mark.parametrize(
    "raised", [TaskAgentError, InvalidSpec, InvalidConfig, NoSuchTask, Conflict, SnapshotBaseMissing, UploadRequired]
)
def test_an_error_with_a_code_keeps_its_type(raised):
    assert error_type(error_code(raised("message"))) is raised


def test_a_subclass_without_a_code_arrives_as_its_nearest_base():
    class Particular(InvalidSpec):
        pass

    assert error_type(error_code(Particular("message"))) is InvalidSpec
    assert error_type(error_code(GitFailed("message"))) is TaskAgentError


def test_an_answer_of_the_daemon_never_says_that_the_daemon_is_unreachable():
    assert error_type(error_code(Unreachable("message"))) is TaskAgentError


def test_a_code_of_a_newer_daemon_is_a_plain_error():
    assert error_type(b"not-invented-yet") is TaskAgentError
