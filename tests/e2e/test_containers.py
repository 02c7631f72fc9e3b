"""Tasks in containers, on real Docker and podman."""

# ruff: noqa: F811

import base64
import json
import os
import socket
import stat
import subprocess
import time
import zipfile
from pathlib import Path

import pytest

from tests.rigs.engines import registry
from tests.rigs.sites import on, site, sites  # noqa: F401
from tests.support.netns import entered
from tests.support.rigs import conda_tools
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.xdist_group("containers")
BARE = ("dash", "rm /bin/bash /usr/bin/setsid /usr/bin/python3*")  # an image's name and script
WAITS = 'echo begun; until [ -e "$TASK_AGENT_OUTPUT_DIR/go" ]; do sleep 0.05; done; echo ended; exit 3'


def installed(wheel, site_packages):
    with zipfile.ZipFile(wheel) as archive:
        return {f"{site_packages}/{name}": archive.read(name) for name in archive.namelist()}


def waiting_task(site, *options, script=""):
    """Its id, and its container's name."""
    task = site.agent.submit(*options, "--", "sh", "-c", script + WAITS)
    wait_for(lambda: "begun" in site.agent.log(task) or site.agent.show(task)["ended_at"], "the task to begin")
    names = [name for name in site.engine.containers() if name.endswith(f"-{task}.1-task")]
    assert names, site.agent("logs", task)
    return task, names[0]


def release(site, task):
    (site.agent.state / f"tasks/{task}/output/go").touch()


@on("docker", "podman")
def test_a_complete_image_runs_as_it_is(site, tmp_path):
    files = installed(build_wheel(tmp_path, "inside", "1.4"), "/opt/venv/lib/python3.11/site-packages")
    files["/opt/venv/pyvenv.cfg"] = b"home = /usr/bin\n"
    files["/enter"] = b'#!/bin/sh\nexport PATH=/opt/venv/bin:$PATH ENTERED=yes\nexec "$@"\n'
    script = "mkdir /opt/venv/bin; ln -s /usr/bin/python3 /opt/venv/bin/python; rm /usr/bin/apt*"
    image = site.engine.image(
        "complete", script, ['ENTRYPOINT ["/enter"]', "ENV PYTHONPATH=/own", "ENV COLOUR=red"], files
    )
    site.agent.write("requirements.txt", "inside==1.4\n")
    site.agent.write(
        "job.py",
        "import os, signal, sys, inside\n"
        "print(sys.prefix, inside.VERSION, os.environ['ENTERED'], os.environ['COLOUR'], '/own' in sys.path)\n"
        "print(os.statvfs('/dev/shm').f_blocks * 4096 > 1 << 29, signal.getsignal(signal.SIGINT) != signal.SIG_IGN)\n",
    )
    done = site.agent("run", site.queue(arguments=["--network none"]), "--image", image, "job.py")
    assert done.stdout == "/opt/venv 1.4 yes red True\nTrue True\n"
    assert (
        stat.S_IMODE((site.agent.state / f"tasks/.agent/attempts/{site.last()['id']}/1/task.log").stat().st_mode)
        == 0o600
    )


@on("docker", "rootless")
def test_only_what_the_image_lacks_is_built_once_with_its_own_pip_settings(site, tmp_path):
    files = installed(build_wheel(tmp_path, "heavy", "1.4.0a0+abc"), "/usr/local/lib/python3.11/dist-packages")
    light = build_wheel(tmp_path, "light", "2.0", requires=["heavy>=1.4.0"])
    files |= {f"/private/{light.name}": light.read_bytes(), "/etc/pip.conf": b"[global]\nfind-links = /private\n"}
    image = site.engine.image("partial", files=files)
    site.agent.write("requirements.txt", "light\n")
    site.agent.write(
        "job.py", "import os, heavy, light\nprint(heavy.VERSION, os.access(light.__file__, os.W_OK), light.__file__)"
    )
    first, second = (site.agent("run", "--image", image, "job.py").stdout for _ in range(2))
    assert first == second and first.startswith("1.4.0a0+abc False ")
    assert site.last()["history"][0]["facts"]["environment_reused"]
    wait_for(lambda: not site.engine.containers() and not site.strangers(site.agent.state), "all to be the agent's")


