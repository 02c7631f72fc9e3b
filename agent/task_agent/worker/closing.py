"""Turning a final status into an outcome, and the advice that closes the log. `finishing` has the last stages."""

import signal
from collections.abc import Sequence

from task_agent.backend import Exited, Lost
from task_agent.envs.missing_imports import missing_import_advice
from task_agent.model.attempt import Outcome, Reason, Stop
from task_agent.model.logs import Cursor, Part
from task_agent.model.task import TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.logs.reading import read_log

_TAIL_BYTES = 8192
_CUT_COMMAND_BYTES = 200  # how much of a leftover's command line the backends record
_NAMED_COMMANDS = 5


def outcome_of(status: Exited | Lost, stop: Stop | None) -> Outcome:
    """Return the outcome for a final status. If the task was signalled for `stop`, that outranks the exit code."""
    code = status.code if isinstance(status, Exited) else None
    if stop:
        return Outcome(stop.reason, stop.message, code)
    if isinstance(status, Lost):
        return Outcome(Reason.INTERRUPTED, status.why)
    if status.reason:
        return Outcome(status.reason, status.message, code, status.never_ran)
    if code == 0:
        return Outcome(Reason.SUCCESS, _describe_killed(status.killed), exit_code=0)
    signal_name = {128 + number: f" ({number.name})" for number in signal.Signals}.get(code or 0, "")
    parts = (status.message or f"exit code {code}{signal_name}", _describe_killed(status.killed))
    return Outcome(Reason.EXIT_CODE, "; ".join(filter(None, parts)), code)


def _describe_killed(commands: Sequence[str]) -> str:
    if not commands:
        return ""
    distinct = list(dict.fromkeys(map(_drop_cut_word, commands)))
    named = ", ".join(f"`{command}`" for command in distinct[:_NAMED_COMMANDS])
    more = f" and {len(distinct) - _NAMED_COMMANDS} more" if len(distinct) > _NAMED_COMMANDS else ""
    return f"its command exited and left running {named}{more}, which the agent killed; `wait` for what should finish"


def _drop_cut_word(command: str) -> str:
    """Drop the last word of a command that the backend cut short, since half of a secret would not be masked."""
    words = command.split()
    was_cut = len(command.encode(errors="replace")) >= _CUT_COMMAND_BYTES
    return " ".join([*words[:-1], "..."] if was_cut else words)


def advice(outcome: Outcome, spec: TaskSpec, folder: AttemptFolder) -> list[str]:
    """Return hints for a task that failed with an exit code, such as the package that a missing import needs."""
    if outcome.reason is not Reason.EXIT_CODE:
        return []
    log = folder.log(Part.TASK)
    start = Cursor(part=Part.TASK, offset=max(log.stat().st_size - _TAIL_BYTES, 0) if log.exists() else 0)
    tail = read_log(folder, start, ended=True).data.decode(errors="replace")
    hints = [missing_import_advice(tail, spec)]
    if spec.left_behind:
        names = ", ".join(spec.left_behind)
        hints.append(f"ignored paths were left behind ({names}); if the task needs one, add --link PATH")
    return list(filter(None, hints))
