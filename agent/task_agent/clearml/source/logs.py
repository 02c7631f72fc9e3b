"""Sending an attempt's log as the server's events: complete, in order, once, and with progress bars collapsed."""

import codecs
import re
import time
from collections.abc import Iterator

from msgspec.structs import replace

from task_agent.clearml.source.api import ClearmlApi, Json, NotSent, Rejected, ServerError
from task_agent.clearml.source.hints import reword_log
from task_agent.model.attempt import Attempt
from task_agent.model.logs import Cursor, Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.logs.reading import MAX_CHUNK_BYTES, read_log

MAX_EVENT_BYTES = 64 << 10
MIN_BATCH_BYTES = 4 << 10
HOLD_LINE_S = 1.0  # a line without its end is sent as it is after this long
HOLD_BAR_S = 5.0  # between two snapshots of a progress bar
SETTLE_S = 1.0  # for the server to finish a request whose reply was lost


def split_messages(data: bytes, max_bytes: int, flush: bool, collapse: bool = True) -> Iterator[tuple[str, int]]:
    """Yield the messages in `data`, each with the offset at which it ends. Text that was redrawn yields an empty one.

    Unless `flush` is set, an unfinished last line is left out, for the caller to read again.
    """
    data = data.replace(b"\x1b[A\n", b"\r\r\r\r")  # up and down again: how tqdm redraws a nested bar
    if not collapse:
        data = re.sub(rb"\r(?=[^\r\n])", b"\n", data)
    start = 0
    while window := data[start : start + max_bytes]:
        last_redraw = window.rstrip(b"\r").rfind(b"\r")
        if b"\n" in window:
            end = window.rfind(b"\n") + 1
            text = _last_redraws(window[:end])
        elif last_redraw > 0:  # what comes before it has been overwritten
            end, text = last_redraw, b""
        elif len(window) == max_bytes:
            end = codecs.utf_8_decode(window, "replace", False)[1]  # never within a character
            text = _last_redraws(window[:end])
        elif flush:
            end = len(window)
            text = _last_redraws(window + b"\n" if b"\r" in window else window)
        else:
            return
        start += end
        yield text.decode(errors="replace"), start


def _last_redraws(text: bytes) -> bytes:
    """Keep of each line only what follows its last carriage return."""
    if b"\r" not in text:
        return text
    return b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in text.split(b"\n"))


class LogShipper:
    """Sends one attempt's log in batches.

    It stores no position: each event's key holds its offset in the log, so the server knows how far it has got. The
    server would store a repeated event twice, so after a lost reply or a restart its events are read first.
    """

    def __init__(self, folder: AttemptFolder, attempt: Attempt, worker: str, collapse: bool, resumed: bool) -> None:
        self.done = False
        self.behind = False  # there is more to send at once
        self._folder, self._collapse = folder, collapse
        self._common = {"type": "log", "task": attempt.task, "level": "DEBUG", "worker": worker, "allow_locked": True}
        self._key = f"{attempt.created_at:.6f} "
        self._cursor = self._batch_start = Cursor()
        self._timestamp = int(attempt.created_at * 1000)  # strictly rising, since equal ones have no order
        self._pending: list[Json] = []
        self._unsure = resumed
        self._held_since: float | None = None
        self._batch_bytes = MAX_CHUNK_BYTES

    def ship(self, api: ClearmlApi, ended: bool) -> bool:
        """Send the next batch. Return False if there was nothing to send."""
        if self._unsure:
            self._catch_up(api)
        self._pending = self._pending or self._read(ended)
        if not self._pending:
            return False
        try:
            api.add_events(self._pending)
        except Rejected as refusal:
            if refusal.status != 413 or self._batch_bytes <= MIN_BATCH_BYTES:
                raise
            self._cursor, self._batch_bytes, self.behind = self._batch_start, self._batch_bytes // 2, True
        except ServerError as error:
            self._unsure = not isinstance(error, NotSent)
            raise
        self._pending = []
        return True

    def _read(self, ended: bool) -> list[Json]:
        """Return the next batch of events, and advance the cursor past them."""
        self._batch_start = self._cursor
        chunk = read_log(self._folder, self._cursor, ended, self._batch_bytes)
        self.done, self.behind = chunk.done, False
        if not chunk.data:
            return []
        after = read_log(self._folder, chunk.next, ended, 1)
        hold_s = HOLD_BAR_S if b"\r" in chunk.data[chunk.data.rfind(b"\n") + 1 :] else HOLD_LINE_S
        overdue = self._held_since is not None and time.monotonic() - self._held_since >= hold_s
        flush = overdue or after.done or after.next.part != chunk.next.part
        self.behind = ended or len(chunk.data) >= self._batch_bytes or after.next.part != chunk.next.part
        events, end = [], 0
        for text, end in split_messages(chunk.data, min(MAX_EVENT_BYTES, self._batch_bytes), flush, self._collapse):
            self._cursor = replace(chunk.next, offset=chunk.next.offset - (len(chunk.data) - end))
            if text:
                self._timestamp = max(self._timestamp + 1, int(time.time() * 1000))
                key = f"{self._key}{self._cursor.part:d} {self._cursor.offset}"
                events.append({**self._common, "msg": reword_log(text), "timestamp": self._timestamp, "key": key})
        if end == len(chunk.data):
            self._held_since = None
        elif events or self._held_since is None:
            self._held_since = time.monotonic()
        return events

    def _catch_up(self, api: ClearmlApi) -> None:
        """Skip the events that the server has already, after a lost reply or a restart."""
        time.sleep(SETTLE_S)
        if self._pending:
            stored = {event["key"] for event in self._stored(api, self._pending[0]["timestamp"])}
            self._pending = [event for event in self._pending if event["key"] not in stored]
        elif newest := next(self._stored(api, self._timestamp), None):
            _, part, offset = newest["key"].split()
            self._cursor, self._timestamp = Cursor(0, Part(int(part)), int(offset)), newest["timestamp"]
        self._unsure = False

    def _stored(self, api: ClearmlApi, since: int) -> Iterator[Json]:
        """Yield this attempt's events on the server, newest first, back to the time `since`. The SDK's are skipped."""
        query: Json = {"task": self._common["task"], "navigate_earlier": True, "batch_size": 100}
        while page := api.call("events.get_task_log", **query)["events"]:
            yield from (event for event in page if str(event.get("key")).startswith(self._key))
            if page[-1]["timestamp"] <= since:
                return
            query["from_timestamp"] = int(page[-1]["timestamp"])
