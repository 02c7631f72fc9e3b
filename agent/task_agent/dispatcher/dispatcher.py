"""The dispatcher's parts, and the order in which they act after each event."""

from task_agent.dispatcher.active_settings import ActiveSettings
from task_agent.dispatcher.circus_client import CircusClient
from task_agent.dispatcher.coroutines import Coroutines
from task_agent.dispatcher.lifecycle import Lifecycle
from task_agent.dispatcher.progress import ProgressRecorder
from task_agent.dispatcher.queues import Queues
from task_agent.dispatcher.recovery.database import DatabaseRecovery
from task_agent.dispatcher.recovery.state_folder import FolderModes, repair_files_and_agent_id
from task_agent.dispatcher.scheduling.gate import StartGate
from task_agent.dispatcher.scheduling.gpus import GpuMonitor
from task_agent.dispatcher.scheduling.starter import TaskStarter
from task_agent.dispatcher.sources.context import DispatcherContext
from task_agent.dispatcher.sources.manager import SourceManager
from task_agent.dispatcher.store import Store
from task_agent.dispatcher.worker_pool import WorkerPool
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop


class Dispatcher:
    """Owns the parts. All of them run on the thread of `loop`, and add their own timers and sockets to it."""

    def __init__(self, paths: Paths, loop: Loop, clock: Clock, circus: CircusClient) -> None:
        self.paths, self.loop, self.clock = paths, loop, clock
        self.coroutines = Coroutines(loop)
        self.folder_modes = FolderModes(paths)
        self.store = store = Store(paths)
        self.lifecycle = Lifecycle(store, paths, clock)
        self.recovery = DatabaseRecovery(paths, loop, self.lifecycle, clock)
        # Before any worker exists, since one that found no agent id would make up a new one.
        store.retry_after_rebuild(lambda: repair_files_and_agent_id(paths, store))
        self.progress = ProgressRecorder(self.lifecycle, self.recovery)
        self.workers = WorkerPool(paths, loop, clock, circus, self.progress.record)
        self.sources = SourceManager(DispatcherContext(paths, loop, self.lifecycle), store, clock)
        self.gpus = GpuMonitor(loop, store)
        self.config = store.retry_after_rebuild(lambda: ActiveSettings(paths, store))
        self.queues = Queues(loop, store, self.config, self.gpus, self.workers, self.sources)
        self.gate = StartGate(paths, loop, clock, self.lifecycle, self.recovery, self.config)
        self._starter = TaskStarter(self)
        loop.every(0.5, self.folder_modes.restore)
        loop.every(2, lambda: repair_files_and_agent_id(paths, store))
        loop.every(2, lambda: self.coroutines.start(self.lifecycle.write_unfinished_sweeps(), "sweeps"))

    def step(self) -> float:
        """Act on the current state, and return the seconds until the next step is due. Call it after every event."""
        before = self.store.revision, self.gate.is_paused
        self.recovery.step()
        self.loop.run_guarded(self.sources.release_failed_claims)
        self.queues.update_sources()
        self.loop.run_guarded(self._starter.start_next)
        self.workers.synchronise(self.store.live_attempts())
        wait_s = self.coroutines.step()
        # A change may allow another start, but waiting requests are read first.
        return wait_s if before == (self.store.revision, self.gate.is_paused) else 0

    def close(self) -> None:
        """Stop the sources and checkpoint the database, so that a copy of `tasks.db` alone is complete."""
        self.sources.close()
        self.store.db.check_files()
        self.recovery.repair()
        self.loop.run_guarded(self.store.db.checkpoint)
