"""Warm container tasks: task-agent beside the engine alone, and beside `clearml-agent daemon --docker`.

Both agents use one image and the stand-in server. clearml-agent gets its best case: the image has git and pip, nothing
is installed with apt, every wheel is on local disk, and it polls at 0.25 s.
"""

import random
import subprocess
import time

import docker

from benchmarks.clearml import FAST, start_stock
from benchmarks.harness import SCRIPT, report, runs, stamp, wheelhouse, workspace
from tests.rigs.clearml import stock_agent
from tests.rigs.sites import open_site
from tests.support.agent import Agent
from tests.support.rigs import cached
from tests.support.waiting import wait_for

IMAGE = "localhost/rig/tools:1"
CASES = {"a complete image": "six", "an image that lacks numpy": "six\nnumpy"}


def image_archive():
    packages = "git,python3-pip,python3-venv,python3-six"
    recipe = f"debootstrap --variant=minbase --include={packages} bookworm root && rm root/var/cache/apt/archives/*.deb"
    recipe += " && tar -C root -cf image.tar . && rm -r root"
    build = ["sh", "-c", recipe]
    return (
        cached("tools-image", recipe, lambda at: subprocess.run(build, cwd=at, check=True, capture_output=True))
        / "image.tar"
    )


def settled(site):
    wait_for(lambda: not site.engine.containers(), "the containers to be removed", timeout_s=600)
    time.sleep(random.uniform(0.3, 0.6))  # not in step with anyone's polling


def engine_alone(site):
    api = docker.APIClient(site.engine.host)  # podman serves Docker's API too
    began = time.time()
    host = api.create_host_config(network_mode="host")
    container = api.create_container(site.engine.base(), ["python3", "-c", SCRIPT], host_config=host)
    api.start(container)
    api.wait(container)
    took_s = stamp(api.logs(container).decode()) - began
    api.remove_container(container)
    return took_s


def local_task(site, queue):
    task = site.agent.submit(queue, "train.py")
    submitted_at = site.agent.wait(task)["submitted_at"]
    return stamp(site.agent.log(task)) - submitted_at


def local(site):
    queue = site.queue(arguments=["--network=host"])
    site.agent.write("train.py", SCRIPT)
    contenders = {"task-agent": lambda: local_task(site, queue), "the engine alone": lambda: engine_alone(site)}
    samples = {name: [] for name in contenders}
    for _ in range(1 + runs(5)):
        for name, measure in contenders.items():
            samples[name].append(measure())
            settled(site)
    report(
        f"{site.kind}, local queue: warm, enqueue to first line", {name: found[1:] for name, found in samples.items()}
    )


def warm_starts(site, clearml, requirements, count):
    for number in range(1 + count):
        task = clearml.create(SCRIPT, {"requirements": {"pip": requirements}})
        began = time.time()
        clearml.enqueue(task)
        wait_for(lambda task=task: clearml.status(task) in ("completed", "failed"), "the task's end", timeout_s=180)
        assert clearml.status(task) == "completed", clearml.log(task)[-3000:]
        settled(site)
        if number:
            yield stamp("\n".join(event["msg"] for event in clearml.events(task))) - began


def remote(site, folder):
    site.engine("import", image_archive(), IMAGE)
    wheels = wheelhouse("clearml-agent==3.0.3", "pip<22.3", "setuptools", "wheel")
    arguments = [
        "--network=host",
        f"--volume={wheels}:/wheels:ro",
        "--env=PIP_NO_INDEX=1",
        "--env=PIP_FIND_LINKS=/wheels",
    ]
    rows = {case: {} for case in CASES}
    with site.server() as clearml:
        clearml.serve(site.agent, site.section(image=IMAGE, arguments=arguments))
        site.agent("reload")
        for case, requirements in CASES.items():
            rows[case]["task-agent"] = list(warm_starts(site, clearml, requirements, runs(5)))
        site.agent.kill_all()
    with site.server() as clearml, Agent(folder / "stock") as agent:
        flags = ["--cpu-only", "--docker", " ".join([IMAGE, *arguments])]
        environment = {**FAST, "DOCKER_HOST": site.engine.host}
        start_stock(
            stock_agent(),
            clearml,
            agent,
            *flags,
            environment=environment,
            config="agent.docker_install_opencv_libs = false",
        )
        wait_for(clearml.workers, "clearml-agent")
        for case, requirements in CASES.items():
            rows[case]["clearml-agent"] = list(warm_starts(site, clearml, requirements, runs(2)))
    for case, samples in rows.items():
        report(f"docker, ClearML, {case}: warm, enqueue to first line", samples)


def main():
    with workspace() as folder:
        for kind in ("docker", "podman"):
            with open_site(kind) as site:
                local(site)
                if kind == "docker":
                    remote(site, folder)


if __name__ == "__main__":
    main()
