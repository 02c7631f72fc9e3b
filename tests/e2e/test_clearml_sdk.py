"""The real SDK, on the submitter's side and inside tasks. These run against a real server too."""

import json
import re
import subprocess
import textwrap

import pytest

from tests.rigs.clearml import SDK, isolated_server, sdk_tools, stock_agent, wheels
from tests.support.agent import Agent
from tests.support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("clearml-sdk")
NEEDS_SDK = {"requirements": {"pip": SDK}}
INIT = "import os, signal, sys, time\nfrom clearml import Task\n"
ATTACH = "task = Task.init('tests', 'ignored')\n"
WAIT = "print('ready')\nfor _ in range(10**5): time.sleep(0.1)\n"
SAVE = """\
def save(*_):
    time.sleep(1)
    task.upload_artifact('checkpoint', 'x', wait_on_upload=True)
    print('saved')
"""
CALLBACK = "task.register_abort_callback(save, callback_execution_timeout=600)\n"
NOTEBOOK = [
    "from __future__ import annotations\nimport os\n%env WORD=notebook",
    "%matplotlib inline\n%matplotlib widget\n%load_ext autoreload\n%autoreload 2",
    "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()",
    "%%time\nword = os.environ['WORD']",
    "display(word)\n!echo from a {word}",
]
# Each upload begins, and goes on only once SIGTERM has ended another of the task's processes.
HELD_UPLOADS = """\
import subprocess, threading
from clearml import OutputModel
from clearml.storage import helper
witness = subprocess.Popen(["sleep", "1000"], stdout=subprocess.PIPE)
Storage = getattr(helper, "_StorageHelper", helper.StorageHelper)
def held(*args, upload=Storage._do_upload, **kwargs):
    os.write(1, b"uploading\\n")
    os.read(witness.stdout.fileno(), 1)
    return upload(*args, **kwargs)
Storage._do_upload = held
open("model.pt", "w").write("weights")
"""


