"""The requests that name tasks by the thousand: `abort`, `rm` and `wait`. Each is a job, and takes linear time."""

from collections.abc import Sequence
from functools import partial

from task_agent.dispatcher.coroutines import IDLE, Coroutine, chunks, in_chunks
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import REMOVED_SECRETS, Janitor
from task_agent.dispatcher.requests.history import History
from task_agent.dispatcher.store import Store, StoreDamaged, StoreFailed, TaskRow
from task_agent.model.errors import InvalidSpec
from task_agent.model.units import format_list
from task_agent.model.views import TaskView
from task_agent.protocol.messages import Abort, Remove


def look_up(store: Store, ids: Sequence[str], missing_ok: bool = False) -> Coroutine[list[TaskRow]]:
    """The task for each id or prefix, in the same order."""
    rows: list[TaskRow] = []
    yield from in_chunks(ids, lambda chunk: rows.extend(store.named(chunk, missing_ok)))
    return rows


def _newest_first(rows: Sequence[TaskRow]) -> list[TaskRow]:
    """Each once. A task thus ends as it was asked to, before the end of one that it comes after could fail it."""
    by_seq = {row.seq: row for row in rows}
    return [by_seq[seq] for seq in sorted(by_seq, reverse=True)]


def abort(dispatcher: Dispatcher, request: Abort) -> Coroutine[None]:
    with dispatcher.gate.paused():
        rows = yield from look_up(dispatcher.store, request.tasks)
        live = {attempt.task for attempt in dispatcher.store.live_attempts()}
        # Those that run come first, since stopping them needs no room on the disk.
        ids = sorted((row.id for row in _newest_first(rows)), key=lambda id: id not in live)
        yield from in_chunks(ids, partial(dispatcher.lifecycle.abort, grace_s=request.grace_s))


def remove(dispatcher: Dispatcher, janitor: Janitor, request: Remove) -> Coroutine[None]:
    """Removes all of the tasks, or refuses before it has touched any."""
    store, lifecycle, key = dispatcher.store, dispatcher.lifecycle, f"request/{request.token}"

    def remove_rows(chunk: Sequence[TaskRow]) -> None:
        with store.transaction():
            if not store.recall(REMOVED_SECRETS, bool) and any(map(janitor.has_secrets, chunk)):
                store.remember(REMOVED_SECRETS, True)
            lifecycle.remove([row.id for row in chunk])
            store.remember(key, True)

    with dispatcher.gate.paused():
        # A client that lost its reply sends the request again, when some of the tasks are gone already.
        rows = _newest_first((yield from look_up(store, request.tasks, missing_ok=bool(store.recall(key, bool)))))
        ids = {row.id for row in rows}
        lifecycle.check_removable(ids)
        if not request.force:
            yield from in_chunks(rows, partial(_refuse_if_used, store, ids))
        for chunk in chunks(rows):
            # Files first: after a crash in between, a task without files can be removed again, but not the reverse.
            try:
                janitor.discard_tasks(chunk)
                remove_rows(chunk)
            except StoreDamaged:
                raise
            except (StoreFailed, OSError):  # on a full disk, the files must go to make room for the record of it
                yield from janitor.delete_tasks_now(chunk)
                remove_rows(chunk)
            yield 0
    yield from janitor.clear_up_after_removal()


def _refuse_if_used(store: Store, removed: set[str], rows: Sequence[TaskRow]) -> None:
    uses = [(user, used) for user, used in store.file_uses.users([row.id for row in rows]) if user not in removed]
    if uses:
        used = uses[0][1]
        users = [user for user, other in uses if other == used]
        raise InvalidSpec(
            f"the files of task {used} are used by task {format_list(users)}",
            "remove them together, or add --force to delete the files all the same; nothing was removed",
        )


def wait(store: Store, history: History, ids: Sequence[str]) -> Coroutine[list[TaskView]]:
    rows = yield from look_up(store, ids)
    views: list[TaskView] = []
    for index, chunk in enumerate(chunks(rows)):
        if index:
            yield 0
        for id in (row.id for row in chunk):
            while not (row := store.task(id)).state.ended:
                commits = store.db.counters.commits  # every end of a task is a durable commit
                while commits == store.db.counters.commits:
                    yield IDLE
            views.append(history.view(row))
    return views