@on()
def test_an_image_with_a_nameless_user_works_and_its_files_become_the_agents(site):
    image = site.engine.image("nameless", changes=["USER 12345"])
    build_wheel(site.agent.wheels, "toy", "2.0")
    site.agent.write("data/old.txt", "old")
    site.agent.write(
        "job.py",
        "import getpass, os, pathlib, tempfile, toy\n"
        "(pathlib.Path.home() / '.cache').mkdir()\n"
        "open('data/old.txt', 'a').write('er')\n"
        "folder = tempfile.mkdtemp(dir=os.environ['TASK_AGENT_OUTPUT_DIR'])\n"
        "os.write(os.open(folder + '/model', os.O_CREAT | os.O_WRONLY, 0o600), b'weights')\n"
        "print(os.getuid(), getpass.getuser(), toy.VERSION, file=open('/dev/stderr', 'w'))\n",
    )
    site.agent.write("untouched.txt", "")
    assert site.agent("run", "--image", image, "--package", "toy", "job.py").stdout == "12345 task 2.0\n"
    task = site.last()
    folder = site.agent.state / "tasks" / task["id"]
    assert site.strangers(folder) == []
    assert [path.read_text() for path in folder.glob("output/*/model")] == ["weights"]
    assert sorted(Path(path).name for path in task["outputs"]) == ["model", "old.txt"]
    site.agent("rm", task["id"])
    assert not folder.exists()


@on("docker")
def test_what_root_writes_in_place_or_in_a_cache_goes_to_the_folders_owner(site):
    site.agent.write("of-root.txt", "was here before")
    queue = site.queue(caches={"DATA": ""})
    site.agent(
        "run", queue, "--in-place", "--", "sh", "-ec", 'mkdir -m 700 runs "$DATA/set"; touch runs/a "$DATA/set/a"'
    )
    assert site.strangers(site.agent.state / "cache") == []
    assert (site.agent.project / "runs/a").stat().st_uid == site.uid
    assert "set" in site.agent("run", queue, "--", "sh", "-c", 'ls "$DATA"').stdout


@on("docker", "podman")
def test_arguments_reach_the_engine(site):
    data = site.agent.write("data: set/file", "mounted").parent
    arguments = [
        *("--env A=1", "--env=EMPTY= --env=dotted.name=x", "-e", "DB_PASS=CANARY123456", "--hostname box", "-it"),
        *("--mount", f"type=bind,src={data},dst=/data,readonly", "--tmpfs /scratch:rw,size=1m", "-v /anonymous"),
        *("--shm-size=100m", "--ulimit nofile=123:456 --ulimit nproc=4096", "--user 7:8", "--group-add 9", "--rm"),
        *("--cpus 0.5", "-m 200m", "--pids-limit 77", "--cap-drop ALL", "--security-opt no-new-privileges"),
        *("--device /dev/null:/dev/other", "--dns 10.9.8.7", "--add-host db:10.1.2.3", "-w /nowhere"),
        *("--label team=vision", "--read-only", "--memory-swap -1"),
    ]
    script = """
        echo "$A|${EMPTY-unset}|$DB_PASS|$(hostname)|$(cat /data/file)|$(ulimit -n)|$(id -u):$(id -G)"
        touch /data/new /new 2>&1 | grep -c Read-only; test -c /dev/other && test -d /anonymous && touch ~/ok
        df --output=size /scratch /dev/shm | xargs; getent hosts db | xargs; grep -c 10.9.8.7 /etc/resolv.conf
        grep -E 'CapBnd|NoNewPrivs' /proc/self/status | xargs
        tr '\\0' '\\n' </proc/$$/environ | grep dotted; cat ~/.tool/rc
    """
    queue = site.queue(arguments=arguments, files={"~/.tool/rc": str(site.agent.write("rc", "settings\n"))})
    task, name = waiting_task(site, queue, script=script)
    inspected = site.engine.inspect(name)
    release(site, task)
    assert site.agent.wait(task)["exit_code"] == 3
    assert site.agent.log(task).splitlines()[:-2] == [
        *("1||************|box|mounted|123|7:8 9", "2", "1K-blocks 1024 102400", "10.1.2.3 db", "1"),
        *("CapBnd: 0000000000000000 NoNewPrivs: 1", "dotted.name=x", "settings"),
    ]
    assert [inspected["HostConfig"][key] for key in ("CpuQuota", "Memory", "PidsLimit")] == [50_000, 200 << 20, 77]
    assert inspected["HostConfig"]["MemorySwap"] in (-1, 1 << 62)
    assert inspected["Config"]["Labels"]["team"] == "vision"
    assert site.engine("volume", "ls", "-q") == ""


