"""Real conda environments: Python from conda-forge, and everything else from a channel on the local disk."""

import dataclasses
import json
import os
import subprocess

import pytest
from msgspec.structs import replace

from task_agent.backend import InvalidSpec, PrepareFailed
from task_agent.backend.suite import Bench
from task_agent.model.attempt import Gpu
from task_agent.model.logs import Part
from task_agent.model.package_settings import PackageSettings
from task_agent.model.settings import QueueSettings
from task_agent.model.task import ContainerRequest, Provenance, Requirements
from task_agent.node.logs.secret_list import read_secrets
from task_agent.node.paths import Paths
from tests.rigs.conda import Channel
from tests.rigs.git import PASSWORD, USER, HttpServer
from tests.support.rigs import conda_tools, needs
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.xdist_group("conda")

SITE = "lib/python3.12/site-packages"
REPORT = """
import importlib.metadata, json, os, subprocess, sys
programs = subprocess.run("tool; extra", shell=True, capture_output=True, text=True).stdout.splitlines()
versions = {dist.name: dist.version for dist in reversed(list(importlib.metadata.distributions()))}
print(json.dumps({"python": "%d.%d" % sys.version_info[:2], "programs": programs, "env": dict(os.environ), **versions}))
"""


def distribution(name, version, files):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {f"{name}-{version}.dist-info/METADATA": metadata, f"{name}-{version}.dist-info/RECORD": "", **files}
    return {f"{SITE}/{path}": text for path, text in files.items()}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    needs("micromamba")
    folder = tmp_path_factory.mktemp("conda")
    build_wheel(folder / "wheels", "from-pip", requires=["shared"])
    build_wheel(folder / "wheels", "shared", "2.0")
    return folder


@pytest.fixture(scope="module")
def channel(shared):
    channel = Channel(shared / "channel")
    channel.add("tool", "1.0")
    channel.add("tool", "1.0.1")
    channel.add("extra")
    channel.add("shared", files=distribution("shared", "1.0", {"shared.py": ""}))
    channel.add("pytorch", "2.1.0", distribution("torch", "2.1.0", {"torch/version.py": "cuda = None\n"}))
    channel.add("activated", files={"etc/conda/activate.d/a.sh": 'echo hello; export FOUND="$CONDA_PREFIX/a b"\n'})
    return channel


@pytest.fixture
def run(tmp_path, shared, channel):
    """Runs one task with the backend alone, and returns what it reported."""
    paths = Paths(tmp_path / "config", tmp_path / "state", shared / "cache")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("CONDA", "MAMBA", "UV_"))}
    inherited |= {"HOME": str(tmp_path), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(shared / "wheels")}
    bench = Bench(QueueSettings(name="q", backend="conda", inherited=inherited), paths)

    def run(yml=None, script=REPORT, conda=None, gpus=(), image="", **requirements):
        options = {"channels": [channel.url, "conda-forge"], **(conda or {})}
        bench.queue = replace(bench.queue, sections={"conda": options})
        job = bench.job(script)
        requirements["conda"] = requirements.pop("conda_list", None)
        spec = replace(job.spec, requirements=Requirements(**requirements), container=ContainerRequest(image))
        run.job = job = dataclasses.replace(job, spec=spec, gpus=gpus)
        if yml is not None:
            (job.root / "environment.yml").write_text(yml)
        try:
            handle = bench.start(job)
        finally:
            run.log = log.read_text() if (log := job.folder.log(Part.SETUP)).exists() else ""
            print(run.log)
        assert bench.exit_code(handle) == 0, bench.log(handle)
        bench.backend().destroy(job.attempt)
        job.folder.private.rmdir()
        return json.loads(bench.log(handle) or "null")

    run.bench = bench
    yield run
    bench.close()


def test_a_project_with_an_environment_file(agent, shared, channel):
    agent.env |= {"TASK_AGENT_CACHE_DIR": str(shared / "cache"), "PIP_FIND_LINKS": str(shared / "wheels")}
    agent.queue("default", 'backend = conda\nconda { packages = ["extra", "tool=9"], arguments = ["-v"] }')
    text = f"""\ufeffname: mine
channels: [{channel.url}, nodefaults]
dependencies:
  - python=3.12  # not the agent's
  - tool ==1.0
  - shared
  - activated
  - pip:
      - -r more.txt
variables:
  RATE: 0.10
  EMPTY: ""
prefix: /somewhere/else
"""
    agent.write("environment.yml", text.replace("\n", "\r\n"))
    agent.write("more.txt", "from-pip")
    agent.write("src/train.py", REPORT)
    first, second = agent("run", "src/train.py"), agent("run", "src/train.py")
    report = json.loads(second.stdout)
    assert (report["python"], report["programs"]) == ("3.12", ["tool 1.0", "extra 1.0"])
    assert (report["from-pip"], report["shared"]) == ("1.0", "1.0")
    assert (report["env"]["RATE"], report["env"]["FOUND"]) == ("0.10", report["env"]["CONDA_PREFIX"] + "/a b")
    assert report["env"]["EMPTY"] == ""
    assert "Linking tool-1.0" in first.stderr
    assert "conda packages from environment.yml: reusing the environment" in second.stderr


