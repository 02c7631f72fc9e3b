"""The ClearML source. The dispatcher's thread calls it, so it leaves all requests to the server to other threads."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache

from msgspec.structs import replace

from task_agent.backend import Check
from task_agent.clearml.config.files import write_files
from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.config.server import Server
from task_agent.clearml.config.translate import queue_defaults
from task_agent.clearml.source import origins
from task_agent.clearml.source.api import BadCredentials, ClearmlApi
from task_agent.clearml.source.attempt_thread import AttemptThread, pinned_key
from task_agent.clearml.source.failures import log_failure
from task_agent.clearml.source.poller import ServerPoller
from task_agent.clearml.source.queues import PopTurn, find_queue, options_of, server_of
from task_agent.clearml.source.status_watch import StatusWatch
from task_agent.clearml.source.uncertain_claims import UncertainClaims
from task_agent.clearml.source.workers import WorkerReporter, worker_id_for
from task_agent.dispatcher.sources.contract import EndedTask, Offer, Source, SourceContext, WorkerInfo
from task_agent.model.attempt import Attempt
from task_agent.model.errors import InvalidConfig, TaskAgentError
from task_agent.model.settings import QueueSettings

CLOSE_S = 2.0
log = logging.getLogger(__name__)


class ClearmlSource(Source):
    Options = ClearmlOptions
    queue_defaults = staticmethod(queue_defaults)

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._options: dict[str, ClearmlOptions] = {}  # by the names of our queues
        self._servers: dict[str, Server] = {}
        self._pollers: dict[Server, tuple[ServerPoller, WorkerReporter]] = {}
        self._threads: dict[str, AttemptThread] = {}  # by task
        self._unreadable: set[str] = set()  # attempts that could not be followed, which has been logged
        self._workers: Sequence[WorkerInfo] = ()
        self._api = cache(ClearmlApi)
        self._uncertain_claims = UncertainClaims(context, lambda queue, server: self._api(self._current(queue, server)))

    @classmethod
    def probe(cls, queue: QueueSettings) -> list[Check]:
        options = options_of(queue)
        api, checks = ClearmlApi(server_of(queue)), []
        try:
            version = api.call("server.info").get("version")
            checks.append(Check("ClearML server", True, f"{api.server.api}, version {version}"))
            find_queue(api, replace(options, create_queue=False), queue.name)
            checks.append(Check("ClearML queue", True, options.queue or queue.name))
        except InvalidConfig as error:
            checks.append(Check("ClearML queue", options.create_queue, error.message, error.hint))
        except TaskAgentError as error:
            subject = "ClearML credentials" if isinstance(error, BadCredentials) else "ClearML server"
            checks.append(Check(subject, False, error.message, error.hint))
        return checks

    def configure(self, queues: Sequence[QueueSettings]) -> None:
        before, self._options = self._options, {queue.name: options_of(queue) for queue in queues}
        self._servers = {queue.name: server_of(queue) for queue in queues}
        for name, options in self._options.items():
            if name not in before or before[name].config != options.config:
                for warning in write_files(options.config):
                    log.warning("queue %s: %s", name, warning)
        for name in before.keys() - self._options.keys():
            if before[name].task:
                with suppress(TaskAgentError):
                    self.context.remember(pinned_key(name), None)
        for thread in self._threads.values():
            thread.poller = self._poller(self._current(thread.attempt.queue.name, thread.poller.api.server))
        for server in {*self._pollers, *self._servers.values()}:
            served = {name: self._options[name] for name, each in self._servers.items() if each == server}
            self._poller(server).serve(served)
        self._update_pollers()
        self._uncertain_claims.start()

    def offers(self, queue: str) -> Sequence[Offer]:
        options = self._options.get(queue)
        if options is None:
            return ()
        if options.task:
            return () if self.context.recall(pinned_key(queue)) else [Offer(options.task)]
        found = self._poller(self._servers[queue]).queues.get(queue)
        if not found or self.problem(queue):
            return ()
        for entry in found.entries:
            thread = self._threads.get(entry["task"])
            if thread is None:
                return [Offer(entry["task"])]
            if not thread.watch.is_claiming and not (thread.turn and thread.turn.entry == entry):
                break  # enqueued again, and its last attempt is still to be reported; nothing behind it can be popped
        return ()

    def problem(self, queue: str) -> str | None:
        options = self._options.get(queue)
        if options is None:
            return None
        poller = self._poller(self._servers[queue])
        problem, found = poller.problem(queue), poller.queues.get(queue)
        if problem or not found:
            return problem
        tags, now = [tag.lower() for tag in found.tags], datetime.now()
        if "force_workers:off" in tags:
            return "its queue on the ClearML server has the tag force_workers:off"
        if "force_workers:on" not in tags and not options.takes_tasks_at(now.weekday(), now.hour):
            return f"it takes no tasks at this hour, by clearml.{'uptime' if options.uptime else 'downtime'}"
        return found.problem

    def depth(self, queue: str) -> int:
        found = self._poller(self._servers[queue]).queues.get(queue) if queue in self._servers else None
        return sum(entry["task"] not in self._threads for entry in found.entries) if found else 0

    def find_deleted(self, tasks: Sequence[EndedTask]) -> Sequence[str]:
        apis = {name: self._api(server) for name, server in self._servers.items()}
        return origins.find_deleted(self.context.paths, tasks, apis)

    def claim(self, attempt: Attempt) -> None:
        found = self._poller(self._servers[attempt.queue.name]).queues.get(attempt.queue.name)
        self._follow(attempt, PopTurn(found, attempt.task) if found else None)

    def update(self, attempts: Sequence[Attempt], workers: Sequence[WorkerInfo]) -> None:
        known, self._threads, self._workers = self._threads, {}, workers
        for attempt in attempts:
            # The number of an attempt that was unclaimed is used again.
            thread = known.get(attempt.task)
            if thread and thread.attempt.created_at == attempt.created_at:
                self._threads[attempt.task] = thread
                thread.update(attempt)
        for attempt in attempts:
            if attempt.task not in self._threads:
                self._resume(attempt)
        self._update_pollers()

    def close(self) -> None:
        for poller, _ in self._pollers.values():
            poller.closed = True
        for _, worker_reporter in self._pollers.values():
            worker_reporter.withdraw(CLOSE_S / len(self._pollers))

    def _resume(self, attempt: Attempt) -> None:
        """Follow an attempt from before a restart. If its record is damaged, the others are followed all the same."""
        try:
            self._follow(attempt, None)
        except Exception as error:
            if attempt.id not in self._unreadable:
                self._unreadable.add(attempt.id)
                log_failure(attempt.task, "it cannot be reported to its server", error)
            if attempt.spec is None and not attempt.outcome:  # or it would hold its GPUs for ever
                with suppress(TaskAgentError):
                    self.context.unclaimed(attempt.id)

    def _follow(self, attempt: Attempt, turn: PopTurn | None) -> None:
        """Start the thread of an attempt."""
        options = options_of(attempt.queue)
        poller = self._poller(self._current(attempt.queue.name, server_of(attempt.queue)))
        in_use = {thread.watch.worker for thread in self._threads.values() if thread.attempt.holds_gpus}
        watch = StatusWatch(self.context, attempt, options, worker_id_for(attempt, options, in_use))
        self._threads[attempt.task] = AttemptThread(self.context, poller, self._uncertain_claims, watch, turn)

    def _current(self, queue: str, server: Server) -> Server:
        """Return the server with its latest credentials. An attempt keeps all its other settings through a reload."""
        now = self._servers.get(queue, server)
        return now if now.api == server.api else server

    def _poller(self, server: Server) -> ServerPoller:
        """Return the server's poller, starting it if there is none."""
        if server not in self._pollers:
            poller = ServerPoller(self.context, self._api(server))
            self._pollers[server] = poller, WorkerReporter(poller)
        return self._pollers[server][0]

    def _update_pollers(self) -> None:
        """Give each poller its attempts and workers, and close those that have nothing left to poll."""
        for server, (poller, worker_reporter) in list(self._pollers.items()):
            poller.watches = [thread.watch for thread in self._threads.values() if thread.poller is poller]
            poller.worker_count = len({each.name for each in self._workers if poller.served.keys() & each.queues})
            poller.closed = not (poller.watches or poller.served)
            worker_reporter.show(self._workers)
            if poller.closed:
                del self._pollers[server]