@on("rootless")
def test_a_limit_that_would_be_dropped_is_an_error(site):
    done = site.agent("run", site.queue(arguments=["-m 200m"]), "--", "cat", "/sys/fs/cgroup/memory.max", code=None)
    if done.returncode == 0:  # cgroup v2, with the controller delegated
        assert done.stdout == f"{200 << 20}\n"
    else:
        assert "cannot enforce --memory" in done.stderr or "cgroup" in done.stderr
        assert site.last()["reason"] == "setup-failed"


@on("docker", "podman")
def test_running_out_of_memory_is_reported_as_such(site):
    queue = site.queue(arguments=["-m 64m", "--memory-swap 64m"])
    site.agent("run", queue, "--", "python", "-c", "b = b'x' * (1 << 29)", code=137)
    assert site.last()["reason"] == "out-of-memory"
    site.agent("run", queue, "--", "sh", "-c", "kill -KILL $$", code=137)
    assert site.last()["reason"] == "exit-code"


@on("docker", "rootless")
def test_a_container_gets_the_leased_gpus_and_no_others(site):
    image = site.engine.image("cuda", changes=["ENV NVIDIA_VISIBLE_DEVICES=all"])
    show = ["--image", image, "--", "sh", "-c", 'echo "$NVIDIA_VISIBLE_DEVICES|$CUDA_VISIBLE_DEVICES|$GPU_0|$GPU_1"']
    greedy = ["--gpus all", "-e NVIDIA_VISIBLE_DEVICES=all"]
    assert site.agent("run", site.queue(arguments=greedy), *show).stdout == "none|||\n"
    queue = site.queue('gpu_groups = ["1"]', arguments=greedy)
    assert site.agent("run", queue, *show).stdout == ("1|0||\n" if site.kind == "docker" else "1|0||given\n")
    if site.kind == "docker":
        task, name = waiting_task(site, queue)
        [request] = site.engine.inspect(name)["HostConfig"]["DeviceRequests"]
        release(site, task)
        assert (request["DeviceIDs"], request["Count"]) == (["1"], 0)


@on("podman")
def test_an_engine_that_cannot_pass_gpus_says_how_to_mend_that(site):
    assert (
        "nvidia-ctk cdi generate" in site.agent("run", site.queue('gpu_groups = ["0"]'), "--", "true", code=None).stderr
    )
    assert site.last()["reason"] == "setup-failed"


@on("docker")
def test_setup_scripts_run_once_and_their_exports_and_failures_count(site):
    script = "for n in 1 2; do\r\n  echo set $n # note\r\ndone\r\n"
    script += "export WORD=$(cat <<E\r\na b\r\nE\r\n)\r\ncd /\r\nexit 0\r\n"
    site.agent.write("job.py", "import os\nprint(os.environ['WORD'])\n")
    done = site.agent("run", site.queue(setup_script=script), "job.py")
    assert done.stdout == "set 1\nset 2\na b\n" and "set 1" not in done.stderr
    done = site.agent("run", site.queue(setup_script="echo before\nfalse\necho after"), "job.py", code=None)
    assert done.stdout == "before\n" and "setup script" in done.stderr
    assert site.last()["reason"] == "setup-failed"


@on("docker")
def test_a_setup_script_also_prepares_the_installation(site):
    wheel = build_wheel(site.agent.root / "hidden", "hidden", "3.0")
    queue = site.queue(
        arguments=[f"-v {wheel.parent}:/w:ro"],
        setup_script="printf '[global]\\nfind-links=/w' >/etc/pip.conf; export PIP_FIND_LINKS=/w",
    )
    site.agent.write("job.py", "import hidden\nprint(hidden.VERSION)")
    assert site.agent("run", queue, "--package", "hidden", "job.py").stdout == "3.0\n"


@on("docker")
def test_images_that_cannot_run_commands_in_the_usual_way(site):
    image = site.engine.image("tool", changes=['ENTRYPOINT ["python3", "-V"]'])
    done = site.agent("run", "--image", image, "--", "echo", "ran")
    assert done.stdout == "ran\n" and "entry point python3 is left out" in done.stderr
    image = site.engine.image(*BARE)
    assert site.agent("run", "--image", image, "--", "sh", "-c", "echo ran; exit 4", code=4).stdout == "ran\n"
    image = site.engine.image("no-shell", "rm /bin/sh")
    assert "needs /bin/sh" in site.agent("run", "--image", image, "--", "true", code=None).stderr


