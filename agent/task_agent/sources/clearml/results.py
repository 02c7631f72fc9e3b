"""What is written back to a task: what it really got, and how it ended."""

from task_agent.model.attempt import Attempt, Facts, Outcome, Reason, State
from task_agent.model.task import Repository
from task_agent.sources.clearml.aborts import STOP_REQUESTED
from task_agent.sources.clearml.api import NO_SUCH_TASK, WRONG_STATUS, Api, Rejected
from task_agent.sources.clearml.status import Status

ENDPOINTS = {State.COMPLETED: "tasks.completed", State.FAILED: "tasks.failed", State.STOPPED: "tasks.stopped"}


def write_back(api: Api, attempt: Attempt, facts: Facts, written: Facts) -> None:
    """So that a clone gets the same commit and packages. Safe to repeat."""
    code = attempt.spec.code if attempt.spec else None
    if facts.commit != written.commit and isinstance(code, Repository) and not code.commit:
        api.call("tasks.edit", task=attempt.task, force=True, script={"version_num": facts.commit})
    frozen = {name: lines for name, lines in (("pip", facts.packages), ("conda", facts.conda_packages)) if lines}
    if frozen and (facts.packages, facts.conda_packages) != (written.packages, written.conda_packages):
        script = (api.task(attempt.task, "script.requirements") or {}).get("script") or {}
        lists = script.get("requirements") or {}
        originals = {f"org_{name}": lists.get(name) or "" for name in frozen}  # unless an earlier run has saved them
        if (new := {**originals, **lists, **{name: list(lines) for name, lines in frozen.items()}}) != lists:
            api.call("tasks.set_requirements", task=attempt.task, requirements=new)


def true_outcome(outcome: Outcome, abort: str, status: Status) -> Outcome:
    """After its abort callback the SDK kills itself, perhaps before we have seen the abort. That is no failure."""
    if not abort and status.stop_requested and outcome.state is State.FAILED:
        abort = STOP_REQUESTED
    return (
        Outcome(Reason.ABORTED, abort, outcome.exit_code) if abort and outcome.state is not State.STOPPED else outcome
    )


def set_final_status(api: Api, task: str, outcome: Outcome, message: str) -> None:
    try:
        api.call(ENDPOINTS[outcome.state], task=task, status_reason=outcome.reason, status_message=message)
    except Rejected as refusal:
        if refusal.subcode not in (NO_SUCH_TASK, WRONG_STATUS):  # those say that a user has decided first
            raise
