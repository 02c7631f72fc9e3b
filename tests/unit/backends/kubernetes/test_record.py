import json

import pytest

from task_agent.backend import Cause, ExitRecord
from task_agent_backends.kubernetes.record import PodRecord


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"code": 0, "by_itself": True}, ExitRecord(0, Cause.ITSELF)),
        ({"code": 143}, ExitRecord(143, Cause.AGENT)),
        ({"code": 0, "signalled_by_cluster": True}, ExitRecord(0, Cause.OUTSIDE)),
    ],
)
def test_a_record_of_stored_format_1_keeps_its_exit(tmp_path, fields, expected):
    stored = {"namespace": "n", "job": "j", "container": "task", "with_uv": False, "carries_output": True, "stage": 5}
    stored |= {"pull_timeout_s": 60, "setup_timeout_s": 60, "setup_deadline": 1.5, **fields}
    (tmp_path / "record.json").write_text(json.dumps(stored))
    record = PodRecord.read(tmp_path)
    assert record.exit == expected
    record.write(tmp_path)
    assert PodRecord.read(tmp_path) == record
