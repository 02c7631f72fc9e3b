"""Holds what the agent reported against what the tasks themselves noted. It imports nothing of the agent."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos.plans import Plan

SECRET = "CANARY123456"


@dataclass
class Report:
    """One accepted task, as its source showed it."""

    plan: Plan
    id: str
    result: str = ""  # "completed", "failed", the reason for another ending, a state that is no ending, or "forgotten"
    message: str = ""
    attempts: int = 0
    log: str = ""
    cuts: int = 0  # power cuts before it was first seen to have ended
    runs_when_completed: int | None = None  # how often it had run when it was first seen `completed`


@dataclass
class Damage:
    """One damaged file, and what was going on at the time."""

    kind: str
    paths: list[Path]  # its hard links too
    state: Path
    known: set[str]  # names of the tasks that had been submitted
    unfinished: set[str]  # those of them that had not been seen to end
    begun: set[str]  # as "ID.N", the attempts whose setup had begun

    def __str__(self):
        return f"{self.kind} {self.paths[0].relative_to(self.state)}"

    def touched(self, pattern):
        return any(re.fullmatch(pattern, str(path.relative_to(self.state))) for path in self.paths)


@dataclass
class Evidence:
    """What the storm did. Nothing else excuses anything."""

    notebook: Path
    shims_killed: int = 0
    boots: list[str] = field(default_factory=list)  # those that a power cut ended
    failed_setups: set[str] = field(default_factory=set)  # as "ID.N", attempts whose backend raised in their setup
    damage: Damage | None = None


class Run:
    """The notes of one run of a task."""

    def __init__(self, path):
        self.name, attempt, _ = path.name.split(" ")
        self.attempt = int(attempt)
        self.notes = [json.loads(line) for line in path.read_text().splitlines()]
        self.boot = next((boot for (boot,) in self.noted("boot")), None)

    def noted(self, kind):
        return [items for noted_kind, *items in self.notes if noted_kind == kind]


class Excuses:
    """What the damaged file held for one task. Whatever it did not hold must be as if nothing had happened."""

    def __init__(self, damage, report):
        self.paths = {str(path) for path in damage.paths} if damage else set()
        self.begun = damage.begun if damage else set()
        self.record = self.log = self.secret = self.script = self.attempt = False
        if not (damage and report.plan.name in damage.known):
            return
        own = rf"tasks/(\.agent/\w+/)?{report.id}"
        unfinished = report.plan.name in damage.unfinished
        under_way = unfinished and any(attempt.startswith(f"{report.id}.") for attempt in self.begun)
        self.record = unfinished and damage.touched(r"internal/tasks\.db.*")  # that it was waiting for its turn
        self.log = damage.touched(rf"{own}/\d+/task\.log")
        self.secret = damage.touched(rf"{own}/\d+/secrets")
        self.script = under_way and damage.touched(rf"{own}/\d+/code/(witness|job)\.py")
        # The attempt may fail or be interrupted: the file was one of its records, of its environment or of its code.
        self.attempt = (under_way and damage.touched(rf"{own}[/.].*|cache/.*")) or (
            unfinished and damage.touched(r"internal/snapshots/.*")
        )


class TaskCheck:
    """Each `check_` method yields the promises that were broken for one task."""

    def __init__(self, report, runs, evidence, predecessor):
        self.report, self.plan, self.evidence, self.predecessor = report, report.plan, evidence, predecessor
        self.runs = sorted(runs, key=lambda run: run.attempt)
        self.excused = Excuses(evidence.damage, report)

    def broken(self):
        yield from self.check_sharing()
        yield from self.check_result()
        yield from self.check_log()
        yield from self.check_inputs()
        yield from self.check_predecessor()
        yield from self.check_files()

    def unexplained_interruptions(self):
        """How often it ran again or ended as interrupted, beyond what power cuts and damage explain."""
        interrupted = self.report.result == "interrupted"
        by_cuts = min(
            self.report.cuts, sum(run.boot in (None, *self.evidence.boots) for run in self.runs) + interrupted
        )
        by_damage = self.excused.attempt or self.excused.record
        return max(len(self.runs[1:]) + interrupted - by_cuts - by_damage, 0)

    def is_durable(self, run):
        """Whether all that this run wrote must still be there. Only a completed one is promised that through a cut."""
        completed = self.report.result == "completed" or self.report.runs_when_completed is not None
        return run.boot not in self.evidence.boots or (completed and run is self.runs[-1])

    def check_sharing(self):
        if len({run.attempt for run in self.runs}) < len(self.runs):
            yield "one attempt was launched twice"
        for run in self.runs:
            for (held,) in run.noted("clash"):
                yield f"shared {held}"
            for (count,) in run.noted("gpus"):
                if count != self.plan.gpus:
                    yield f"it needs {self.plan.gpus} GPUs, and saw {count}"

    def check_result(self):
        result, seen_runs = self.report.result, self.report.runs_when_completed
        if seen_runs is not None and (result, len(self.runs)) != ("completed", seen_runs):
            yield f"`completed` was taken back: it is {result}, after {len(self.runs) - seen_runs} more runs"
        if self.predecessor and self.predecessor.report.result != "completed":
            expected = "dependency-failed"
        elif self.plan.overruns_s:
            expected = "timeout"
        else:
            expected = "failed" if self.plan.code else "completed"
        allowed = {expected, "interrupted"}  # interruptions are counted elsewhere
        last = self.report.attempts
        if f"{self.report.id}.{last}" in self.evidence.failed_setups and all(run.attempt != last for run in self.runs):
            allowed.add("setup-failed")
        if self.excused.attempt:
            allowed |= {"setup-failed", "failed"}
        if self.excused.record and not self.runs:
            allowed |= {"forgotten", "dependency-failed"}
        if self.excused.script:
            return
        ran_to_its_end = bool(self.runs and self.runs[-1].noted("exit"))
        if self.plan.overruns_s and any(run.noted("exit") for run in self.runs):
            yield "its timeout never fired"
        elif result == "timeout" and not self.plan.overruns_s:
            yield "its timeout fired early"
        elif result not in allowed:
            yield f"it should be {expected}, and was left as {result}: {self.report.message}"
        elif not ran_to_its_end and (result == "completed" or (result == "failed" and not self.excused.attempt)):
            yield f"it is {result}, but did not run to its end"

    def check_log(self):
        if SECRET in self.report.log and not self.excused.secret:
            yield "a secret is in its log"
        for run in () if self.excused.log else self.runs:
            printed = len(run.noted("printed"))
            logged = [int(number) for number in re.findall(rf"line {run.attempt} (\d+) ", self.report.log)]
            # A killed shim takes the last output with it, and a kill may fall between printing a line and noting that.
            cut_short = run is not self.runs[-1] or self.report.result == "interrupted" or not self.is_durable(run)
            lengths = range(0 if cut_short else printed, printed + (1 if run.noted("exit") else 2))
            if logged != list(range(len(logged))) or len(logged) not in lengths:
                yield f"attempt {run.attempt} printed {printed} lines; the log has a gap, repeat or disorder: {logged}"

    def check_inputs(self):
        for run in self.runs:
            # Only an attempt that was given the file before it was damaged may see the damage.
            damaged = self.excused.paths if f"{self.report.id}.{run.attempt}" in self.excused.begun else set()
            for package, version, sources in run.noted("imported"):
                if version != self.plan.packages[package] and not damaged.intersection(sources):
                    yield f"it asked for {package} {self.plan.packages[package]}, and imported {version}"
            for file, digest, path in run.noted("read"):
                if digest != self.plan.inputs[file] and path not in damaged:
                    yield f"attempt {run.attempt} was given the wrong {file}: {path}"

    def check_predecessor(self):
        if not (self.predecessor and self.runs) or self.predecessor.excused.script:
            return
        if self.predecessor.report.result != "completed" or not self.predecessor.runs:
            yield f"it ran after {self.plan.after}, which is {self.predecessor.report.result}"
            return
        written = dict(self.predecessor.runs[-1].noted("wrote"))
        for run in self.runs:
            read = dict(run.noted("inherited"))
            for path in written.keys() - self.excused.paths:
                if read.get(path) != written[path] and (path in read or run.noted("exit")):
                    yield f"it did not get {path} as {self.plan.after} wrote it"

    def check_files(self):
        files = {}
        for run in self.runs:
            for place, why in run.noted("refused"):
                yield f"it could not write {place}: {why}"
            for (path,) in run.noted("writing"):  # a run that was killed here has emptied an earlier one's file
                files.pop(path, None)
            if self.is_durable(run):
                files.update(run.noted("wrote"))
        for path in files.keys() - self.excused.paths:
            if not Path(path).is_file():
                yield f"its file is gone: {path}"
            elif hashlib.sha256(Path(path).read_bytes()).hexdigest() != files[path]:
                yield f"its file is not what it wrote: {path} has {Path(path).stat().st_size} bytes"


def broken_promises(reports, evidence):
    """Return a sentence for each broken promise. `reports` are in the order of their submits."""
    runs, checks = defaultdict(list), {}
    for run in map(Run, (evidence.notebook / "runs").iterdir()):
        runs[run.name].append(run)
    for report in reports:
        name = report.plan.name
        checks[name] = TaskCheck(report, runs.pop(name, []), evidence, checks.get(report.plan.after))
    broken = [f"{name} (task {check.report.id}): {what}" for name, check in checks.items() for what in check.broken()]
    ids = Counter(report.id for report in reports)
    broken += [f"the id {id} was given to {count} tasks" for id, count in ids.items() if count > 1]
    again = {name: count for name, check in checks.items() if (count := check.unexplained_interruptions())}
    if sum(again.values()) > evidence.shims_killed:
        broken.append(f"more runs or interruptions than {evidence.shims_killed} killed shims account for: {again}")
    return list(dict.fromkeys(broken)) + [f"{name}: ran, but was never accepted" for name in runs]
