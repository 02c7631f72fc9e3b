"""Chunks that do not fit, and uploads that are never finished. Whole submits are tested with the client."""

import os

import pytest

from task_agent.dispatcher.requests.submitting import ABANDONED_AFTER_S
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.task import Snapshot
from task_agent.protocol import messages as m
from task_agent.protocol.errors import SnapshotBaseMissing, UploadRequired
from tests.unit.dispatcher.rig import spec

SIZE = 2 * m.MAX_CHUNK_BYTES


def submit(*sizes, **fields):
    return m.Submit("token", spec(code=Snapshot("store", "tree")), pack_sizes=sizes, **fields)


def chunk(offset, size=10, pack=0):
    return m.UploadChunk("token", m.PackChunk(pack, offset, bytes(size)))


def unnamed_files(rig):
    """How many the dispatcher has open in its folder."""
    with os.scandir("/proc/self/fd") as descriptors:
        targets = [os.path.realpath(entry.path) for entry in descriptors]
    return sum(target.startswith(str(rig.paths.internal)) and target.endswith("(deleted)") for target in targets)


@pytest.fixture
def uploading(drained):
    """It has received the first 10 bytes of one pack."""
    with pytest.raises(UploadRequired):
        drained.call(submit(SIZE))
    drained.call(chunk(0))
    assert unnamed_files(drained) == 1
    return drained


def test_an_abandoned_upload_is_freed_and_one_that_goes_on_is_not(uploading):
    for offset in (10, 20):
        uploading.clock.step_wall(1e6)
        uploading.pass_time(ABANDONED_AFTER_S - 1)
        uploading.call(chunk(offset))
    uploading.pass_time(ABANDONED_AFTER_S + 1)
    uploading.until(lambda: unnamed_files(uploading) == 0)
    with pytest.raises(UploadRequired):
        uploading.call(chunk(30))


@pytest.mark.parametrize(
    ("offset", "size", "pack"), [(11, 1, 0), (-1, 1, 0), (10, m.MAX_CHUNK_BYTES + 1, 0), (0, 1, 1), (0, 1, -1)]
)
def test_a_chunk_that_does_not_fit_is_refused_and_ends_the_upload(uploading, offset, size, pack):
    with pytest.raises(InvalidSpec, match="out of order or too large"):
        uploading.call(chunk(offset, size, pack))
    assert unnamed_files(uploading) == 0


def test_a_pack_cannot_grow_beyond_its_size(drained):
    with pytest.raises(InvalidSpec, match="too large"):
        drained.call(submit(9, chunks=(chunk(0).chunk,)))


def test_a_pack_that_git_rejects_makes_no_task_and_leaves_nothing(drained):
    with pytest.raises(TaskAgentError, match="the snapshot cannot be stored"):
        drained.call(submit(10, chunks=(chunk(0).chunk,)))
    assert (drained.states(), unnamed_files(drained)) == ({}, 0)


@pytest.mark.parametrize(
    ("request_", "error", "problem"),
    [
        (submit(1 << 60), TaskAgentError, "it needs .* is free"),
        (submit(SIZE, SIZE, SIZE), TaskAgentError, "cannot read the request"),
        (submit(SIZE, queue="other"), InvalidSpec, "no queue 'other'"),
        (submit(SIZE, sweep={"key": ()}), InvalidSpec, "no value"),
        (submit(SIZE, after=("9",)), TaskAgentError, "no task '9'"),
        (submit(SIZE, base=Snapshot("store", "older")), SnapshotBaseMissing, "lacks"),
    ],
)
def test_a_submit_is_refused_before_its_upload(drained, request_, error, problem):
    with pytest.raises(error, match=problem):
        drained.call(request_)
    with pytest.raises(UploadRequired):
        drained.call(chunk(0))
