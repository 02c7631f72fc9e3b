"""What the backends of this package do beyond the contract."""

from msgspec.structs import replace

from task_agent.backend.suite import BackendContract


class ShippedBackendContract(BackendContract):
    def test_what_it_writes_beside_and_above_its_code_stays_whatever_the_name(self, bench):
        names = ["progress.json", "task.log", "backend/a", "private/a", "env/a", "../above"]
        script = (
            "import pathlib, sys\n"
            "for name in sys.argv[1:]:\n"
            "    path = pathlib.Path('../..', name)\n"
            "    path.parent.mkdir(exist_ok=True)\n"
            "    path.write_text('mine')\n"
        )
        handle = bench.start(job := bench.job(script, *names))
        assert (bench.exit_code(handle), bench.log(handle)) == (0, "")
        bench.backend().destroy(job.attempt)
        assert [(job.folder.workspace / name).read_text() for name in names] == ["mine"] * len(names)

    def test_what_it_leaves_running_is_named(self, bench):
        status = bench.end(bench.start(bench.job("import subprocess\nsubprocess.Popen(['sleep', '617'])")))
        assert (status.code, [command.strip() for command in status.killed]) == (0, ["sleep 617"])

    def test_nothing_is_named_if_it_leaves_nothing(self, bench):
        assert bench.end(bench.start(bench.job("print('done')"))).killed == ()


class ImageBackendContract(ShippedBackendContract):
    def test_container_arguments_outrank_the_queues_variables_and_yield_to_the_tasks(self, bench):
        names = ("OF_ARGUMENT", "OF_TASK", "TASK_AGENT_ATTEMPT")
        arguments = [f"-e {name}=argument" for name in (*names, "PYTHONPATH")]
        sections = {name: {**section, "arguments": arguments} for name, section in bench.queue.sections.items()}
        bench.queue = replace(bench.queue, environment=dict.fromkeys(names, "queue"), sections=sections)
        script = "import os, sys\nprint(*map(os.environ.get, sys.argv[1:]))"
        handle = bench.start(bench.job(script, *names, "PYTHONPATH", OF_TASK="task", PYTHONPATH="task"))
        assert (bench.exit_code(handle), bench.log(handle)) == (0, "argument task 1 task:argument\n")

    def test_hide_variables_covers_the_tasks_own(self, bench):
        sections = {name: {**section, "hide_variables": ["PLAIN"]} for name, section in bench.queue.sections.items()}
        bench.queue = replace(bench.queue, sections=sections)
        job = bench.job("", PLAIN="looks harmless")
        bench.backend().prepare(job)
        assert "looks harmless" in job.setup.known_secrets()
