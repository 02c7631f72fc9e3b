"""What an outcome's message says."""

from task_agent.backend import Exited
from task_agent.worker.closing import outcome_of

SECRET = "CANARY123456"


def test_a_command_that_was_cut_within_a_secret_is_named_without_that_word():
    cut = f"python {'x' * 185} {SECRET}"[:200]
    message = outcome_of(Exited(0, killed=(cut,)), None).message
    assert "python xxx" in message and "CANARY" not in message
