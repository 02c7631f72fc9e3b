"""The HTTP server for /metrics and /health. It is a process of its own, and a client of the dispatcher."""

import socket
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from task_agent.client import Client
from task_agent.model.attempt import Reason
from task_agent.model.errors import TaskAgentError
from task_agent.model.views import DaemonStatus, Statistics

ANSWER_WITHIN_S = 5.0


class _StatusCollector(Collector):
    def __init__(self, status: DaemonStatus, totals: Statistics) -> None:
        self._status, self._totals = status, totals

    def collect(self) -> Iterator[Metric]:
        yield from _gauges(self._status)
        # Every series exists from the start, or `increase` would miss its first event.
        queues = {queue.name for queue in self._status.queues} | self._totals.started.keys()
        yield from _counters(self._totals, sorted(queues | self._totals.outcomes.keys()))


def _gauges(status: DaemonStatus) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
        family = GaugeMetricFamily(f"task_agent_{name}", meaning, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        return family

    queues, gpus = status.queues, status.gpus
    yield gauge("info", "The daemon's version.", "version", {status.version: 1})
    yield gauge("queue_depth", "Tasks that wait.", "queue", {q.name: q.queued for q in queues})
    yield gauge("queue_running", "Attempts in setup or running.", "queue", {q.name: q.running for q in queues})
    yield gauge("queue_blocked", "1 if a problem holds it up.", "queue", {q.name: bool(q.problem) for q in queues})
    yield gauge("worker_up", "1 if its process lives.", "worker", {w.name: bool(w.pid) for w in status.workers})
    yield gauge("gpu_leases", "Attempts that hold it.", "gpu", {gpu.id: len(gpu.tasks) for gpu in gpus})
    yield gauge("gpu_blocked", "1 if someone else is using it.", "gpu", {gpu.id: bool(gpu.problem) for gpu in gpus})
    yield GaugeMetricFamily("task_agent_draining", "1 between drain and resume.", status.draining)
    yield GaugeMetricFamily("task_agent_outbox_backlog", "Ended attempts not yet reported.", status.unreported)


def _counters(totals: Statistics, queues: list[str]) -> Iterator[Metric]:
    ended = CounterMetricFamily("task_agent_attempts_ended", "Outcomes.", labels=["queue", "reason"])
    wait = SummaryMetricFamily("task_agent_wait_seconds", "From submit to lease.", labels=["queue"])
    setup = SummaryMetricFamily("task_agent_setup_seconds", "From lease to start.", labels=["queue"])
    hits = CounterMetricFamily("task_agent_environment_cache_hits", "Environments reused.", labels=["queue"])
    misses = CounterMetricFamily("task_agent_environment_cache_misses", "Environments built.", labels=["queue"])
    for queue in queues:
        for reason in Reason:
            ended.add_metric([queue, reason], totals.outcomes.get(queue, {}).get(reason, 0))
        wait.add_metric([queue], totals.started.get(queue, 0), totals.wait_s.get(queue, 0))
        setup.add_metric([queue], totals.started.get(queue, 0), totals.setup_s.get(queue, 0))
        hits.add_metric([queue], totals.environments_reused.get(queue, 0))
        misses.add_metric([queue], totals.environments_built.get(queue, 0))
    yield from (ended, wait, setup, hits, misses)


def _health(status: DaemonStatus) -> dict[str, Any]:
    """Return the body of /health. Anyone may read it, so it omits the problems' texts, which hold paths and hosts."""
    blocked = [queue.name for queue in status.queues if queue.problem]
    down = [worker.name for worker in status.workers if not worker.pid]
    return {
        "status": "degraded" if status.problems or blocked or down else "ok",
        "draining": status.draining,
        "blocked_queues": blocked,
        "workers_down": down,
    }


class _MetricsHandler(BaseHTTPRequestHandler):
    timeout = 30  # for a client that connects and says nothing

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path not in ("/metrics", "/health"):
            return self.send_error(HTTPStatus.NOT_FOUND, explain="There are /metrics and /health")
        try:
            with Client(timeout_s=ANSWER_WITHIN_S) as client:
                status = client.status()
                totals = client.statistics()
        except TaskAgentError:
            return self._reply(HTTPStatus.SERVICE_UNAVAILABLE, "application/json", b'{"status":"down"}')
        if path == "/health":
            return self._reply(HTTPStatus.OK, "application/json", msgspec.json.encode(_health(status)))
        self._reply(HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(_StatusCollector(status, totals)))

    def _reply(self, code: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a line for each scrape would drown the daemon's log."""


def run_metrics(address: str, port: int) -> None:
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

    try:
        server = Server((address, port), _MetricsHandler)
    except OSError as error:
        problem = f"cannot listen on {address} port {port}: {error.strerror}"
        raise TaskAgentError(problem, "change metrics.address or metrics.port in agent.conf") from error
    server.serve_forever(poll_interval=3600)
