"""Masking secrets in plain data."""

import pytest

from task_agent.model.secrets import mask_secrets

SECRET = "CANARY123456"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["--password", "two words", "--lr", "0.1"], ["--password", "********", "--lr", "0.1"]),
        (["--password=it's two"], ["--password=********"]),
        (["--password", "$UPER"], ["--password", "********"]),
        (["sh", "-c", f"HF_TOKEN={SECRET} python t.py"], ["sh", "-c", "HF_TOKEN=******** python t.py"]),
        (["-H", f"Authorization: Bearer {SECRET}"], ["-H", "Authorization: Bearer ********"]),
        (["sh", "-c", 'login --password "$PASSWORD"'], None),
        (["-c", "f(token=os.environ['HF_TOKEN'], key=len)"], None),
        (["--token", "{token}"], None),
        (["--use-auth-token", "train.py"], None),
        (["--password", "--verbose"], None),
    ],
)
def test_a_command_is_shown_without_its_secrets_and_otherwise_whole(command, expected):
    assert mask_secrets(command) == (expected or command)
