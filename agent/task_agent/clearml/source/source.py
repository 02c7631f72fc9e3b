"""The ClearML source, as the dispatcher sees it. Nothing here waits for a server."""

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
from task_agent.clearml.source.api import Api, BadCredentials
from task_agent.clearml.source.doubts import Doubts
from task_agent.clearml.source.failures import log_failure
from task_agent.clearml.source.link import Link
from task_agent.clearml.source.queues import Turn, find_queue, options_of, server_of
from task_agent.clearml.source.run import Run, pinned_key
from task_agent.clearml.source.watch import Watch
from task_agent.clearml.source.workers import Presence, worker_id_for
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
        self._links: dict[Server, tuple[Link, Presence]] = {}
        self._runs: dict[str, Run] = {}  # by task
        self._unreadable: set[str] = set()  # attempts that could not be followed, which has been logged
        self._workers: Sequence[WorkerInfo] = ()
        self._api = cache(Api)
        self._doubts = Doubts(context, lambda queue, server: self._api(self._current(queue, server)))

    @classmethod
    def probe(cls, queue: QueueSettings) -> list[Check]:
        options = options_of(queue)
        api, checks = Api(server_of(queue)), []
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
        for run in self._runs.values():
            run.link = self._link(self._current(run.attempt.queue.name, run.link.api.server))
        for server in {*self._links, *self._servers.values()}:
            served = {name: self._options[name] for name, each in self._servers.items() if each == server}
            self._link(server).serve(served)
        self._tell_links()
        self._doubts.start()

    def offers(self, queue: str) -> Sequence[Offer]:
        if (options := self._options.get(queue)) is None:
            return ()
        if options.task:
            return () if self.context.recall(pinned_key(queue)) else [Offer(options.task)]
        found = self._link(self._servers[queue]).queues.get(queue)
        for entry in found.entries if found and not self.problem(queue) else ():
            if (run := self._runs.get(entry["task"])) is None:
                return [Offer(entry["task"])]
            if not run.watch.is_claiming and not (run.turn and run.turn.entry == entry):
                break  # enqueued again, and its last attempt is still to be reported; nothing behind it can be popped
        return ()

    def problem(self, queue: str) -> str:
        if (options := self._options.get(queue)) is None:
            return ""
        link = self._link(self._servers[queue])
        if link.problem(queue) or not (found := link.queues.get(queue)):
            return link.problem(queue)
        tags, now = [tag.lower() for tag in found.tags], datetime.now()
        if "force_workers:off" in tags:
            return "its queue on the ClearML server has the tag force_workers:off"
        if "force_workers:on" not in tags and not options.on_duty(now.weekday(), now.hour):
            return f"it takes no tasks at this hour, by clearml.{'uptime' if options.uptime else 'downtime'}"
        return found.problem

    def depth(self, queue: str) -> int:
        found = self._link(self._servers[queue]).queues.get(queue) if queue in self._servers else None
        return sum(entry["task"] not in self._runs for entry in found.entries) if found else 0

    def find_deleted(self, tasks: Sequence[EndedTask]) -> Sequence[str]:
        apis = {name: self._api(server) for name, server in self._servers.items()}
        return origins.find_deleted(self.context.paths, tasks, apis)

    def claim(self, attempt: Attempt) -> None:
        found = self._link(self._servers[attempt.queue.name]).queues.get(attempt.queue.name)
        self._follow(attempt, Turn(found, attempt.task) if found else None)

    def update(self, attempts: Sequence[Attempt], workers: Sequence[WorkerInfo]) -> None:
        known, self._runs, self._workers = self._runs, {}, workers
        for attempt in attempts:
            # The number of an attempt that was unclaimed is used again.
            if (run := known.get(attempt.task)) and run.attempt.created_at == attempt.created_at:
                self._runs[attempt.task] = run
                run.update(attempt)
        for attempt in attempts:
            if attempt.task not in self._runs:
                self._resume(attempt)
        self._tell_links()

    def close(self) -> None:
        for link, _ in self._links.values():
            link.closed = True
        for _, presence in self._links.values():
            presence.withdraw(CLOSE_S / len(self._links))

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

    def _follow(self, attempt: Attempt, turn: Turn | None) -> None:
        options = options_of(attempt.queue)
        link = self._link(self._current(attempt.queue.name, server_of(attempt.queue)))
        in_use = {run.watch.worker for run in self._runs.values() if run.attempt.holds_gpus}
        watch = Watch(self.context, attempt, options, worker_id_for(attempt, options, in_use))
        self._runs[attempt.task] = Run(self.context, link, self._doubts, watch, turn)

    def _current(self, queue: str, server: Server) -> Server:
        """An attempt keeps its settings through a reload, but credentials may have been replaced for a reason."""
        now = self._servers.get(queue, server)
        return now if now.api == server.api else server

    def _link(self, server: Server) -> Link:
        if server not in self._links:
            link = Link(self.context, self._api(server))
            self._links[server] = link, Presence(link)
        return self._links[server][0]

    def _tell_links(self) -> None:
        for server, (link, presence) in list(self._links.items()):
            link.watches = [run.watch for run in self._runs.values() if run.link is link]
            link.worker_count = len({each.name for each in self._workers if link.served.keys() & each.queues})
            link.closed = not (link.watches or link.served)
            presence.show(self._workers)
            if link.closed:
                del self._links[server]
