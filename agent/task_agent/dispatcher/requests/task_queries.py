"""Handlers of the requests that read tasks: list, show, read the log, and wait."""

import time
from functools import partial

from task_agent.dispatcher.coroutines import CHUNK, IDLE, Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.requests.common import Caller, look_up
from task_agent.dispatcher.requests.status import why_queued, why_stalled
from task_agent.dispatcher.requests.task_views import TaskViews, oldest_first
from task_agent.dispatcher.store import TaskRow
from task_agent.model.logs import Chunk
from task_agent.model.views import TaskDetail, TaskView
from task_agent.protocol import messages as m

MAX_LOG_WAIT_S = 1.0


class TaskQueryHandlers:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._store, self._on_thread = dispatcher.store, dispatcher.coroutines.on_thread
        reasons = partial(why_queued, dispatcher), partial(why_stalled, dispatcher)
        self._views = TaskViews(dispatcher.paths, self._store, *reasons)

    def list_tasks(self, request: m.ListTasks, caller: Caller) -> Coroutine[list[TaskView]]:
        views: dict[int, TaskView] = {}
        for page in self._views.pages(request):
            views.update(page)
            if len(page) == CHUNK:
                yield 0
        return oldest_first(views)

    def show(self, request: m.ShowTask, caller: Caller) -> TaskDetail:
        return self._views.detail(request.task)

    def read_log(self, request: m.ReadLog, caller: Caller) -> Coroutine[Chunk]:
        began = time.monotonic()
        while True:
            revision = self._store.revision
            chunk = yield from self._on_thread(self._views.log_reader(request))
            waited_s = time.monotonic() - began
            has_advanced = chunk.data or chunk.done or chunk.next.attempt != request.cursor.attempt
            if not request.follow or has_advanced or chunk.activity != request.activity or waited_s > MAX_LOG_WAIT_S:
                return chunk
            # A file that grows wakes nobody. The longer it has been quiet, the less often it is read.
            yield from self._sleep(min(max((waited_s + request.quiet_s) / 10, 0.004), 0.1), revision)

    def _sleep(self, seconds: float, revision: int) -> Coroutine[None]:
        """Wait that long, or until the store changes. After a plain yield, followers would wake each other forever."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._store.revision == revision:
            yield max(0, deadline - time.monotonic())

    def wait(self, request: m.WaitTasks, caller: Caller) -> Coroutine[list[TaskView]]:
        rows = yield from look_up(self._store, request.tasks)
        views: list[TaskView] = []
        for row in rows:
            ended = yield from self._wait_for_end(row.id)
            views.append(self._views.summary(ended))
            if len(views) % CHUNK == 0:
                yield 0
        return views

    def _wait_for_end(self, task: str) -> Coroutine[TaskRow]:
        while True:
            row = self._store.task(task)
            if row.state.ended:
                return row
            commits = self._store.db.counters.commits  # every end of a task is a durable commit
            while commits == self._store.db.counters.commits:
                yield IDLE
