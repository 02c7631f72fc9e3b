"""Container tasks, small and large: task-agent beside the engine alone, and beside `clearml-agent daemon --docker`.

Both agents use one image and the stand-in server. clearml-agent gets its best case: the image has git and pip, nothing
is installed with apt, every wheel is on local disk, and it polls at 0.25 s.
"""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import docker

from benchmarks.clearml import FAST, start_stock
from benchmarks.harness import SCRIPT, main, make_repository, report, runs, stamp, timed, wheelhouse
from tests.rigs.clearml import stock_agent
from tests.rigs.sites import open_site
from tests.support.agent import Agent
from tests.support.rigs import cached
from tests.support.waiting import wait_for

IMAGE = "localhost/rig/tools:1"
AT_ONCE = 20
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


def local(folder):
    for kind in ("docker", "podman"):
        with open_site(kind) as site:
            warm_local(site)


def warm_local(site):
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


def seconds(site, *options):
    """From submit to the end of the last task, clean-up included."""
    settled(site)
    return timed(lambda: site.agent("wait", *site.agent("submit", *options).stdout.split()))


def seconds_alone(site, *command, count=1):
    """The same for the engine's own command line."""
    settled(site)
    run = ["run", "--rm", "--network=host", site.engine.base(), *command]
    with ThreadPoolExecutor(count) as pool:
        return timed(lambda: list(pool.map(lambda _: site.engine(*run), range(count))))


def wide(folder):
    with open_site("docker") as site:
        many_and_loud(site)
        large_repository(site)


def many_and_loud(site):
    queue, repeats = site.queue(f"slots = {AT_ONCE}", arguments=["--network=host"]), range(runs(3))
    sweep = ["--sweep", f"N={','.join(map(str, range(AT_ONCE)))}", "--", "echo", "{N}"]
    report(
        f"{site.kind}: {AT_ONCE} empty tasks at once, to the end of the last",
        {
            "task-agent": [seconds(site, queue, *sweep) for _ in repeats],
            "the engine alone": [seconds_alone(site, "echo", count=AT_ONCE) for _ in repeats],
        },
    )
    loud = f"yes {'x' * 99} | head -c 200000000"
    report(
        f"{site.kind}: a task that prints 200 MB",
        {
            "task-agent": [seconds(site, queue, "--", "sh", "-c", loud) for _ in repeats],
            "the engine alone, into a file": [seconds_alone(site, "sh", "-c", f"{loud} >/log") for _ in repeats],
        },
    )


def large_repository(site):
    site.agent.project = site.agent.root / "large"
    make_repository(site.agent.project, files=50_000, file_bytes=100)
    (site.agent.project / "requirements.txt").unlink()
    subprocess.run(["chown", "-R", str(site.uid), site.agent.project], check=True)
    site.agent.queue("host", "backend = venv")
    queue, other_user = (site.queue(arguments=["--network=host", f"--user={user}"]) for user in (0, 12345))
    seconds(site, queue, "train.py")
    queues = {"an image whose user is root": queue, "one with another user": other_user, "no container": "--queue=host"}
    report(
        f"{site.kind}: an empty task in a repository of 50,000 files",
        {name: [seconds(site, option, "train.py") for _ in range(runs(3))] for name, option in queues.items()},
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


def remote(folder):
    with open_site("docker") as site:
        beside_stock(site, folder)


def beside_stock(site, folder):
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
            rows[case]["clearml-agent"] = list(warm_starts(site, clearml, requirements, runs(3)))
    for case, samples in rows.items():
        report(f"docker, ClearML, {case}: warm, enqueue to first line", samples)


if __name__ == "__main__":
    main(local, wide, remote)
