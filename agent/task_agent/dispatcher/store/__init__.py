"""The database, with its formats and its repair. Only the dispatcher's main thread writes to it."""

from task_agent.dispatcher.store.errors import StoreDamaged, StoreFailed
from task_agent.dispatcher.store.migrations import FORMAT_VERSION
from task_agent.dispatcher.store.queries import Store
from task_agent.dispatcher.store.rows import NewTask, Submission, Sweep, TaskRow

__all__ = ["FORMAT_VERSION", "NewTask", "Store", "StoreDamaged", "StoreFailed", "Submission", "Sweep", "TaskRow"]