@on("docker", "podman")
def test_an_entry_point_may_be_relative_leave_its_arguments_unquoted_and_change_the_user(site):
    script = b"#!/bin/sh\nexport ENTERED=yes\nexec setpriv --reuid=77 --regid=77 --clear-groups $@\n"
    image = site.engine.image(
        "casual", changes=["WORKDIR /app", 'ENTRYPOINT ["./enter"]'], files={"/app/enter": script}
    )
    site.agent.write(
        "job.py",
        "import os, sys\nfor folder in '.', '~', '$TASK_AGENT_OUTPUT_DIR':\n"
        "    open(os.path.expandvars(os.path.expanduser(folder)) + '/result', 'w')\n"
        "print(os.getenv('ENTERED'), os.getuid(), sys.argv[1:])",
    )
    assert site.agent("run", "--image", image, "job.py", "a b").stdout == "yes 77 ['a b']\n"
    task = site.last()["id"]
    assert site.strangers(site.agent.state / "tasks" / task) == []
    site.agent("build", "--id", task, f"--{site.kind}", "--target", "casual")
    assert site.engine("run", "--rm", "--network=none", "-eHOME=/tmp", "casual") == "yes 77 ['a b']"


@on("docker")
def test_tasks_that_start_together_on_a_new_image_share_one_look_at_it(site):
    image, began = site.engine.image("new", changes=["ENV NEW=1"]), time.time()
    tasks = site.agent.submit(site.queue("slots = 3"), "--image", image, "--sweep", "N=1,2,3", "--", "echo", "{N}")
    site.agent("wait", *tasks.split())
    events = ["events", f"--since={began}", f"--until={time.time()}", "--filter=event=create"]
    roles = [name.rpartition("-")[2] for name in site.engine(*events, "--format={{.Actor.Attributes.name}}").split()]
    assert [roles.count(role) for role in ("probe", "setup", "task")] == [1, 1, 3]


@on("docker")
def test_a_mounted_home_stays_the_home(site):
    home = site.agent.write("home/.netrc", "mine\n").parent
    os.chown(home, site.uid, site.uid)
    write = ["--", "sh", "-ec", "cat ~/.netrc; echo ~ | tee -a ~/homes"]
    site.agent("run", site.queue(arguments=[f"-v {home}:/h", "-e HOME=/h", f"--user {site.uid}"]), *write)
    site.agent("run", site.queue(arguments=[f"-v {home}:/root", "--read-only"]), *write)
    assert (home / "homes").read_text() == "/h\n/root\n"


@on("docker", "podman")
def test_ports_on_the_hosts_network_and_a_tasks_own_variable(site):
    queue = site.queue(arguments=["--network=host", "-p 8888:8888", "-e A=queue", "-e B=queue"])
    done = site.agent("run", queue, "--env", "A=task", "--", "sh", "-c", "echo $A $B")
    assert done.stdout == "task queue\n" and "--publish has no effect" in done.stderr


@on("docker")
def test_what_cannot_work_is_refused_before_any_container_is_made(site):
    assert "is no image name" in site.agent("run", "--image", '"base:1"', "--", "true", code=None).stderr
    queue = site.queue(arguments=["-v /no/such/data:/data"])
    assert "/no/such/data cannot be mounted" in site.agent("run", queue, "--", "true", code=None).stderr
    assert not Path("/no/such").exists()
    queue = site.queue(arguments=["--userns=keep-id"])
    assert "--userns=keep-id is not supported" in site.agent("run", queue, "--", "true", code=None).stderr
    queue = site.queue(pull="never", allow_images=["localhost/*"])
    assert "docker.allow_images" in site.agent("run", queue, "--image", "other", "--", "true", code=None).stderr
    assert (
        "is not on this machine" in site.agent("run", queue, "--image", "localhost/x", "--", "true", code=None).stderr
    )


