"""The stages after the command: cleaning up, which frees the GPUs, and syncing, which makes the outcome final."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from task_agent.backend.setup import Setup
from task_agent.code.checkout import code_root
from task_agent.model.attempt import Reason
from task_agent.model.errors import BackendUnavailable
from task_agent.model.logs import Part
from task_agent.model.task import InPlace
from task_agent.node.attempts import live_attempts
from task_agent.node.attempts.processes import kill_attempt_processes
from task_agent.node.disk.durability import sync_disks
from task_agent.node.disk.files import remove_tree, restore_access
from task_agent.worker import closing, hooks, outputs
from task_agent.worker.context import AttemptContext, growing_pauses
from task_agent.worker.job import make_setup
from task_agent.worker.poller import PATIENCE_S

DESTROY_PATIENCE_S = 60.0
LISTED_OUTPUTS = 20


def clean_up(context: AttemptContext) -> None:
    """Removes the backend's remains, runs `hooks.after`, and lets go of the GPUs. Safe to repeat."""
    _doubt_unsynced_success(context)
    _destroy(context)
    with _logged(context, "cleaning up"):
        remove_tree(context.folder.scratch)
        remove_tree(context.folder.private)
        remove_tree(context.folder.git_logins)
    _say_outcome(context)
    queue_hooks = context.attempt.queue.hooks
    if queue_hooks.after and context.progress.setups:
        with _logged(context, "hooks.after"):
            _run_after_hook(context)
    if queue_hooks.before or queue_hooks.after:
        _kill_remains_of_hooks(context)
    # Not saved: a successor learns it from the dispatcher, and if that never heard, the GPUs are still ours.
    context.record.update(released_at=context.clock.wall())


def sync(context: AttemptContext) -> None:
    """Lists what the task wrote, deletes what it was only given, and gets the rest onto the disk. Safe to repeat."""
    folder, spec = context.folder, context.spec
    found = outputs.Outputs(kept=True)
    with _logged(context, "listing its files"):
        found = outputs.collect(spec, folder, context.paths, context.progress)
    _doubt_unsynced_success(context)
    assert context.progress.outcome
    with _logged(context, "writing its last words"):
        for words in closing.advice(context.progress.outcome, spec, folder):
            _closing_log(context).say(words)
    if context.progress.launched_at:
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
    spec = context.spec
    in_place = [spec.code.path] if isinstance(spec.code, InPlace) else []
    syncing = context.in_background(lambda: sync_disks([context.folder.path, *map(Path, (*in_place, *spec.linked))]))
    earlier_stop = context.attempt.stop
    while not context.wait_for(syncing, PATIENCE_S):
        context.show_waiting("its files are being written to disk")
        if context.attempt.stop != earlier_stop:  # the way out if a file server is gone
            return _withdraw_success(context, "it was stopped while its files were being written to disk")
    try:
        syncing.result()
    except OSError as error:
        if error.errno not in (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        _withdraw_success(context, f"its files could not be written to disk: {error.strerror}")


def _doubt_unsynced_success(context: AttemptContext) -> None:
    """A success whose files may have been lost with the machine's memory is none."""
    if context.progress.files_in_boot not in ("", context.clock.boot_id()):
        _withdraw_success(context, "the machine went down before its files were known to be on disk")


def _withdraw_success(context: AttemptContext, why: str) -> None:
    outcome = context.progress.outcome
    if outcome and outcome.reason is Reason.SUCCESS:
        outcome = replace(outcome, reason=Reason.INTERRUPTED, message=f"it exited with 0, but {why}")
        context.record.save_if_possible(outcome=outcome)
        if context.progress.released_at:  # otherwise the clean-up is about to say it
            _say_outcome(context)


def _destroy(context: AttemptContext) -> None:
    """Waits for an engine that is away. A backend that fails or hangs is given up on: its `sweep` takes the rest."""
    for pause_s in growing_pauses():
        destroying = context.in_background(lambda: context.backend.destroy(context.attempt.id))
        if not context.wait_for(destroying, PATIENCE_S):
            context.show_waiting("its backend is still cleaning up")
            context.wait_for(destroying, DESTROY_PATIENCE_S)
        try:
            return destroying.result(timeout=0)
        except BackendUnavailable as error:
            context.show_waiting(error.message)
            context.pause(pause_s)
        except Exception as error:
            return context.log_error("its backend's clean-up", error)


def _say_outcome(context: AttemptContext) -> None:
    outcome = context.progress.outcome
    assert outcome
    with _logged(context, "writing its last words"):
        if outcome.reason is not Reason.SUCCESS:
            _closing_log(context).say(f"{outcome.state} ({outcome.reason}): {outcome.message}")
        elif outcome.message:
            _closing_log(context).say(outcome.message)


def _closing_log(context: AttemptContext) -> Setup:
    return Setup(context.paths, context.folder, {}, part=Part.CLOSING)


def _run_after_hook(context: AttemptContext) -> None:
    """It ends at `setup_timeout`, or at a stop that comes while it runs."""
    attempt, folder, outcome = context.attempt, context.folder, context.progress.outcome
    assert outcome
    kill_attempt_processes(folder.path)  # the same hook, if a worker died while it ran
    for closed in (folder.tree, folder.workspace, folder.code):
        if os.path.lexists(closed):
            restore_access(closed)
    cwd = Path(context.progress.workdir or code_root(context.spec, folder))
    setup = make_setup(attempt, context.paths, part=Part.CLOSING)
    hook = context.in_background(
        lambda: hooks.run_after(attempt, setup, cwd if os.path.isdir(cwd) else folder.workspace, outcome)
    )
    deadline = context.clock.uptime() + attempt.queue.setup_timeout_s
    while not hook.done() and context.attempt.stop == attempt.stop and context.clock.uptime() < deadline:
        context.pause(deadline - context.clock.uptime())
    setup.cancel()
    context.wait_for(hook, PATIENCE_S)
    hook.result(timeout=0)


def _kill_remains_of_hooks(context: AttemptContext) -> None:
    """What they left running may be on the GPUs, which therefore stay leased until it is gone."""
    for pause_s in growing_pauses():
        try:
            return kill_attempt_processes(context.folder.path)
        except BackendUnavailable as error:
            context.show_waiting(error.message)
            context.pause(pause_s)


@contextmanager
def _logged(context: AttemptContext, doing: str) -> Iterator[None]:
    """For a step whose failure must not keep the attempt from ending."""
    try:
        yield
    except Exception as error:
        context.log_error(doing, error)
