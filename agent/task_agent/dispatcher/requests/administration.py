"""Handlers of the requests about the daemon as a whole: its status, configuration, draining and cache."""

from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from task_agent.config.loading import load_settings
from task_agent.dispatcher.coroutines import IDLE, Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.requests.common import Caller, Locks
from task_agent.dispatcher.requests.deleted_tasks import DeletedTaskFinder
from task_agent.dispatcher.requests.status import daemon_status
from task_agent.model.settings import Settings
from task_agent.model.views import DaemonStatus, Statistics
from task_agent.node.cache.eviction import CacheUsage, prune, usage
from task_agent.protocol import messages as m
from task_agent.threads import run_into_future


class AdministrationHandlers:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._paths = dispatcher, dispatcher.paths
        self._on_thread = dispatcher.coroutines.on_thread
        self._deleted_tasks = DeletedTaskFinder(dispatcher)
        self._locks = Locks()

    def status(self, request: m.GetStatus, caller: Caller) -> DaemonStatus:
        return replace(daemon_status(self._dispatcher), deleted=self._deleted_tasks.last_result())

    def statistics(self, request: m.GetStatistics, caller: Caller) -> Statistics:
        return self._dispatcher.progress.statistics

    def find_deleted_tasks(self, request: m.FindDeletedTasks, caller: Caller) -> Coroutine[list[str]]:
        return self._deleted_tasks.find()

    def reload(self, request: m.Reload, caller: Caller) -> Coroutine[list[str]]:
        # One at a time, or a slow reading of the old files could be applied after that of the new ones.
        return self._locks.run("reload", self._reload())

    def _reload(self) -> Coroutine[list[str]]:
        loaded: Future[Settings] = Future()
        yield from self._on_thread(lambda: run_into_future(loaded, partial(load_settings, self._paths.config)))
        return self._dispatcher.queues.reload(loaded.result)

    def set_profile(self, request: m.SetProfile, caller: Caller) -> bool:
        return self._dispatcher.config.set_profile(request.name, request.queues)

    def drain(self, request: m.Drain, caller: Caller) -> Coroutine[None]:
        self._dispatcher.gate.set_draining(request.draining)
        while request.wait and self._dispatcher.store.live_attempts():
            yield IDLE

    def interrupt(self, request: m.Interrupt, caller: Caller) -> Coroutine[None]:
        stopping = self._dispatcher.gate.shut_down()
        while any(attempt.id in stopping for attempt in self._dispatcher.store.live_attempts()):
            yield IDLE

    def list_cache(self, request: m.ListCache, caller: Caller) -> Coroutine[list[CacheUsage]]:
        return self._on_thread(partial(usage, self._paths.cache))

    def prune_cache(self, request: m.PruneCache, caller: Caller) -> Coroutine[int]:
        return self._on_thread(partial(prune, self._paths.cache, request.max_bytes))