@on("docker", "podman")
def test_pulling_with_a_login_from_the_usual_file(site):
    agent, engine = site.agent, site.engine
    with registry(engine) as address:
        image = f"{address}/team/private:1"
        login = {"auths": {address: {"auth": base64.b64encode(b"rig:CANARY-registry").decode()}}}
        (engine.root / "config.json").write_text(json.dumps(login))
        engine("tag", engine.image(*BARE), image)
        if site.kind == "docker":
            engine(f"--config={engine.root}", "push", image)
        else:
            engine("push", f"--authfile={engine.root}/config.json", image)
        engine("rmi", image)
        assert "login" in agent("run", "--image", image, "--", "true", code=None).stderr
        assert site.last()["reason"] == "image-pull-failed"

        file = agent.home / (".docker/config.json" if site.kind == "docker" else ".config/containers/auth.json")
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(login))
        assert "sha256" in agent("run", "--image", image, "--", "true").stderr
        assert "cannot be pulled" in agent("run", "--image", f"{address}/team/absent", "--", "true", code=None).stderr
    assert "pulling" not in agent("run", "--image", image, "--", "true").stderr
    assert (
        "cannot be pulled" in agent("run", site.queue(pull="always"), "--image", image, "--", "true", code=None).stderr
    )


@on()
def test_a_task_outlives_the_agent_and_an_engine_that_does_not_answer(site):
    agent = site.agent
    task, _ = waiting_task(site)
    agent.kill_all()
    site.engine.stop()
    try:
        agent("daemon", "--detached")
        wait_for(lambda: "does not answer" in agent("show", task).stdout, "the worker to miss the engine")
        assert agent.show(task)["state"] == "running"
    finally:
        site.engine.start()
    release(site, task)
    assert (agent.wait(task)["exit_code"], agent.log(task)) == (3, "begun\nended\n")


@on("docker", "podman")
def test_an_abort_reaches_every_process_and_waits_for_them(site):
    site.agent.write(
        "job.py",
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print('saved'), sys.exit()))\n"
        "print('begun')\ntime.sleep(600)\n",
    )
    task = site.agent.submit("--", "sh", "-c", "python job.py; echo unreachable")
    site.agent.wait_for_output(task, "begun")
    site.agent("abort", task)
    assert (site.agent.wait(task)["reason"], site.agent.log(task)) == ("aborted", "begun\nsaved\n")


@on("docker", "podman")
@pytest.mark.parametrize("action", [["stop"], ["kill"], ["rm", "-f"]], ids=lambda action: action[0])
def test_a_container_that_someone_else_ends_counts_as_interrupted(site, action):
    task, name = waiting_task(site)
    site.engine(*action, name)
    assert site.agent.wait(task)["reason"] == "interrupted"


@on("docker")
def test_a_build_dies_with_its_worker_and_is_made_again(site):
    agent, gate = site.agent, site.agent.project / "gate"
    gate.mkdir()
    agent.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "slow"\nbackend-path = ["."]\n')
    wheel = build_wheel(gate, "slow-one", "1.0")
    agent.write(
        "slow.py",
        "import os, shutil, time\n"
        "def build_wheel(folder, *args, **options):\n"
        "    open('/gate/builds', 'a').write('.')\n"
        "    while not os.path.exists('/gate/open'):\n"
        "        time.sleep(0.05)\n"
        f"    return os.path.basename(shutil.copy('/gate/{wheel.name}', folder))\n",
    )
    agent.write("requirements.txt", ".\n")
    task = agent.submit(site.queue(arguments=[f"-v {gate}:/gate"]), "--", "python", "-c", "import slow_one")
    wait_for((gate / "builds").exists, "the build to begin")
    agent.kill_all()
    wait_for(lambda: not site.engine("ps", "-q"), "the build to end")
    (gate / "open").touch()
    agent("daemon", "--detached")
    assert agent.wait(task)["state"] == "completed", agent("logs", task).stderr


@on("docker")
def test_the_ssh_agent_is_forwarded_only_on_request(site):
    agent, path = site.agent, site.agent.root / "ssh.sock"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        agent.kill_all()
        agent("daemon", "--detached", env={**agent.env, "SSH_AUTH_SOCK": str(path)})
        agent("run", "--", "sh", "-c", 'test -z "$SSH_AUTH_SOCK"')
        agent("run", site.queue(forward_ssh_agent=True), "--", "sh", "-c", 'test -S "$SSH_AUTH_SOCK"')


