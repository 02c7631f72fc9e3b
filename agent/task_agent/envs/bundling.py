"""An environment as a folder of plain files, to be built later and elsewhere with no agent present."""

import json
import time
from pathlib import Path

from task_agent.envs import interpreters, planning
from task_agent.envs.context import Job
from task_agent.envs.notes import key_of
from task_agent.envs.portable.indexes import Indexes, pip_settings
from task_agent.envs.program import write_program


def bundle(job: Job, into: Path, image: bool, gpus: bool) -> bool:
    """`sh INTO/build.sh CODE_ROOT ENV_DIR` builds it. Returns whether that would gain from having uv."""
    setup, settings = job.setup, job.queue.packages
    planned = planning.plan(job)
    need = interpreters.required(job, planned.python)
    wishes = interpreters.requests(job, need)
    own_packages = settings.source == "none" or (
        image if settings.system_packages is None else settings.system_packages
    )
    for remark in planned.remarks:
        setup.say(remark)
    setup.say(f"packages from {planned.source}" if planned.source else "no requirements")
    write_program(into)
    indexes = Indexes(pip_settings(setup.environment, ""), []).reachable_from_elsewhere()
    first, *reserve = (plan._replace(options=indexes + plan.options) for plan in planned.plans)
    plans = [planning.with_commits(job, first, []), *reserve]
    method = planning.method(job, gpus, here=False)
    period = time.time() // max(settings.refresh_s, 1) if planned.moves else 0
    key = key_of(plans, planning.local_digests(job, first), method, own_packages, period)
    plans, origins = planning.checked_out(job, plans, into)
    orders = {
        "key": key,
        "requests": [(wish, interpreters.accepted(wish)) for wish in wishes],
        "downloads": settings.python_downloads,
        "need": (need, interpreters.accepted(need)),
        "as_is": planned.empty and own_packages,
        "on_own_packages": own_packages,
        "plans": plans,
        "origins": origins,
        "method": method,
    }
    (into / "orders.json").write_text(json.dumps(orders))
    if not planned.empty or need != interpreters.ANY or job.spec.command.kind == "python":
        (into / "needs-python").touch()
        if settings.python_downloads:
            (into / "download").write_text(
                f"{wishes[0] if wishes[0] != interpreters.ANY else interpreters.OWN_VERSION}\n"
            )
    return not planned.empty or wishes[0] != interpreters.ANY
