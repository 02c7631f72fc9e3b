"""The Debian package, installed with apt under a real systemd."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from task_agent import __version__
from tests.rigs.engines import Docker
from tests.rigs.systemd import Machine
from tests.support.rigs import needs
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.xdist_group("package"), pytest.mark.timeout(600)]

PROJECT = Path(__file__).parents[2]
STATE = "/var/lib/task-agent"
# Runs until it is told to go on. Asked to stop, it saves and exits as if all were well.
PATIENT = """
import os, signal, sys, time
from pathlib import Path

output = Path(os.environ["TASK_AGENT_OUTPUT_DIR"])

def save(*_):
    time.sleep(0.5)
    (output / "checkpoint").write_text("saved")
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
print("attempt", os.environ["TASK_AGENT_ATTEMPT"], "pid", os.getpid())
while not (output / "go").exists() and not (output / "checkpoint").exists():
    time.sleep(0.05)
import decimal
print("finished in pid", os.getpid())
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The signed apt folder, and a later version of the package."""
    needs("dh", "apt-ftparchive", "gpg", "make")
    folder = tmp_path_factory.mktemp("dist")
    with tempfile.TemporaryDirectory() as keys:  # short, since it holds a socket
        run = {"check": True, "env": {**os.environ, "GNUPGHOME": keys}}
        try:
            subprocess.run(["gpg", "--batch", "--passphrase=", "--quick-generate-key", "tests", "ed25519"], **run)
            subprocess.run(["make", "-C", PROJECT, "apt-repo", f"DIST={folder}", "KEY=tests"], **run)
        finally:
            subprocess.run(["gpgconf", "--kill", "gpg-agent"], **run)
    later = f"""
        dpkg-deb --raw-extract task-agent_*.deb later
        sed -i 's/^Version: .*/Version: 99.0/' later/DEBIAN/control
        sed -i 's/"{__version__}"/"99.0"/' later/usr/lib/task-agent/lib/*/site-packages/task_agent/__init__.py
        dpkg-deb --build --root-owner-group -Znone later later.deb
        rm -r later
    """
    subprocess.run(["sh", "-ec", later], cwd=folder, check=True)
    folder.chmod(0o755)
    return folder


class Host(Machine):
    """Has the package. alice is in its group, and nobody else can read her home; bob is not in the group."""

    def install(self):
        self.write("/etc/apt/sources.list", "deb [signed-by=/dist/apt/task-agent.gpg] file:/dist/apt ./\n")
        self("apt-get update; apt-get install -y task-agent")
        self("useradd -m -K HOME_MODE=0700 -G task-agent alice; useradd -m bob")
        self("mkdir project", "alice")
        self.write("project/patient.py", PATIENT, "alice")

    def agent(self, arguments, code=0):
        return self(f"umask 077; cd project; task-agent {arguments}", "alice", code)

    def json(self, arguments):
        return json.loads(self.agent(f"{arguments} --json").stdout)

    def start_patient(self, options=""):
        task = self.agent(f"submit {options} patient.py").stdout.strip()
        wait_for(lambda: "attempt 1" in self.agent(f"logs {task}").stdout, f"task {task} to start")
        return task

    def finish(self, task):
        self(f"touch {STATE}/tasks/{task}/output/go")
        self.agent(f"wait {task}")
        return self.agent(f"logs {task}").stdout

    def unit(self, name):
        return self(f"systemctl show --value -p {name} task-agent").stdout.strip()

    def __exit__(self, *error):
        if self._init:
            print(self("journalctl -u 'task-agent*' -n 60", code=None).stdout)  # shown if the test failed
        super().__exit__(*error)


@pytest.fixture
def host(dist, tmp_path):
    with Host(tmp_path, {dist: "/dist"}) as host:
        host.install()
        yield host


def test_lintian_finds_no_error_and_no_warning(dist):
    needs("lintian")
    result = subprocess.run(
        ["lintian", "--fail-on=error,warning", *dist.glob("task-agent_*.deb")], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_a_member_runs_a_task_right_after_installing(host):
    assert (host.unit("ActiveState"), host.unit("UnitFileState")) == ("active", "enabled")
    script = "import getpass, os, tempfile\nos.write(tempfile.mkstemp('.pt', dir='.')[0], b'weights')\n"
    host.write("project/train.py", f"{script}print(getpass.getuser(), open('/proc/self/cgroup').read())", "alice")
    output = host.agent("run train.py").stdout
    assert output.startswith("task-agent ")
    assert "/task-agent.service/attempt-" in output
    assert host(f"cat {host.json('show 1')['workdir']}/*.pt", "alice").stdout == "weights"

    host("mkdir data", "alice")
    for option in ("--in-place", "--link /home/alice/data"):
        assert "/home/alice" in host.agent(f"submit {option} train.py", code=1).stderr
    assert len(host.json("ls")) == 1

    for command in ("run -- true", "status", "daemon", "daemon --detached", "doctor", "config check"):
        refused = host(f"task-agent {command}", "bob", code=1)
        assert "usermod -aG task-agent bob" in refused.stdout + refused.stderr, command
    assert host("ls -A | grep -v -e bash -e profile", "bob", code=1).stdout == ""
    host(f"ls {STATE}/tasks", "bob", code=2)

    host("echo 'metrics.port = 9464' >>/etc/task-agent/agent.conf; systemctl reload task-agent")
    wait_for(lambda: "ok    metrics" in host("task-agent doctor", code=None).stdout, "the metrics port")
    host("task-agent doctor")
    host.agent("doctor")
    host("task-agent run -- true; task-agent cache prune")
    assert host(f"find {STATE} -user root").stdout == ""

    completions = ". /usr/share/bash-completion/completions/task-agent; COMP_WORDS=(task-agent doc) COMP_CWORD=1"
    assert host(f"bash -c '{completions}; _task_agent_completion task-agent; echo $COMPREPLY'").stdout == "doctor\n"
    assert "task\\-agent doctor" in host("zcat /usr/share/man/man1/task-agent.1.gz").stdout
    host("/usr/lib/task-agent/bin/python -Bc 'import kubernetes.client, kubernetes.config, kubernetes.stream'")
    imports = host("/usr/lib/task-agent/bin/python -v /usr/bin/task-agent status", "alice").stderr
    assert "bytecode is stale" not in imports
    assert "main.cpython" in imports


def test_a_queue_file_is_dropped_in_and_its_backend_swapped(dist, tmp_path):
    # The engine runs outside the machine, so what it mounts must be there too. These are mount points at install.
    shared = {STATE: tmp_path / "state", "/usr/lib/task-agent": tmp_path / "bundle"}
    for folder in shared.values():
        folder.mkdir()
    binds = {dist: "/dist", **{outside: inside for inside, outside in shared.items()}}
    with Docker() as docker, Host(tmp_path, {**binds, docker.socket: "/run/docker.sock"}) as host:
        host("groupadd --system docker; chgrp docker /run/docker.sock")
        host.install()
        host.write("project/where.py", "import os; print(os.path.exists('/.dockerenv'), file=open('at', 'w'))", "alice")

        def configure(text, code=0):
            host.write("/etc/task-agent/queues.d/train.conf", text)
            host("systemctl reload task-agent", code=code)

        def in_a_container():
            task = host.agent("submit --queue train where.py").stdout.strip()
            host.agent(f"wait {task}")
            return host(f"cat {host.json(f'show {task}')['workdir']}/at", "alice").stdout == "True\n"

        configure("backend = venv")
        assert not in_a_container()
        configure("backend = dokcer", code=1)
        assert not in_a_container()

        section = {"image": docker.base(), "arguments": ["--network=host"], "host_paths": shared}
        configure(f"backend = docker\ndocker = {json.dumps(section, default=str)}")
        assert "usermod -aG docker task-agent" in host("task-agent doctor", code=1).stdout
        host("usermod -aG docker task-agent; systemctl restart task-agent; task-agent doctor")
        assert in_a_container()

        task = host.start_patient("--queue train")
        host("apt-get install -y /dist/later.deb")
        host.reboot()
        shown = host.json(f"show {task}")
        assert (shown["reason"], shown["attempts"]) == ("interrupted", 1)
        assert host(f"cat {shown['output_dir']}/checkpoint", "alice").stdout == "saved"


def test_tasks_outlive_restart_crash_hang_and_upgrade(host):
    task = host.start_patient()
    host("systemctl restart task-agent")

    host(f"kill -KILL {host.unit('MainPID')}")
    wait_for(lambda: (host.unit("NRestarts"), host.unit("ActiveState")) == ("1", "active"), "the restart")

    host("dpkg --unpack /dist/later.deb")
    assert host.unit("ActiveState") == "inactive"  # so it starts no task with half of its files replaced
    host("dpkg --configure task-agent")
    assert host.json("status")["version"] == "99.0"

    host("mkdir /run/systemd/system/task-agent.service.d")
    host.write("/run/systemd/system/task-agent.service.d/quick.conf", "[Service]\nWatchdogSec=10\nRestartSec=0\n")
    host("systemctl daemon-reload; systemctl restart task-agent")
    fed = host.unit("WatchdogTimestampMonotonic")
    wait_for(lambda: host.unit("WatchdogTimestampMonotonic") != fed, "the watchdog to be fed")
    assert "Watchdog timeout" not in host("journalctl -u task-agent").stdout
    hung = host.json("status")["dispatcher"]["pid"]
    host(f"kill -STOP {hung}")
    wait_for(lambda: "Watchdog timeout" in host("journalctl -u task-agent").stdout, "the watchdog")
    wait_for(lambda: host.unit("ActiveState") == "active", "the restart")
    assert host.json("status")["dispatcher"]["pid"] != hung

    started, finished = host.finish(task).splitlines()
    assert started.split()[-1] == finished.split()[-1]
    assert host.json(f"show {task}")["attempts"] == 1


def test_a_service_that_cannot_start_says_so_and_returns_once_its_file_is_mended(host):
    host.write("/etc/task-agent/queues.d/bad.conf", "slot = 2")
    host("systemctl restart task-agent", code=1)
    wait_for(lambda: "slot: unknown key" in host("journalctl -u task-agent").stdout, "the error in the journal")
    assert "fails to start" in host.agent("submit -- true", code=1).stderr
    assert "slots" in host("task-agent doctor", code=1).stdout
    host("rm /etc/task-agent/queues.d/bad.conf")
    wait_for(lambda: host.unit("ActiveState") == "active", "the next try")


def test_the_state_moves_to_a_new_disk(host):
    host.agent("run -- sh -c 'echo weights >model.pt'")
    host("task-agent drain --wait; systemctl stop task-agent; mkdir /mnt/new; mount -t tmpfs tmpfs /mnt/new")
    host(f"cp -a {STATE}/. /mnt/new; mount --bind /mnt/new {STATE}; systemctl start task-agent; task-agent resume")
    host.agent("run -- true")
    assert host(f"cat {STATE}/tasks/1/1/code/model.pt", "alice").stdout == "weights\n"

    host(f"systemctl stop task-agent; chown root: {STATE}; chmod 755 {STATE}")  # as after `mv` onto a fresh disk
    [check] = json.loads(host("task-agent doctor --json", code=1).stdout)
    host(f"{check['fix'].removeprefix('sudo ')}; systemctl start task-agent; task-agent doctor")


def test_in_an_image_without_systemd_root_starts_the_daemon_as_its_user(host):
    host("systemctl stop task-agent")
    script = "mount -t tmpfs tmpfs /run; task-agent daemon -d; task-agent run -- id -un; task-agent daemon --stop"
    assert host(f"unshare --mount sh -ec '{script}'").stdout == "task-agent\n"
    assert host(f"find {STATE} -user root").stdout == ""


def test_the_user_units_do_the_same_without_the_service(host):
    # In place of `uv tool install`, which needs a network.
    host("cp -a /usr/lib/task-agent /usr/share/doc/task-agent/examples/user-units /opt; apt-get purge -y task-agent")
    host("mkdir -p .local/bin .config/systemd/user; cp /opt/user-units/* .config/systemd/user", "alice")
    command = "#!/opt/task-agent/bin/python\nfrom task_agent.cli.main import main\nmain()\n"
    host.write(".local/bin/task-agent", command, "alice")
    host("chmod +x ~alice/.local/bin/task-agent; ln -s ~alice/.local/bin/task-agent /usr/bin")
    host("systemd-run --wait loginctl enable-linger alice; systemctl start user@$(id -u alice)")
    systemctl = "XDG_RUNTIME_DIR=/run/user/$(id -u) systemctl --user"
    host(f"{systemctl} enable --now task-agent", "alice")
    host(f"{systemctl} stop task-agent; XDG_RUNTIME_DIR=/run/user/$(id -u) task-agent submit -- true", "alice")
    host(f"{systemctl} is-active task-agent", "alice")
    task = host.start_patient()
    host(f"{systemctl} restart task-agent", "alice")
    assert host.json(f"show {task}")["state"] == "running"

    host.reboot()

    wait_for(lambda: host(f"{systemctl} is-active task-agent", "alice", None).returncode == 0, "the user's daemon")
    shown = host.json(f"show {task}")
    assert shown["reason"] == "interrupted"
    assert host(f"cat {shown['output_dir']}/checkpoint", "alice").stdout == "saved"


def test_a_reboot_interrupts_gracefully_and_the_queue_goes_on(host):
    host.write("/etc/task-agent/agent.conf", 'gpus.devices = ["0", "1"]')
    host.write("/etc/task-agent/queues.d/again.conf", 'gpu_groups = ["1"]\non_interrupt = requeue')
    host("systemctl reload task-agent")
    resumed, failed = host.start_patient("--queue again"), host.start_patient()
    queued = [host.agent("submit -- echo later").stdout.strip() for _ in range(2)]
    assert [host.json(f"show {task}")["state"] for task in queued] == ["queued", "queued"]
    workers = [worker["name"] for worker in host.json("status")["workers"]]

    host.reboot()

    host.agent(f"wait {resumed} {' '.join(queued)}")
    assert [worker["name"] for worker in host.json("status")["workers"]] == workers
    assert [attempt["reason"] for attempt in host.json(f"show {resumed}")["history"]] == ["interrupted", "success"]
    assert [host.json(f"show {task}")["attempts"] for task in queued] == [1, 1]
    shown = host.json(f"show {failed}")
    assert (shown["state"], shown["reason"], shown["exit_code"]) == ("failed", "interrupted", 0)
    assert host(f"cat {shown['output_dir']}/checkpoint", "alice").stdout == "saved"


def test_a_stopped_service_stays_stopped_and_its_tasks_still_get_their_grace(host):
    task = host.start_patient()
    queued = host.agent("submit -- true").stdout.strip()
    host("systemctl stop task-agent; apt-get install -y /dist/later.deb")
    assert host.unit("ActiveState") == "inactive"
    assert "systemctl start task-agent" in host.agent("submit -- true", code=1).stderr
    host.write("/etc/task-agent/queues.d/hub.conf", "environment.HF_TOKEN = ${HF_TOKEN}")
    host("umask 077; echo 'HF_TOKEN=\"abcd efgh\"' >/etc/task-agent/environment")
    failed = [line for line in host("task-agent doctor", code=1).stdout.splitlines() if line.startswith("FAIL")]
    assert failed == ["FAIL  daemon: not running"]

    host.reboot()

    host.agent(f"wait {queued}")
    assert host.json(f"show {task}")["reason"] == "interrupted"
    assert host(f"cat {STATE}/tasks/{task}/output/checkpoint").stdout == "saved"


def test_remove_keeps_everything_and_purge_keeps_outputs(host):
    host.write("/etc/task-agent/queues.d/mine.conf", "slots = 2")
    task = host.start_patient()
    queued = host.agent("submit -- true").stdout.strip()

    host("apt-get remove -y task-agent")
    assert host(f"cat {STATE}/tasks/{task}/output/checkpoint").stdout == "saved"
    assert host("find /proc -maxdepth 1 -user task-agent", code=None).stdout == ""
    host(f"test ! -e /usr/lib/task-agent; test -d {STATE}/cache; test -f /etc/task-agent/queues.d/mine.conf")

    host("apt-get install -y task-agent")
    host.agent(f"wait {queued}")
    assert host.json(f"show {task}")["reason"] == "interrupted"

    assert f"task outputs remain in {STATE}/tasks" in host("apt-get purge -y task-agent").stdout
    host(f"test ! -e /etc/task-agent; test ! -e {STATE}/cache; test -f {STATE}/tasks/{task}/output/checkpoint")
    assert host("find /etc/systemd /usr/lib/systemd -name 'task-agent*'").stdout == ""