def test_a_servers_conda_list_is_frozen_and_its_original_can_be_asked_for(agent, stand_in, shared, channel):
    agent.env |= {"TASK_AGENT_CACHE_DIR": str(shared / "cache"), "PIP_FIND_LINKS": str(shared / "wheels")}
    queue = f'backend = conda, conda.channels = ["{channel.url}", conda-forge]'
    stand_in.start(agent, queue)

    def run(lists):
        task = stand_in.wait(stand_in.submit(REPORT, {"binary": "python3.12", "requirements": lists}))
        assert task["status"] == "completed", stand_in.log(task["id"])
        return task["script"]["requirements"]

    frozen = run({"conda": "tool == 1.0\nshared\n", "pip": "from-pip"})
    assert (frozen["org_conda"], frozen["org_pip"]) == ("tool == 1.0\nshared\n", "from-pip")
    assert {"tool==1.0", "shared==1.0"} < set(frozen["conda"]) and "from-pip==1.0" in frozen["pip"]
    assert run(frozen) == frozen
    stand_in.serve(agent, f"{queue}, packages.source = original")
    agent("reload")
    assert run({"conda": ["absent==1"], "org_conda": frozen["org_conda"], "pip": "from-pip"}) == frozen
    edited = {"binary": "python3.12", "requirements": {**frozen, "conda": ["tool==9"]}}
    failed = stand_in.wait(stand_in.submit(REPORT, edited))
    assert (failed["status"], failed["script"]["requirements"]) == ("failed", edited["requirements"])


def test_clearmls_lists(run):
    conda = "# Python 3.12.1\ntool == 1.0\ntorch == 2.1.0+cpu\nshared == 1.0\nold; python_version < '3.10'\n"
    recorded = "tool == 1.0\ntorch == 2.1.0\nshared == 2.0\nfrom_pip == 1.0\n"
    report = run(python="3.12", conda_list=conda, recorded=recorded)
    assert (report["programs"], report["torch"]) == (["tool 1.0"], "2.1.0")
    assert (report["shared"], report["from-pip"]) == ("2.0", "1.0")
    assert {"tool==1.0", "pytorch==2.1.0"} < set(run.job.setup.facts.conda_packages)
    with pytest.raises(PrepareFailed, match="is a CPU build"):
        run(python="3.12", conda_list=conda, recorded=recorded, gpus=(Gpu("0"),))


def test_what_a_run_records_builds_the_same_again(run, channel):
    run("dependencies: [python=3.12, tool==1.0]")
    facts = run.job.setup.facts
    frozen = {"conda_list": "\n".join(facts.conda_packages), "recorded": "\n".join(facts.packages)}
    yml = f"{{channels: ['{channel.url}'], dependencies: [tool], variables: {{A: b}}}}"
    assert run(yml, conda={"channels": ["conda-forge"]}, python="3.12", **frozen)["env"]["A"] == "b"
    again = run.job.setup.facts
    assert (again.conda_packages, again.packages, again.substitutions) == (facts.conda_packages, facts.packages, ())


def test_a_list_that_was_frozen_elsewhere_gives_way_loudly(run):
    export = json.dumps({"dependencies": ["python=3.12", "tool=1.0=elsewhere_0", {"pip": ["shared==2.0"]}]})
    recorded = "# Conda Packages\npython==3.12\ntool==1.0\n# pip Packages\nshared==2.0\n"
    for reused in (False, True):
        report = run(conda_export=export, recorded=recorded)
        assert (report["programs"], report["shared"]) == (["tool 1.0"], "2.0")
        assert "exported conda environment cannot be installed here" in run.job.setup.facts.substitutions[0]
        assert ("cannot be installed here\n" not in run.log) == reused
    assert run(python="3.12", conda_list="shared == 2.0", recorded="shared == 2.0")["shared"] == "2.0"
    assert run.job.setup.facts.substitutions[0].endswith("its pip list was used")


def test_a_conda_list_gives_way_only_as_far_as_nothing_asked_for_is_lost(run):
    presumed = {"python": "3.12", "conda_original": "tool", "conda_provenance": Provenance.PRESUMED_FROZEN}
    assert run(conda_list="tool==1.0\nlibcxx-of-a-mac==1", **presumed)["programs"] == ["tool 1.0"]
    assert run.job.setup.facts.substitutions[0].endswith("the task's original conda list was used")
    with pytest.raises(PrepareFailed, match="cannot satisfy the conda packages"):
        run("dependencies: [tool]", conda_list="tool==9", recorded="shared", **presumed)


def test_failures_say_whose_they_are(run, tmp_path):
    with pytest.raises(PrepareFailed, match="cannot satisfy the conda packages"):
        run("dependencies: [tool=7]")
    assert "tool" in run.log
    with pytest.raises(PrepareFailed, match="cannot read a channel"):
        run(conda_list="tool", recorded="tool", conda={"channels": [f"file://{tmp_path}/gone"]})
    assert "WARNING" not in run.log
    with pytest.raises(PrepareFailed, match="cannot find /no/conda"):
        run("dependencies: [tool=7]", conda={"executable": "/no/conda"})


