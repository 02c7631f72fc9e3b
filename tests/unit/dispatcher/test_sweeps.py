"""Filling in a sweep's values."""

import pytest

from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("out/{lr}", "out/0.1"),
        ("out/${lr}", "out/${lr}"),
        ("{{lr}} {other} {} { lr } {lr", "{{lr}} {other} {} { lr } {lr"),
        ('{"lr":{lr}}', '{"lr":0.1}'),
        ("${LR:-{lr}}", "${LR:-0.1}"),
        ("{lr}{next}", "0.1{lr}"),
    ],
)
def test_a_value_is_put_in_only_for_its_key_in_plain_braces(drained, written, filled):
    [task] = drained.call(m.Submit("token", spec(written), sweep={"lr": ("0.1",), "next": ("{lr}",)})).ids
    assert drained.show(task).command == (filled,)
