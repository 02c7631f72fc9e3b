"""Many tasks over overlapping GPU groups, and all that can be done to the agent that runs them."""

import json
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.chaos import damage, plans
from tests.chaos.checker import SECRET, Damage, Evidence, Report, Run, broken_promises
from tests.rigs.clearml import ENDED
from tests.rigs.power import BOOT_ID
from tests.support.waiting import wait_for

VICTIMS = {
    "supervisor": "task-agent: supervisor",
    "dispatcher": "task-agent: dispatcher",
    "worker": "task-agent: worker",
    "shim": "shim.py",
}
QUEUES = {
    "single": ('["0", "1", "2"]', 1),
    "pair": ('["0,1", "1,2"]', 2),
    "remote": ('["0", "2"]', 1),
    "shaky": ('["1", "2"]', 1),
}
UNLISTED = {"state": "forgotten", "reason": None, "message": "", "waiting": "", "attempts": 0}
BACKLOG = 6
CLOCK_STEP_S = 7200  # twice the queues' timeout
PATIENCE_S = 200


class Storm:
    """`backend` is more text for each queue file. Without `gpus`, the queues have three slots and no GPUs.

    `server`, `power` and `clock` are rigs. With `hostile`, tasks misbehave and so does the backend of one more queue.
    """

    def __init__(self, agent, server=None, seed=0, backend="", gpus=True, power=None, clock=None, hostile=False):
        self.agent, self.server, self.power, self.clock = agent, server, power, clock
        self.random, self.gpus, self.hostile = random.Random(seed), gpus, hostile
        self.notebook, self.plugins = agent.root / "witness", agent.root / "plugins"
        self.data = power.add_disk("data") if power else agent.root / "data"
        for folder in (*(self.notebook / part for part in ("runs", "locks", "gates")), self.data / "linked"):
            folder.mkdir(parents=True)
        if power:
            power.sync()
        self.queues = ["single", "pair", *(["remote"] if server else []), *(["shaky"] if hostile else [])]
        self._install_plugin()
        self._configure(backend)
        self.evidence, self.done = Evidence(self.notebook), Counter()
        self.plans = []
        self.reports = {}  # by name, for the tasks that were accepted
        self._submitting = {}  # name: (client, plan, project)
        self._in_doubt = {}  # name: plan, for submits that a power cut interrupted
        self._ended = set()
        self._findings = []

    def _install_plugin(self):
        metadata = self.plugins / "shaky-1.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: shaky\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[task_agent.backends]\nshaky = shaky_backend:ShakyBackend\n")
        shutil.copy(Path(__file__).with_name("shaky_backend.py"), self.plugins)
        (self.notebook / "backend-errors").touch()
        self.agent.env["PYTHONPATH"] = str(self.plugins)
        self.shake_backend()

    def _configure(self, backend):
        # A daemon that a submit starts keeps only the variables that its configuration names.
        self.agent.configure("# ${?PYTHONPATH} ${?LD_PRELOAD}", gpus=["0", "1", "2"])
        for name in self.queues:
            text = f"gpu_groups = {QUEUES[name][0]}" if self.gpus else "slots = 3"
            text += f"\non_interrupt = requeue\nstop_grace = 100ms\ntimeout = {CLOCK_STEP_S // 2}s"
            # Whether an ordinary user gets a view by default depends on the account and on the machine.
            text += "\npackages.private_view = always" if self.hostile else ""
            text += f"\nenvironment.CHAOS_TOKEN = {SECRET}\n{backend}"
            if name == "remote":
                self.server.serve(self.agent, f"{text}\nclearml.claim_timeout = 6s")
            elif name == "shaky":
                self.agent.queue(name, f'{text}\nbackend = shaky\nshaky.notebook = "{self.notebook}"')
            else:
                self.agent.queue(name, text)

    def start_daemon(self):
        """As systemd would. A client may get there first."""
        self.agent("daemon", "--detached", code=None)

    # Tasks

    def submit(self, queue, **fields):
        """Start to submit a task, without waiting for that, so that faults fall on submits too. Return its name."""
        plan = plans.Plan(self._next_name(), str(self.notebook), queue, QUEUES[queue][1] * self.gpus, **fields)
        self.plans.append(plan)
        plans.provide_packages(plan, self.agent.wheels)
        if queue == "remote":
            script = {"requirements": {"pip": "\n".join(plan.requirements())}} if plan.packages else {}
            id = self.server.submit(f"PLAN = {plan.json()!r}\n{plans.WITNESS}", script, name=plan.name)
            self.reports[plan.name] = Report(plan, id)
            return plan.name
        project = self.data / plan.name if plan.in_place else self._idle_project()
        plans.provide_code(plan, project)
        options = ["-q", queue, "--name", plan.name, "--env", f"PLAN={plan.json()}"]
        options += [f"--package={requirement}" for requirement in plan.requirements()]
        options += ["--in-place"] if plan.in_place else []
        options += ["--link", plan.link] if plan.link else []
        options += ["--timeout", "1s"] if plan.overruns_s else []
        options += ["--after", self.reports[plan.after].id] if plan.after else []
        self._submitting[plan.name] = self.agent.popen("submit", *options, "witness.py", cwd=project), plan, project
        return plan.name

    def submit_now(self, queue, **fields):
        name = self.submit(queue, **fields)
        self._collect(wait=True)
        return name

    def _submit_at_random(self):
        queue, fields = self.random.choice(self.queues), plans.draw_plain(self.random)
        if self.hostile:
            accepted = [report.plan for report in self.reports.values()]
            fields |= plans.draw_hostile(self.random, self._next_name(), queue, accepted, self.data)
        self.submit(queue, **fields)

    def _next_name(self):
        return f"t{len(self.plans):03}"

    def _idle_project(self):
        """Return a project that no submit is reading, so that it can be edited."""
        busy = {project for _, _, project in self._submitting.values()}
        return min({self.agent.project / str(number) for number in range(len(busy) + 1)} - busy)

    def _collect(self, wait=False):
        """Take in the answers to submits."""
        for name, (client, plan, _) in list(self._submitting.items()):
            if wait or client.poll() is not None:
                id, errors = client.communicate()
                del self._submitting[name]
                if id.strip():
                    self.reports[name] = Report(plan, id.strip())
                    continue
                self._in_doubt[name] = plan
                if client.returncode > 0 and not self._damage_excuses_submit(plan):
                    self._findings.append(f"{name}: its submit was refused: {errors}")

    def _damage_excuses_submit(self, plan):
        """The file was in the database, or in the snapshot that this submit was sending."""
        harm = self.evidence.damage
        if harm and harm.touched(r"internal/tasks\.db.*"):
            return plan.name in harm.known or plan.after in harm.known
        return harm and plan.name in harm.known and harm.touched(r"internal/snapshots/.*")

    def runs(self, name="*"):
        return [Run(path) for path in self.notebook.glob(f"runs/{name} *")]

    def wait_at_gate(self, name):
        wait_for(lambda: any(run.noted("waiting") for run in self.runs(name)), f"{name} to reach its gate")

    def open_gate(self, name):
        (self.notebook / "gates" / name).touch()

    def observe(self):
        """Ask each source how its tasks are, as a user might at any moment. Return None if the daemon cannot say."""
        self._collect()
        listing = self.agent("ls", "--all", "--json", code=None)
        if listing.returncode:
            return None
        listed = {task["id"]: task for task in json.loads(listing.stdout)}
        for id, task in listed.items():
            if plan := self._in_doubt.pop(task["name"], None):
                self.reports[plan.name] = Report(plan, id, cuts=len(self.evidence.boots))
        for name, report in self.reports.items():
            task = listed.get(report.id, UNLISTED)
            state = self.server.status(report.id) if report.plan.queue == "remote" else task["state"]
            has_reason = state in ("failed", "stopped") and task["reason"] not in (None, "exit-code", "success")
            report.result = task["reason"] if has_reason else state
            report.message, report.attempts = task["message"] or task["waiting"], task["attempts"]
            if state in ENDED:
                self._ended.add(name)
            if state == "completed" and report.runs_when_completed is None:
                report.runs_when_completed = len(self.runs(name))
        return listed

    def wait(self, name):
        wait_for(lambda: self.observe() and name in self._ended, f"{name} to end")

    # Faults

    def kill(self, kind):
        with suppress(psutil.Error):
            if found := self._victims(kind):
                self.random.choice(found).kill()
                self.done[kind] += 1
                self.evidence.shims_killed += kind == "shim"
                if kind == "supervisor":
                    self.start_daemon()

    def _victims(self, kind):
        """A task's own process looks like its shim until it has become the command."""
        found = self.agent.processes(VICTIMS[kind])
        return [process for process in found if process.ppid() not in {other.pid for other in found}]

    def cut_power(self, written_back=None):
        self.observe()  # so that whatever has just been called `completed` is held to it
        self.evidence.boots.append(Path(BOOT_ID).read_text().strip())
        self.power.cut(written_back)
        self._collect(wait=True)
        for name in self.reports.keys() - self._ended:
            self.reports[name].cuts += 1
        self.done["power cut"] += 1
        self.start_daemon()

    def _cut_power_at_random(self):
        """The kernel had written back nothing unasked, or only names, or also half of the files."""
        chance = random.Random(self.random.random())
        self.cut_power(self.random.choice([None, lambda _: False, lambda _: chance.random() < 0.5]))

    def step_clock(self, seconds):
        self.clock.step(seconds)
        self.done["clock step"] += 1

    def shake_backend(self, rate=0, **always):
        """Make this share of the shaky backend's calls go wrong, and each method in `always` for the tasks it names."""
        ids = {method: [self.reports[name].id for name in names] for method, names in always.items()}
        draft = self.notebook / "backend-orders.new"
        draft.write_text(json.dumps({"rate": rate, "always": ids}))
        draft.rename(draft.with_suffix(""))

    def damage_file(self, file, kind):
        """A storm damages one file at most."""
        assert not self.evidence.damage
        state = self.agent.state
        paths, begun = [file] if kind == "deleted" else damage.names_of(state, file), self._begun_attempts()
        damage.damage(file, kind, self.random)
        known = {plan.name for plan in self.plans}
        self.evidence.damage = Damage(kind, paths, state, known, known - self._ended, begun | self._begun_attempts())
        self.done["damaged file"] += 1

    def _begun_attempts(self):
        found = set()
        for tree in (self.agent.state / "tasks", self.agent.state / "tasks/.agent/attempts"):
            with suppress(FileNotFoundError):
                found |= {f"{folder.parent.name}.{folder.name}" for folder in tree.glob("[0-9a-f]*/[0-9]*")}
        return found

    def _damage_at_random(self):
        self.observe()
        while not self.evidence.damage:
            with suppress(FileNotFoundError):  # the agent has just removed it
                self.damage_file(damage.choose_file(self.agent.state, self.random), self.random.choice(damage.KINDS))

    # The storm itself

    def rage(self, kills, cuts=0, damages=False, at_least=0, has_shims=True):
        """Keep tasks coming through this many kills and power cuts, and return the promises that were broken.

        Every kind of process is killed in turn. The seed fixes the order of the faults, but not their timing.
        """
        turns = ["worker", "dispatcher", "shim", "worker", "supervisor", "worker", "dispatcher", "worker", "shim"]
        turns = [kind for kind in turns if has_shims or kind != "shim"]
        faults = [turns[number % len(turns)] for number in range(kills)] + ["power cut"] * cuts
        self.random.shuffle(faults)
        if damages:  # late enough to find files of every kind, and early enough for restarts to follow
            faults.insert(self.random.randint(len(faults) // 3, len(faults) * 2 // 3), "damage")
        self.start_daemon()
        self.shake_backend(rate=0.1)
        if self.server:
            self.server.server.chaos(self.random.random(), 0.1)
        stuck_at = time.monotonic() + PATIENCE_S
        while (faults or len(self.reports) < at_least) and time.monotonic() < stuck_at:
            self._top_up()
            time.sleep(self.random.uniform(0, 0.9))  # when the next fault falls, not a wait for anything
            if self.clock and self.random.random() < 0.2:
                self.step_clock(self.random.choice([-CLOCK_STEP_S, CLOCK_STEP_S]))
            if faults and self._inflict(faults):
                stuck_at = time.monotonic() + PATIENCE_S
        if faults:
            self._findings.append(f"no process was left to kill: {faults}")
        if self.server:
            self.server.server.calm()
        self.shake_backend(rate=0)
        return self.verdict()

    def _top_up(self):
        self._collect()
        begun = {path.name.split()[0] for path in (self.notebook / "runs").iterdir()}
        # Not the server's: one whose claim is in doubt waits until a dispatcher has lived for claim_timeout.
        waiting = [name for name in self.reports.keys() - begun - self._ended if self._may_start(name)]
        if len(waiting) >= BACKLOG and self.hostile:
            self.observe()  # some may have ended without running
        for _ in range(min(2, BACKLOG - len(waiting) - len(self._submitting))):
            self._submit_at_random()

    def _may_start(self, name):
        return self._is_local(name) and self.reports[name].result != UNLISTED["state"]

    def _is_local(self, name):
        return self.reports[name].plan.queue != "remote"

    def _inflict(self, faults):
        """Inflict the first of the faults that finds a victim, and take it off the list. Return whether one did."""
        for fault in dict.fromkeys(faults):
            before = self.done.total()
            if fault == "power cut":
                self._cut_power_at_random()
            elif fault == "damage":
                self._damage_at_random()
            else:
                self.kill(fault)
            if self.done.total() > before:
                faults.remove(fault)
                return True
        return False

    def verdict(self, patience_s=PATIENCE_S):
        """Wait for every task to end, and return the promises that were broken."""
        self._collect(wait=True)
        with suppress(AssertionError):  # the checker names the tasks that never ended
            wait_for(self._settled, timeout_s=patience_s)
        if self.observe() is None:
            self._findings.append(f"the daemon does not answer: {self.agent('ls', code=None).stderr}")
        reports = [self.reports[plan.name] for plan in self.plans if plan.name in self.reports]
        with ThreadPoolExecutor(2) as pool:
            for report, log in zip(reports, pool.map(self._log, reports), strict=True):
                report.log = log
        for method, *ids in map(str.split, (self.notebook / "backend-errors").read_text().splitlines()):
            if method in ("prepare", "start", "find", "destroy"):  # a setup that is done again begins with `destroy`
                self.evidence.failed_setups.update(ids)
        survivors = [f"process {each.pid} outlived its task" for each in self.agent.processes("python -u ")]
        return self._findings + broken_promises(reports, self.evidence) + survivors

    def _log(self, report):
        if report.plan.queue == "remote":
            return self.server.log(report.id)
        return self.agent("logs", report.id, code=None, errors="replace").stdout

    def _settled(self):
        listed = self.observe()
        if listed is None or any(task["state"] not in ENDED for task in listed.values()):
            return False
        if any(not self._is_local(name) for name in self.reports.keys() - self._ended):
            return False
        status = self.agent.json("status")
        return not (status["unreported"] or any(queue["running"] for queue in status["queues"]))
