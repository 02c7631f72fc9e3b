"""Reading a log as a client would."""

from task_agent.model.logs import Cursor
from task_agent.node.logs.reading import read_log

SECRET = "CANARY123456"


def shown(folder, max_bytes=1 << 20, **options):
    seen, cursor = b"", Cursor()
    while not (chunk := read_log(folder, cursor, True, max_bytes, **options)).done:
        seen, cursor = seen + chunk.data, chunk.next
    return seen


def drain(folder, cursor, ended, max_bytes=1 << 20):
    seen = b""
    while (chunk := read_log(folder, cursor, ended, max_bytes)).data:
        assert len(chunk.data) <= max_bytes
        seen, cursor = seen + chunk.data, chunk.next
    assert chunk.done == ended
    return seen, chunk.next