class Site:
    """A server, an agent that serves two of its queues, and a user's repository."""

    def __init__(self, clearml, agent):
        self.clearml, self.agent = clearml, agent
        agent.env["PIP_FIND_LINKS"] = str(wheels("sdk", SDK, "nbconvert", "ipython", "matplotlib"))
        self.project = clearml.call("projects.create", name=clearml.queue_name, description="")["id"]  # for models
        self.services = f"{clearml.queue_name}-services"
        services = f'clearml {{ queue = "{self.services}", create_queue = true, services = true }}'
        clearml.serve(agent, f"slots = 2, cpu_worker = services, {services}", name="services")
        clearml.start(agent, "slots = 8, stop_grace = 1h")
        # The user's own file. With its reporter in a subprocess, the SDK takes ten seconds to exit.
        clearml.write_config(agent.home / "clearml.conf", "sdk.development.report_use_subprocess = false")
        self.git("init", "-qb", "main")
        self.git("remote", "add", "origin", f"file://{agent.project}")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", "-C", self.agent.project, *identity, *arguments], check=True)

    def commit(self, name, source):
        self.agent.write(name, textwrap.dedent(source))
        self.git("add", name)
        self.git("commit", "-qm", name)

    def user(self, program, *arguments):
        """Runs one of the SDK's programs, and returns its output."""
        command = [*self.clearml.prefix, sdk_tools() / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=self.agent.project, env=self.agent.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def completed(self, task):
        wait_for(lambda: self.clearml.status(task) not in ("queued", "in_progress"), "its end", timeout_s=240)
        assert self.clearml.status(task) == "completed", self.clearml.log(task)
        return self.clearml.log(task)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with isolated_server() as clearml, Agent(tmp_path_factory.mktemp("sdk")) as agent:
        site = Site(clearml, agent)
        site.controller = start_pipeline(site)  # it mostly waits, so it runs beside the other tests
        yield site


def printed_id(output):
    """Not by lines: the SDK's threads print too."""
    return re.search(r"<([0-9a-f]{32})>", output)[1]


def test_execute_remotely_then_a_clone_with_edited_parameters(site):
    clearml = site.clearml
    site.commit("value.py", "VALUE = 1\n")
    site.commit(
        "train.py",
        f"""
        import argparse
        from clearml import OutputModel, Task
        from value import VALUE
        task = Task.init("tests", "remote", output_uri=True, reuse_last_task_id=False)
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float, default=0.1)
        args = parser.parse_args()
        print("<%s>" % task.id, flush=True)
        task.execute_remotely("{clearml.queue_name}")
        print("trained with", args.lr, VALUE)
        task.get_logger().report_scalar("loss", "train", args.lr, 1)
        task.upload_artifact("result", {{"lr": args.lr}})
        open("model.pt", "w").write("weights")
        OutputModel(task).update_weights("model.pt", auto_delete_file=False)
        """,
    )
    site.agent.write("value.py", "VALUE = 2\n")
    task = printed_id(site.user("python", "train.py", "--lr", "0.5"))
    site.git("checkout", "value.py")
    cloning = f"""
        from clearml import Task
        clone = Task.clone("{task}")
        clone.set_parameter("Args/lr", 0.9)
        Task.enqueue(clone, "{clearml.queue_name}")
        print("<%s>" % clone.id)
    """
    clone = printed_id(site.user("python", "-c", textwrap.dedent(cloning)))
    assert site.completed(task).count("trained with 0.5 2\n") == 1
    assert "trained with 0.9 2\n" in site.completed(clone)

    reading = f"""
        from clearml import Task
        task = Task.get_task("{clone}")
        print(task.artifacts["result"].get(), open(task.models["output"][0].get_local_copy()).read())
    """
    assert "{'lr': 0.9} weights" in site.user("python", "-c", textwrap.dedent(reading))
    scalars = clearml.call("events.get_task_events", task=clone, event_type="training_stats_scalar")["events"]
    assert [event["value"] for event in scalars if event["metric"] == "loss"] == [0.9]
    assert SDK in clearml.task(task)["script"]["requirements"]["pip"]


def test_clearml_task_an_oversized_diff_and_a_notebook(site):
    clearml = site.clearml
    site.commit(
        "plain.py",
        """\
        from __future__ import annotations
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--epochs", type=int, default=1)
        print("epochs", parser.parse_args().epochs)
        """,
    )
    command = f"--project tests --name cli --repo file://{site.agent.project} --branch main --script plain.py"
    output = site.user(
        "clearml-task", *f"{command} --args epochs=7 --packages {SDK}".split(), "--queue", clearml.queue_name
    )
    from_cli = output.partition("New task created id=")[2].split()[0]

    cell = {"cell_type": "code", "id": "a", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**cell, "id": str(number), "source": source} for number, source in enumerate(NOTEBOOK)]
    text = json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells})
    notebook = clearml.submit(text, {"entry_point": "analysis.ipynb", "requirements": {"pip": "matplotlib"}})

    site.commit("data.txt", "")
    remotely = f"print('<%s>' % task.id, flush=True)\ntask.execute_remotely('{clearml.queue_name}')\n"
    big = "task = Task.init('tests', 'big', reuse_last_task_id=False)\n"
    site.commit("big.py", INIT + big + remotely + "print('lines', len(open('data.txt').readlines()))\n")
    site.agent.write("data.txt", "0123456789\n" * 60_000)
    oversized = printed_id(site.user("python", "big.py"))
    site.git("checkout", "data.txt")
    assert clearml.task(oversized)["script"]["diff"].startswith("# WARNING")

    assert "epochs 7\n" in site.completed(from_cli)
    assert "from a notebook" in site.completed(notebook)
    assert "lines 60000\n" in site.completed(oversized)

    optimizing = f"""
        from clearml import Task
        from clearml.automation import DiscreteParameterRange, GridSearch, HyperParameterOptimizer
        Task.init("tests", "optimizer", Task.TaskTypes.optimizer, reuse_last_task_id=False)
        values = [DiscreteParameterRange("Args/lr", [1])]
        search = HyperParameterOptimizer("{oversized}", values, "loss", "train", optimizer_class=GridSearch)
        print("<%s>" % search.get_optimizer().create_job().task_id())
    """
    site.agent.write("optimize.py", textwrap.dedent(optimizing))
    trial = printed_id(site.user("python", "optimize.py"))
    assert clearml.task(trial)["parent"] != oversized
    assert "lines 60000\n" in site.completed(clearml.enqueue(trial))


