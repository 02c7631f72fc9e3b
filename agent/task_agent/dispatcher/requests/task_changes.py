"""Handlers of the requests that change tasks: abort, retry and remove. Their time is linear in the number of tasks."""

from collections.abc import Sequence
from functools import partial

from task_agent.dispatcher.coroutines import Coroutine, chunks, in_chunks
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import REMOVED_SECRETS, Janitor
from task_agent.dispatcher.requests.common import Caller, look_up, reply_key
from task_agent.dispatcher.store import StoreDamaged, StoreFailed, TaskRow
from task_agent.model.errors import Conflict
from task_agent.model.units import format_list
from task_agent.protocol import messages as m


class TaskChangeHandlers:
    def __init__(self, dispatcher: Dispatcher, janitor: Janitor) -> None:
        self._store, self._lifecycle, self._gate = dispatcher.store, dispatcher.lifecycle, dispatcher.gate
        self._janitor = janitor

    def abort(self, request: m.Abort, caller: Caller) -> Coroutine[None]:
        with self._gate.paused():
            rows = yield from look_up(self._store, request.tasks)
            live = {attempt.task for attempt in self._store.live_attempts()}
            # Running tasks come first, since stopping them needs no disk space.
            ids = sorted((row.id for row in _newest_first(rows)), key=lambda id: id not in live)
            yield from in_chunks(ids, partial(self._lifecycle.abort, grace_s=request.grace_s))

    def retry(self, request: m.Retry, caller: Caller) -> int:
        with self._store.transaction():
            number = self._store.recall(reply_key(request.token), int)
            if number is None:
                number = self._lifecycle.retry(request.task)
                self._store.remember(reply_key(request.token), number)
        return number

    def remove(self, request: m.Remove, caller: Caller) -> Coroutine[None]:
        """Remove all of the tasks, or refuse before touching any."""
        with self._gate.paused():
            # When the request is repeated, some of the tasks are gone already.
            is_repeat = bool(self._store.recall(reply_key(request.token), bool))
            rows = _newest_first((yield from look_up(self._store, request.tasks, missing_ok=is_repeat)))
            ids = {row.id for row in rows}
            self._lifecycle.check_removable(ids)
            if not request.force:
                yield from in_chunks(rows, partial(self._refuse_if_used, ids))
            for chunk in chunks(rows):
                # Files first: after a crash in between, a task without files can be removed again, but not the reverse.
                try:
                    self._janitor.discard_tasks(chunk)
                    self._remove_rows(chunk, request.token)
                except StoreDamaged:
                    raise
                except (StoreFailed, OSError):  # on a full disk, the files must go to make room for the record of it
                    yield from self._janitor.delete_tasks_now(chunk)
                    self._remove_rows(chunk, request.token)
                yield 0
        yield from self._janitor.clear_up_after_removal()

    def _remove_rows(self, rows: Sequence[TaskRow], token: str) -> None:
        with self._store.transaction():
            if not self._store.recall(REMOVED_SECRETS, bool) and any(map(self._janitor.has_secrets, rows)):
                self._store.remember(REMOVED_SECRETS, True)
            self._lifecycle.remove([row.id for row in rows])
            self._store.remember(reply_key(token), True)

    def _refuse_if_used(self, removed: set[str], rows: Sequence[TaskRow]) -> None:
        """Raise Conflict if a task that is not being removed uses the files of one of these."""
        all_uses = self._store.file_uses.users([row.id for row in rows])
        uses = [(user, used) for user, used in all_uses if user not in removed]
        if uses:
            first_used = uses[0][1]
            users = [user for user, used in uses if used == first_used]
            raise Conflict(
                f"the files of task {first_used} are used by task {format_list(users)}",
                "remove them together, or add --force to delete the files all the same; nothing was removed",
            )


def _newest_first(rows: Sequence[TaskRow]) -> list[TaskRow]:
    """Return each task once, newest first, so that it ends as asked before the end of a dependency could fail it."""
    by_seq = {row.seq: row for row in rows}
    return [by_seq[seq] for seq in sorted(by_seq, reverse=True)]
