"""An environment as a folder of plain files, to be built later and elsewhere with no agent present."""

import json
import time
from pathlib import Path

from task_agent.backend import Job
from task_agent.envs import machine
from task_agent.envs.cache.memo import cache_key
from task_agent.envs.install import interpreter as interpreters
from task_agent.envs.install.program import write_program
from task_agent.envs.plan import git as git_requirements
from task_agent.envs.plan import packages as planning
from task_agent.envs.plan import python_version as versions


def write_bundle(job: Job, into: Path, image: bool, gpus: bool) -> bool:
    """`sh INTO/build.sh CODE_ROOT ENV_DIR` builds it. Returns whether that would gain from having uv."""
    setup, planned = job.setup, planning.plan(job)
    need, own_packages = versions.required(job, planned.python), interpreters.own_packages_count(job, image)
    wishes = versions.requests(job, need)
    planned.announce(setup)
    setup.say(planned.words)
    write_program(into)
    first, *reserve = planned.plans
    plans = [git_requirements.with_commits(job, first, []), *reserve]
    defaults = machine.index_settings(setup.environment, folders=False)
    method = planning.method(job, gpus, here=False)._replace(defaults=defaults)
    period = time.time() // max(job.queue.packages.refresh_s, 1) if planned.moves else 0
    key = cache_key(plans, [planning.local_digests(job, plan) for plan in plans], method, own_packages, period)
    plans, origins = git_requirements.checked_out(job, plans, into)
    orders = {
        **interpreters.order(job, planned, wishes, into),
        "need": (need, versions.accepted(need)),
        "as_is": planned.empty and own_packages,
        "on_own_packages": own_packages,
        "key": key,
        "plans": plans,
        "indexes": [planning.own_indexes(job, plan) for plan in plans],
        "origins": origins,
        "method": method,
    }
    (into / "orders.json").write_text(json.dumps(orders))
    if installs := not planned.empty or wishes[0] != versions.ANY:
        machine.copy_certificates(setup.environment, into)
    return installs
