"""The stages after the command: cleaning up, which frees the GPUs, and syncing, which makes the outcome final."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from task_agent.backend.setup import Setup
from task_agent.code.checkout import code_root
from task_agent.model.attempt import Reason
from task_agent.model.errors import BackendUnavailable
from task_agent.model.logs import Part
from task_agent.node.attempts import live_attempts
from task_agent.node.attempts.processes import kill_attempt_processes
from task_agent.node.disk.durability import sync_disks
from task_agent.node.disk.files import remove_tree, restore_access
from task_agent.worker import closing, hooks, outputs
from task_agent.worker.context import AttemptContext
from task_agent.worker.job import make_setup
from task_agent.worker.poller import HUNG_AFTER_S
from task_agent.worker.sync_batching import SyncBatcher

DESTROY_TIMEOUT_S = 60.0
LISTED_OUTPUTS = 20


def clean_up(context: AttemptContext) -> None:
    """Have the backend destroy the attempt, run `hooks.after`, and release the GPUs. Safe to repeat."""
    _withdraw_success_if_rebooted(context)
    with _logging_errors(context, "its backend's clean-up"):  # the backend's `sweep` removes what is left
        _retry_while_unavailable(context, lambda: _destroy(context))
    with _logging_errors(context, "cleaning up"):
        remove_tree(context.folder.scratch)
        remove_tree(context.folder.private)
        remove_tree(context.folder.git_logins)
    _log_outcome(context)
    queue_hooks = context.attempt.queue.hooks
    if queue_hooks.after and context.progress.setups:
        with _logging_errors(context, "hooks.after"):
            _run_after_hook(context)
    if queue_hooks.before or queue_hooks.after:  # what they left running may be using the GPUs
        _retry_while_unavailable(context, lambda: kill_attempt_processes(context.folder.path))
    # Not saved: the next worker learns it from the dispatcher. If that never heard, the GPUs are still leased.
    context.record.update(released_at=context.clock.wall())


def sync(context: AttemptContext, batcher: SyncBatcher) -> None:
    """List what the task wrote, delete what it left untouched, and flush the rest to disk. Safe to repeat."""
    folder, spec = context.folder, context.spec
    found = outputs.Outputs(kept=True)
    with _logging_errors(context, "listing its files"):
        found = outputs.collect(spec, folder, context.paths, context.progress)
    batcher.note_finished(context.attempt.id)
    _withdraw_success_if_rebooted(context)
    assert context.progress.outcome
    with _logging_errors(context, "writing its closing log"):
        for line in closing.advice(context.progress.outcome, spec, folder):
            _closing_log(context).say(line)
    if context.progress.launched_at:
        batcher.wait_for_batch()
        _sync_files(context)
    files = [os.fsencode(file).decode(errors="replace") for file in found.files]
    # First: an entry that a power cut brought back would revive a task that has been removed since.
    live_attempts.unregister(context.paths, context.attempt.id)
    now = context.clock.now()
    context.record.save(
        outputs=tuple(files[:LISTED_OUTPUTS]),
        output_count=len(files),
        outputs_in=os.path.commonpath([os.path.dirname(file) for file in files]) if files else None,
        kept_files=found.kept,
        ended_at=now.wall,
        ended=now,
    )
    folder.inventory.unlink(missing_ok=True)


def _sync_files(context: AttemptContext) -> None:
    """Flush the task's files to disk. If that fails or is stopped, the attempt does not count as a success."""
    syncing = context.in_background(lambda: sync_disks([context.folder.path, *map(Path, context.spec.host_paths)]))
    earlier_stop = context.attempt.stop
    while not context.wait_for(syncing, HUNG_AFTER_S):
        context.show_waiting("its files are being written to disk")
        if context.attempt.stop != earlier_stop:  # the way out if a file server is gone
            return _withdraw_success(context, "it was stopped while its files were being written to disk")
    try:
        syncing.result()
    except OSError as error:
        if error.errno not in (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        _withdraw_success(context, f"its files could not be written to disk: {error.strerror}")


def _withdraw_success_if_rebooted(context: AttemptContext) -> None:
    """Withdraw a success whose files may have been only in memory when the machine went down."""
    boot_id = context.progress.files_in_boot
    if boot_id and boot_id != context.clock.boot_id():
        _withdraw_success(context, "the machine went down before its files were known to be on disk")


def _withdraw_success(context: AttemptContext, why: str) -> None:
    """Change a successful outcome to `interrupted`."""
    outcome = context.progress.outcome
    if outcome and outcome.reason is Reason.SUCCESS:
        outcome = replace(outcome, reason=Reason.INTERRUPTED, message=f"it exited with 0, but {why}")
        context.record.save_if_possible(outcome=outcome)
        if context.progress.released_at:  # otherwise the clean-up is about to log it
            _log_outcome(context)


def _destroy(context: AttemptContext) -> None:
    """Call the backend's `destroy`. Raise TimeoutError if it hangs."""
    destroying = context.in_background(lambda: context.backend.destroy(context.attempt.id))
    if not context.wait_for(destroying, HUNG_AFTER_S):
        context.show_waiting("its backend is still cleaning up")
        context.wait_for(destroying, DESTROY_TIMEOUT_S)
    destroying.result(timeout=0)


def _log_outcome(context: AttemptContext) -> None:
    outcome = context.progress.outcome
    assert outcome
    with _logging_errors(context, "writing its closing log"):
        if outcome.reason is not Reason.SUCCESS:
            _closing_log(context).say(f"{outcome.state} ({outcome.reason}): {outcome.message}")
        elif outcome.message:
            _closing_log(context).say(outcome.message)


def _closing_log(context: AttemptContext) -> Setup:
    return Setup(context.paths, context.folder, {}, part=Part.CLOSING)


def _run_after_hook(context: AttemptContext) -> None:
    """Run `hooks.after`. Cancel it at `setup_timeout`, or at a stop request that comes while it runs."""
    attempt, folder, outcome = context.attempt, context.folder, context.progress.outcome
    assert outcome
    kill_attempt_processes(folder.path)  # the same hook, if a worker died while it ran
    for path in (folder.tree, folder.workspace, folder.code):
        if os.path.lexists(path):
            restore_access(path)
    cwd = Path(context.progress.workdir or code_root(context.spec, folder))
    setup = make_setup(attempt, context.paths, part=Part.CLOSING)
    hook = context.in_background(
        lambda: hooks.run_after(attempt, setup, cwd if os.path.isdir(cwd) else folder.workspace, outcome)
    )
    context.wait_for(hook, attempt.queue.setup_timeout_s, give_up=lambda: context.attempt.stop != attempt.stop)
    setup.cancel()
    context.wait_for(hook, HUNG_AFTER_S)
    hook.result(timeout=0)


def _retry_while_unavailable(context: AttemptContext, step: Callable[[], None]) -> None:
    """Repeat the step while an engine is away or a process survives SIGKILL. The GPUs stay leased meanwhile."""
    backoff = context.backoff()
    while True:
        try:
            return step()
        except BackendUnavailable as error:
            context.show_waiting(error.message)
            backoff.wait()


@contextmanager
def _logging_errors(context: AttemptContext, action: str) -> Iterator[None]:
    """Log and swallow the errors of a step whose failure must not keep the attempt from ending."""
    try:
        yield
    except Exception as error:
        context.log_error(action, error)