def test_stopping_tasks_that_use_the_sdk(site):
    """The queue's grace is an hour, so none of these is ended by SIGKILL."""
    clearml = site.clearml
    handle = "signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit(0)))\n"
    sources = {
        "plain": ATTACH,
        "callback": ATTACH + SAVE + CALLBACK,
        "callback, aborted here": ATTACH + SAVE + CALLBACK + "if not os.fork(): time.sleep(1000)\n",
        "handler": ATTACH + SAVE + handle,
        "early handler": SAVE + handle + ATTACH,
    }
    tasks = {name: clearml.submit(INIT + source + WAIT, NEEDS_SDK, name=name) for name, source in sources.items()}
    for name, task in tasks.items():
        clearml.wait_for_output(task, "ready\n")
        # Task.init has made no status call, which would have erased this, and a request to stop just as well.
        assert clearml.task(task)["status_message"].startswith("on ")
        if name.endswith("here"):
            site.agent("abort", task)
        else:
            clearml.call("tasks.stop", task=task)
    for name, task in tasks.items():
        document, log = clearml.wait(task), clearml.log(task)
        assert (document["status"], site.agent.wait(task)["reason"]) == ("stopped", "aborted"), log
        assert "failed" not in log.splitlines()[-1]
        assert log.count("saved\n") == (name != "plain"), log
        assert bool(document["execution"]["artifacts"]) == (name != "plain")
    assert site.agent.show(tasks["plain"])["exit_code"] == 143


def test_an_abort_lets_uploads_finish(site):
    clearml = site.clearml
    sources = {
        "checkpoints": "save = lambda: OutputModel(task).update_weights('model.pt', auto_delete_file=False)\n"
        "save(); witness.wait(); save()\n",
        "blocking": "OutputModel(task).update_weights('model.pt', async_enable=False)\n",
        "thread": "threading.Thread(target=OutputModel(task).update_weights, args=['model.pt']).start()\n",
        "artifact": "task.upload_artifact('weights', 'model.pt')\n",
    }
    fields = {"project": site.project, "output_dest": clearml.config["api"]["files_server"]}
    tasks = [
        clearml.submit(INIT + HELD_UPLOADS + ATTACH + source + WAIT, NEEDS_SDK, name=name, **fields)
        for name, source in sources.items()
    ]
    for task in tasks:
        clearml.wait_for_output(task, "uploading\n")
        clearml.call("tasks.stop", task=task)
    for task in tasks:
        document = clearml.wait(task)
        models = clearml.call("models.get_all", task=[task], only_fields=["uri"])["models"]
        entries = [*models, *document["execution"]["artifacts"]]
        assert {clearml.download(entry["uri"]) for entry in entries} == {b"weights"}, clearml.log(task)
        assert (document["status"], site.agent.wait(task)["exit_code"]) == ("stopped", 143)


def test_a_script_that_sets_its_own_status_ends_by_itself(site, tmp_path):
    clearml, gate = site.clearml, tmp_path / "gate"
    rest = f"print('marked', task.status)\nwhile not os.path.exists('{gate}'): time.sleep(0.05)\nprint('ended')\n"
    rest += "os._exit(0)"  # the SDK would take ten seconds over its exit
    cases = {  # what the script does -> the status while it runs on, and at the end
        "task.close(); task.mark_failed(force=True)": ("failed", "failed"),  # as a pipeline controller
        "task.mark_stopped()": ("stopped", "stopped"),
        "task.mark_stopped(); task.publish()": ("stopped", "published"),
        "task.close(); task.mark_completed(status_message='converged'); task.publish()": ("in_progress", "published"),
        "OutputModel(task).update_weights(__file__); task.close(); task.mark_completed()": ("in_progress", "completed"),
    }
    start = INIT + "from clearml import OutputModel\n" + ATTACH
    tasks = [clearml.submit(f"{start}{source}\n{rest}", NEEDS_SDK, project=site.project) for source in cases]
    wait_for(lambda: all(clearml.log(task) for task in tasks))
    for task, (meanwhile, _) in zip(tasks, cases.values(), strict=True):
        site.agent.wait_for_output(task, "marked ")
        assert clearml.status(task) == meanwhile
    gate.touch()
    for task, (_, status) in zip(tasks, cases.values(), strict=True):
        wait_for(lambda: "ended\n" in clearml.log(task) and clearml.status(task) == status)  # noqa: B023
        wait_for(lambda: site.agent.show(task)["state"] == status.replace("published", "completed"))  # noqa: B023
    assert site.agent.show(tasks[0])["reason"] == "marked-failed"
    assert clearml.task(tasks[3])["status_message"].startswith("converged")
    assert "marked completed\n" in clearml.log(tasks[4])
    assert "INFO - No output storage destination defined" in clearml.log(tasks[4])


