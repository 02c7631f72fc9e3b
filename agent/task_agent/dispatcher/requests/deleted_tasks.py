"""Finding the tasks that were deleted at their source, and measuring the files that they still have here."""

from contextlib import suppress
from functools import partial

from task_agent.dispatcher import task_files
from task_agent.dispatcher.coroutines import CHUNK, Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.sources.contract import EndedTask
from task_agent.dispatcher.store import TaskRow
from task_agent.model.views import DeletedTasks
from task_agent.node.disk.files import walk
from task_agent.node.paths import Paths

MIN_INTERVAL_S = 30.0
INTERVAL_S_PER_TASK = 0.01  # a long history is asked about less often


class DeletedTaskFinder:
    """Asks the sources from time to time, and on request. It removes nothing."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._store = dispatcher, dispatcher.store
        self._bytes: dict[TaskRow, int] = {}  # by the whole row, which changes when `keep_outputs` frees its files
        self._due = 0.0
        dispatcher.loop.every(5, self._find_if_due)

    def last_result(self) -> DeletedTasks:
        """Return what the last search found, less the tasks that were removed since."""
        left = set(self._store.existing([row.id for row in self._bytes])) if self._bytes else set()
        return DeletedTasks(len(left), sum(size for row, size in self._bytes.items() if row.id in left))

    def find(self) -> Coroutine[list[str]]:
        """Ask the sources now, and return the ids of the deleted tasks."""
        deleted: list[TaskRow] = []
        asked, on_thread = 0, self._dispatcher.coroutines.on_thread
        for kind, source in list(self._dispatcher.sources.by_kind.items()):
            rows = {} if source.takes_submissions else (yield from self._ended(kind))
            if rows:
                tasks = [EndedTask(row.id, f"{row.id}.{row.attempts}", row.queue) for row in rows.values()]
                deleted += [rows[id] for id in (yield from on_thread(partial(source.find_deleted, tasks)))]
                asked += len(rows)
        self._due = self._dispatcher.clock.uptime() + max(MIN_INTERVAL_S, asked * INTERVAL_S_PER_TASK)
        self._bytes = (yield from on_thread(partial(self._measure, deleted))) if deleted else {}
        return [row.id for row in deleted]

    def _find_if_due(self) -> None:
        if self._dispatcher.clock.uptime() >= self._due:
            self._due = self._dispatcher.clock.uptime() + MIN_INTERVAL_S  # also if a source raises
            self._dispatcher.coroutines.start(self.find(), "deleted tasks")

    def _ended(self, source: str) -> Coroutine[dict[str, TaskRow]]:
        """Return the source's tasks that have ended and been reported, by id."""
        rows: dict[str, TaskRow] = {}
        last_seq = 0
        while page := self._store.ended_from(source, after_seq=last_seq, limit=CHUNK):
            rows.update((row.id, row) for row in page)
            last_seq = page[-1].seq
            yield 0
        for attempt in self._store.open_attempts.values():
            rows.pop(attempt.task, None)
        return rows

    def _measure(self, rows: list[TaskRow]) -> dict[TaskRow, int]:
        known = self._bytes
        return {row: known[row] if row in known else _bytes_of(self._dispatcher.paths, row) for row in rows}


def _bytes_of(paths: Paths, row: TaskRow) -> int:
    """Return what removing the task would free. Files that have other links, as in the cache, do not count."""
    total = 0
    for folder in task_files.folders_of(paths, row):
        with suppress(OSError):  # a folder that the task has closed
            for entry in walk(folder):
                status = entry.stat(follow_symlinks=False)
                if status.st_nlink == 1 or entry.is_dir(follow_symlinks=False):
                    total += status.st_blocks * 512
    return total
