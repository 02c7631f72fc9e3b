"""Ending an attempt that was told to stop, when its backend raises or hangs."""

from contextlib import suppress

from task_agent.node.attempts.processes import kill_attempt_processes
from task_agent.worker.context import AttemptContext

# What a pod wrote is lost with it, so a backend whose tasks run elsewhere gets this long to recover.
ELSEWHERE_PATIENCE_S = 120.0


def runs_here(context: AttemptContext) -> bool:
    """Whether its processes are ordinary ones of this machine. That is assumed if the backend fails to load."""
    with suppress(Exception):
        return not (context.backend.runs_images or context.backend.places_tasks)
    return True


def force_end(context: AttemptContext, overdue_s: float) -> bool:
    """Returns whether there is proof that nothing of the attempt runs any more."""
    try:
        if runs_here(context):
            kill_attempt_processes(context.folder.path)
        elif overdue_s >= ELSEWHERE_PATIENCE_S:
            context.call(lambda: context.backend.destroy(context.attempt.id))
        else:
            return False
    except Exception as error:
        context.show_error("ending it by force", error)
        return False
    return True
