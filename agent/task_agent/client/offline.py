"""Answering requests with no daemon, from the database and the files that it left."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from msgspec import to_builtins

from task_agent.dispatcher.requests.task_views import TaskViews
from task_agent.dispatcher.store import Store
from task_agent.model.errors import InvalidSpec, Unreachable
from task_agent.model.task import TaskSpec
from task_agent.node.paths import Paths
from task_agent.node.service_user import become_service_user
from task_agent.protocol import messages as m


class OfflineHandler:
    """Stands in for a daemon that is `unreachable`. Raises that error if this user may not read the daemon's files."""

    def __init__(self, paths: Paths, unreachable: Unreachable, notify: Callable[[str], None]) -> None:
        if not become_service_user(paths):
            raise unreachable
        self._paths, self._reason, self._notify = paths, unreachable.message, notify
        self._store: Store | None = None
        self._has_reported_damage = False

    def handle(self, request: m.ListTasks | m.ShowTask | m.ReadLog | m.ListCache | m.PruneCache) -> Any:
        """Return the reply that the dispatcher would give."""
        if not isinstance(request, m.ListCache | m.PruneCache):
            return self._query(request)
        from task_agent.node.cache.eviction import prune, usage

        if isinstance(request, m.PruneCache):
            return prune(self._paths.cache, request.max_bytes)
        return to_builtins(usage(self._paths.cache))

    def close(self) -> None:
        if self._store:
            self._store.close()

    def _query(self, request: m.ListTasks | m.ShowTask | m.ReadLog) -> Any:
        if self._store is None:
            self._store = Store(self._paths, read_only=True)
            if self._store.open_attempts:
                self._notify(f"{self._reason}, so tasks that were under way may have ended since")
        views = TaskViews(self._paths, self._store, lambda row: self._reason)
        try:
            return self._store.retry_after_rebuild(lambda: _answer(views, request))
        finally:
            self._report_damage(self._store)

    def _report_damage(self, store: Store) -> None:
        if not self._has_reported_damage and (damage := store.retry_after_rebuild(store.db.doubt)):
            self._has_reported_damage = True
            self._notify(
                f"the database needs repair ({damage}), which the daemon's next start does; tasks may be missing"
            )


def stored_task(paths: Paths, task: str) -> tuple[str, TaskSpec]:
    """Return a local task's queue and its spec, secrets included. Only the daemon's user can read them.

    Raises:
        NoSuchTask: No task has this id.
        InvalidSpec: No spec is stored for it.
    """
    with closing(Store(paths, read_only=True)) as store:
        queue, spec = store.retry_after_rebuild(lambda: (store.task(task).queue, store.spec(task)))
    if spec is None:
        raise InvalidSpec(f"the command of task {task} is not stored here", "submit it again")
    return queue, spec


def _answer(views: TaskViews, request: m.ListTasks | m.ShowTask | m.ReadLog) -> Any:
    match request:
        case m.ListTasks():
            return views.list_tasks(request)
        case m.ShowTask():
            return views.detail(request.task)
        case m.ReadLog():
            read = views.log_reader(request)
            return read()