@on("docker")
def test_git_works_on_the_checkout_although_another_user_owns_it(site):
    git = [*site.agent.prefix, "git", "-C", site.agent.project, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for arguments in (["init", "-q"], ["commit", "-qm", "First", "--allow-empty"]):
        subprocess.run([*git, *arguments], check=True, env=site.agent.env)
    queue = site.queue(arguments=["-v /usr/bin/git:/usr/bin/git:ro"])
    assert site.agent("run", queue, "--", "git", "log", "--format=%s").stdout == "First\n"


@on("docker", "podman")
def test_a_port_is_published_from_a_named_network(site):
    site.engine("network", "create", "team")
    site.agent.write(
        "job.py",
        "import socket\nserver = socket.create_server(('', 80))\nprint('begun')\nprint(server.accept()[0].recv(5))",
    )
    task = site.agent.submit(site.queue(arguments=["--network team", "-p 127.0.0.1:8080:80"]), "job.py")
    site.agent.wait_for_output(task, "begun")
    assert list(site.engine.inspect(*site.engine.containers())["NetworkSettings"]["Networks"]) == ["team"]
    with entered(site.engine.namespace.path), socket.create_connection(("127.0.0.1", 8080)) as connection:
        connection.sendall(b"hello")
        site.agent.wait(task)
    assert site.agent.log(task) == "begun\nb'hello'\n"


@on("docker")
def test_an_image_without_python_is_given_one(site):
    """A local archive of conda-forge's Python stands in for uv's download."""
    prefix, downloads = conda_tools("python3.7", "python=3.7"), site.agent.project / "downloads"
    downloads.mkdir()
    parts = ["bin/python3.7", "bin/python3", "lib/python3.7", *(f"lib/{p.name}" for p in prefix.glob("lib/lib[zf]*"))]
    pack = ["tar", "cf", downloads / "python.tar", "-C", prefix, "--exclude=__pycache__", "--exclude=site-packages/*"]
    subprocess.run([*pack, "--transform=s,^,python/,S", *parts], check=True)
    download = {"name": "cpython", "arch": {"family": os.uname().machine}, "os": "linux", "libc": "gnu"}
    download |= {"major": 3, "minor": 7, "patch": 12, "url": "file:///downloads/python.tar"}
    (downloads / "list.json").write_text(json.dumps({"only": download}))
    queue = site.queue(arguments=[f"-v {downloads}:/downloads", "-e UV_PYTHON_DOWNLOADS_JSON_URL=/downloads/list.json"])
    site.fresh_project()
    site.agent.write("job.py", "import sys\nprint(sys.version[:3])")
    image = site.engine.image(*BARE)
    assert site.agent("run", queue, "--image", image, "--python", "3.7", "job.py").stdout == "3.7\n"


@on("docker")
def test_a_link_needs_the_queues_consent_where_users_share_the_daemon(site):
    agent, data = site.agent, site.agent.write("data/file", "linked").parent
    read = ["--link", "data", "--", "sh", "-c", "cat data/file; touch data/new 2>/dev/null || echo -only"]
    (agent.state / "run").chmod(0o770)
    try:
        assert "docker.allow_mounts" in agent("run", *read, code=None).stderr
        assert agent("run", site.queue(allow_mounts=[f"{data}:ro"]), *read).stdout == "linked-only\n"
    finally:
        (agent.state / "run").chmod(0o700)
    assert agent("run", *read).stdout == "linked"
    assert "own records" in agent("run", "--in-place", "--", "true", cwd=agent.root, code=None).stderr


@on("docker")
def test_the_engine_may_know_the_agents_folders_by_other_paths(site):
    (site.agent.root / "as-the-host").symlink_to(site.agent.root)
    queue = site.queue(host_paths={str(site.agent.root): f"{site.agent.root}/as-the-host"})
    build_wheel(site.agent.wheels, "elsewhere")
    task, name = waiting_task(site, queue, "--package", "elsewhere", script="python -c 'import elsewhere' || exit; ")
    sources = [mount["Source"] for mount in site.engine.inspect(name)["HostConfig"]["Mounts"]]
    release(site, task)
    assert all("/as-the-host/" in source for source in sources)


@on("docker")
def test_an_abort_ends_a_setup_container(site):
    task = site.agent.submit(site.queue(setup_script="echo stuck; sleep 600"), "--package", "toy", "--", "true")
    wait_for(lambda: "stuck" in site.agent("logs", task).stderr, "the script to begin")
    site.agent("abort", task)
    assert site.agent.wait(task)["reason"] == "aborted"


@on("podman")
def test_host_gateway_resolves_or_is_refused(site):
    queue = site.queue(arguments=["--add-host=machine:host-gateway"])
    done = site.agent("run", queue, "--", "getent", "hosts", "machine", code=None)
    assert done.returncode == 0 or "host.containers.internal" in done.stderr