def test_a_channel_with_a_login(run, shared):
    with HttpServer(shared) as server:
        server.errors = [401] * 99
        channel = server.url.replace("://", f"://{USER}:{PASSWORD}@") + "/channel"
        with pytest.raises(PrepareFailed, match="cannot read a channel"):
            run("dependencies: [tool]", conda={"channels": [channel], "executable": recording_micromamba(shared)})
    assert server.accepted in {login for _, login, _ in server.requests}
    assert PASSWORD not in (shared / "argv").read_text()
    assert PASSWORD in read_secrets(run.job.folder)


def recording_micromamba(folder):
    script = folder / "recording"
    script.write_text(f'#!/bin/sh\necho "$@" >{folder}/argv\nexec micromamba "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize(
    ("yml", "message"),
    [
        ("dependencies: [--prefix=/tmp/x]", "'--prefix=/tmp/x' is not a conda package"),
        ("dependencies:\n\t- numpy", "environment.yml is not valid YAML"),
        ("dependencies: numpy", r"Expected `array.*dependencies"),
        ("numpy=2.1", "is not a conda environment"),
    ],
)
def test_a_bad_file_is_refused(run, yml, message):
    with pytest.raises(InvalidSpec, match=message):
        run(yml)


@pytest.mark.parametrize("private_view", ["auto", "never"])
def test_no_later_task_sees_what_one_changed(run, private_view):
    run.bench.queue = replace(run.bench.queue, packages=PackageSettings(private_view=private_view))
    script = "import os\npath = os.environ['CONDA_PREFIX'] + '/bin/tool'\nos.chmod(path, 0o755)\n"
    run("dependencies: [python=3.12, tool==1.0]", script + "open(path, 'a').write('echo changed')")
    assert run("dependencies: [python=3.12, tool==1.0]")["programs"] == ["tool 1.0"]
    if private_view == "never" or os.geteuid() == 0:
        assert run.job.setup.facts.environment_reused == (private_view == "auto")


def test_a_font_cache_is_no_change(run):
    script = "import os\nopen(os.environ['CONDA_PREFIX'] + '/var/cache/fontconfig/fonts.cache-9', 'w')"
    run("dependencies: [python=3.12, tool==1.0]", script)
    run("dependencies: [python=3.12, tool==1.0]")
    assert run.job.setup.facts.environment_reused


def test_a_damaged_package_cache_is_mended(run, shared):
    run("dependencies: [python=3.12, tool==1.0]")
    for path in shared.glob("cache/packages/conda/**/tool-1.0-0*"):
        (path / "bin/tool").unlink() if path.is_dir() else path.write_bytes(b"")
    assert run("dependencies: [python=3.12, tool<1.0.1]")["programs"] == ["tool 1.0"]


def test_a_file_that_changed_unnoticed_by_its_times_is_unpacked_again(run, shared):
    run("dependencies: [python=3.12, tool==1.0]")
    [tool] = shared.glob("cache/packages/conda/**/tool-1.0-0/bin/tool")
    status = tool.stat()
    tool.chmod(0o755)
    tool.write_text(tool.read_text().replace("1.0", "6.6"))
    os.utime(tool, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run("dependencies: [python=3.12, tool==1.0]")["programs"] == ["tool 1.0"]


def test_a_users_environment_is_used_and_never_changed(run, tmp_path, shared, channel):
    base = tmp_path / ".local/share/mamba/envs/mine"
    env = {**os.environ, "HOME": str(tmp_path), "CONDA_PKGS_DIRS": str(shared / "cache/packages/conda")}
    create = ["micromamba", "create", "-qy", "-p", base, "--override-channels", "-c", channel.url, "-c", "conda-forge"]
    subprocess.run([*create, "python=3.12", "tool==1.0", "shared"], check=True, env=env)

    def listing():
        return {
            path: path.lstat().st_mtime_ns for path in base.rglob("*") if not path.is_dir() and path.suffix != ".pyc"
        }

    before = listing()
    report = run("dependencies: [python=3.12, tool>=1, {pip: [from-pip]}]", conda={"base": "mine"})
    assert (report["env"]["CONDA_PREFIX"], report["shared"], report["from-pip"]) == (str(base), "1.0", "1.0")
    report = run("channels:\ndependencies:\n- extra\n-\n- pip:", conda={"image_as_base": True}, image=str(base))
    assert report["programs"] == ["tool 1.0", "extra 1.0"]
    assert listing() == before
    with pytest.raises(PrepareFailed, match="no conda environment 'other'"):
        run(conda={"base": "other"})


@pytest.mark.parametrize("program", ["mamba", "conda"])
def test_the_other_programs(run, program):
    executable = str(conda_tools("conda", "conda", "mamba") / "bin" / program)
    report = run("dependencies: [python=3.12, tool==1.0, extra]", conda={"executable": executable})
    assert report["programs"] == ["tool 1.0", "extra 1.0"]
    assert "building the environment" in run.log
    with pytest.raises(PrepareFailed, match="cannot satisfy the conda packages"):
        run("dependencies: [tool=7]", conda={"executable": executable})
