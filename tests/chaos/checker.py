"""Holds what the agent reported against what the tasks themselves recorded. It imports nothing of the agent."""

import re
from dataclasses import dataclass


@dataclass
class Reported:
    """One accepted task, as its source shows it at the end."""

    plan: dict
    result: str  # "completed", "failed", "interrupted", or whatever else it was left as
    log: str


def broken_promises(folder, reports, secret, shims_killed):
    broken, runs = [], {}
    for path in (folder / "runs").iterdir():
        name, attempt, _ = path.name.split(" ")
        runs.setdefault(name, []).append((int(attempt), path.read_text().splitlines()))
    for report in reports:
        own = sorted(runs.pop(report.plan["name"], []))
        broken += [f"{report.plan['name']}: {what}" for what in _check(report, own, secret)]
        # Only the death of its shim excuses running a task again, or calling it interrupted.
        shims_killed -= max(len(own) - 1, 0) + (report.result == "interrupted")
    if shims_killed < 0:
        broken.append(f"{-shims_killed} more runs or interruptions than killed shims account for")
    return broken + [f"{name}: ran, but was never accepted" for name in runs]


def _check(report, runs, secret):
    plan, attempts = report.plan, [attempt for attempt, _ in runs]
    if len(set(attempts)) < len(attempts):
        yield "one attempt was launched twice"
    if secret in report.log:
        yield "a secret is in its log"
    if report.result != "interrupted":
        if report.result != ("failed" if plan["code"] else "completed"):
            yield f"it exits {plan['code']}, and was left as {report.result}"
        if not runs or f"exit {plan['code']}" not in runs[-1][1]:
            yield f"it is {report.result}, but did not run to its end"
    for attempt, notes in runs:
        for note in notes:
            if note.startswith("clash"):
                yield f"shared {note.removeprefix('clash ')}"
            if note.startswith("gpus") and note != f"gpus {plan['gpus']}":
                yield f"it needs {plan['gpus']} GPUs, and saw {note}"
        printed = sum(note.startswith("printed") for note in notes)
        logged = [int(number) for number in re.findall(rf"line {attempt} (\d+) ", report.log)]
        # A killed shim takes the last output with it, and a kill may fall between printing a line and noting that.
        shim_died = attempt != attempts[-1] or report.result == "interrupted"
        if logged != list(range(len(logged))) or len(logged) not in (range(printed + 2) if shim_died else [printed]):
            yield f"attempt {attempt} printed {printed} lines, and its log has a gap, a repeat or disorder: {logged}"