def test_an_abort_callback_leaves_forks_and_a_later_handler_as_they_were(site):
    source = """
        import multiprocessing
        def compute():
            busy.set()
            sum(range(10**15))  # no handler that is written in Python can interrupt this
        busy, stopping = multiprocessing.Event(), []
        (child := multiprocessing.get_context("fork").Process(target=compute)).start()
        busy.wait()
        time.sleep(0.2)
        child.terminate()
        child.join(30)
        print("the fork ended with", child.exitcode)
        child.kill()

        def handler(*args):  # as Lightning's
            stopping.append(True)
            if callable(previous):
                previous(*args)
        previous = signal.signal(signal.SIGTERM, handler)
        print("ready")
        while not stopping:
            time.sleep(0.1)
        time.sleep(3)
        import psutil
        print("the reporter is", *{"gone" if p.status() == "zombie" else "there" for p in psutil.Process().children()})
        print("finished the step")
    """
    callback = "task.register_abort_callback(lambda: print('called back'))\n"
    task = site.clearml.submit(INIT + ATTACH + callback + textwrap.dedent(source), NEEDS_SDK)
    site.clearml.wait_for_output(task, "ready\n")
    site.agent("abort", task)
    site.agent.wait(task)
    lines = site.agent.log(task).splitlines()
    assert {"the fork ended with -15", "called back", "the reporter is there", "finished the step"} <= {*lines}


def start_pipeline(site):
    clearml = site.clearml
    site.commit(
        "pipeline.py",
        f"""
        from clearml import PipelineController

        def double(value):
            print("doubled to", 2 * value)
            return 2 * value

        pipeline = PipelineController("pipeline", "tests", pool_frequency=0.01, packages=["{SDK}"])
        pipeline.set_default_execution_queue("{clearml.queue_name}")
        pipeline.add_function_step("one", double, {{"value": 3}}, ["value"], packages=["{SDK}"])
        pipeline.add_function_step("two", double, {{"value": "${{one.value}}"}}, ["value"], packages=["{SDK}"])
        print("<%s>" % pipeline.id, flush=True)
        pipeline.start("{site.services}")
        """,
    )
    return printed_id(site.user("python", "pipeline.py"))


def test_a_pipeline_controller_on_a_services_queue(site):
    clearml, controller = site.clearml, site.controller
    site.completed(controller)
    assert clearml.task(controller)["last_worker"].endswith(f":services:service:{controller}")
    steps = clearml.call("tasks.get_all", parent=controller, search_hidden=True, only_fields=["id", "name"])["tasks"]
    assert "doubled to 12\n" in site.completed(next(step["id"] for step in steps if step["name"] == "two"))


def test_clearml_agent_itself_works_against_the_stand_in(agent, clearml):
    config = clearml.write_config(agent.home / "clearml.conf", "agent.disable_agent_update_check = true")
    environment = {**agent.env, "CLEARML_CONFIG_FILE": str(config), "CLEARML_AGENT_QUEUE_POLL_FREQ_SEC": "0.25"}
    environment |= {"CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1", "TMPDIR": str(agent.home)}
    command = [*clearml.prefix, stock_agent(), "daemon", "--cpu-only", "--foreground", "--queue", clearml.queue_name]
    done, stopped = clearml.submit("print(6 * 7)"), clearml.submit("import time\nprint('x' * 9)\ntime.sleep(1000)")
    with subprocess.Popen(command, env=environment, cwd=agent.home):
        try:
            assert clearml.wait(done)["status_reason"] == "worker execution done"
            wait_for(lambda: "\n42\n" in f"\n{clearml.log(done)}")
            clearml.wait_for_output(stopped, "x" * 9)
            assert [worker["task"]["id"] for worker in clearml.workers().values()] == [stopped]
            assert clearml.call("tasks.stop", task=stopped)["fields"]["status_message"] == "stopping"
            assert clearml.wait(stopped)["status_reason"] == "task was stopped by tasks.stop"
        finally:
            agent.kill_all()
