"""The queue's `before` and `after` scripts. They run on this machine, whatever the backend."""

from pathlib import Path

from task_agent.backend import Setup
from task_agent.model.attempt import Attempt, Outcome
from task_agent.model.errors import Cancelled, PrepareFailed, ToolKilled
from task_agent.node.environment import inherited_environment


def run_before(attempt: Attempt, setup: Setup, cwd: Path) -> None:
    """Run the queue's `hooks.before`. Raise PrepareFailed if it fails."""
    code = _run(attempt.queue.hooks.before, attempt, setup, cwd, {})
    if code:
        raise PrepareFailed(f"the queue's hooks.before exited with code {code}")


def run_after(attempt: Attempt, setup: Setup, cwd: Path, outcome: Outcome) -> None:
    """Run the queue's `hooks.after`. A failure is logged, and does not change the outcome."""
    variables = {
        "TASK_AGENT_STATE": outcome.state,
        "TASK_AGENT_REASON": outcome.reason,
        "TASK_AGENT_EXIT_CODE": "" if outcome.exit_code is None else str(outcome.exit_code),
    }
    try:
        code = _run(attempt.queue.hooks.after, attempt, setup, cwd, variables)
        if code:
            setup.say(f"the queue's hooks.after exited with code {code}")
    except (Cancelled, PrepareFailed, ToolKilled):
        setup.say("the queue's hooks.after did not finish: it was ended, or outlasted setup_timeout")


def _run(script: str, attempt: Attempt, setup: Setup, cwd: Path, variables: dict[str, str]) -> int:
    gpus = ",".join(gpu.cuda_name for gpu in attempt.gpus)
    # Only the operator's variables: a task's PATH or BASH_ENV would have it run code outside its container.
    own = {name: value for name, value in setup.environment.items() if name.startswith("TASK_AGENT_")}
    environment = {**inherited_environment(attempt.queue.inherited), **attempt.queue.environment, **own, **variables}
    environment |= {"TASK_AGENT_QUEUE": attempt.queue.name, "TASK_AGENT_GPUS": gpus, "CUDA_VISIBLE_DEVICES": gpus}
    # The script is no argument, since it may hold a secret; and its commands must not read it as their input.
    argv = ["bash", "-ec", 'script=$(cat); eval "$script"']
    return setup.run(argv, cwd=cwd, env=environment, stdin=script.encode(), check=False).code
