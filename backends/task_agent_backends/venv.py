"""The `venv` backend: run tasks on this machine, each in a virtual environment of its own."""

import os
from pathlib import Path

import msgspec

from task_agent import envs
from task_agent.backend import Check, Job, Launch, PrepareFailed, ProcessBackend, Section


class VenvOptions(Section, frozen=True):
    """The `venv` section of a queue."""

    base: str = ""  # an environment's folder or interpreter, which is never changed
    build_script: str = ""  # shell text that may provide the environment instead


class _ScriptOutput(msgspec.Struct):
    """What a build script writes to the file TASK_AGENT_BUILD_OUTPUT."""

    binary: str
    entry_point: str = ""
    working_dir: str = ""


class VenvBackend(ProcessBackend[VenvOptions]):
    Options = VenvOptions

    def probe(self, thorough: bool = False) -> list[Check]:
        python = self._base_python()
        if not python:
            return []
        exists = os.access(python, os.X_OK)
        detail = str(python) if exists else f"there is no interpreter at {python}"
        return [Check("venv.base", exists, detail, "" if exists else "correct venv.base in the queue's file")]

    def prepare(self, job: Job) -> Launch:
        launch = self._run_build_script(job) if self.options.build_script else None
        if launch:
            return launch
        if (job.root / "environment.yml").is_file() and not self.options.base and not envs.has_requirements(job):
            job.setup.say("environment.yml counts only on a queue with backend = conda")
        environment = envs.prepare(job, self._base_python())
        path = job.setup.environment.get("PATH", os.defpath)
        view = envs.private_view(job, environment.shared)
        return Launch(job.spec.command.argv(environment.python), environment.variables(path), view)

    def destroy(self, attempt: str) -> None:
        super().destroy(attempt)
        envs.release(self.context.paths, self.context.folder(attempt))

    def _base_python(self) -> Path | None:
        """Return the interpreter that `venv.base` names, which may be missing, or None if that is not set."""
        if not self.options.base:
            return None
        base = Path(self.options.base).expanduser()
        pythons = [base / "bin/python", base / "bin/python3"] if base.is_dir() else [base]
        return next(filter(Path.exists, pythons), pythons[0])

    def _run_build_script(self, job: Job) -> Launch | None:
        """Run `venv.build_script` and return the launch, or None if it leaves the environment to the agent."""
        command, output = job.spec.command, job.folder.private / "build.json"
        variables = {
            "TASK_AGENT_CODE_DIR": str(job.root),
            "TASK_AGENT_ENV_DIR": str(job.folder.layer),
            "TASK_AGENT_ENTRY_POINT": command.args[0],
            "TASK_AGENT_WORKING_DIR": str(job.cwd),
            "TASK_AGENT_BUILD_OUTPUT": str(output),
        }
        output.unlink(missing_ok=True)
        argv = ["/bin/sh", "-ec", self.options.build_script]
        code = job.setup.run(argv, cwd=job.root, env=job.setup.environment | variables, check=False).code
        if code:
            raise PrepareFailed(f"venv.build_script exited with code {code}; its output is above")
        try:
            result = msgspec.json.decode(output.read_bytes(), type=_ScriptOutput)
        except (FileNotFoundError, msgspec.DecodeError):
            job.setup.say("venv.build_script named no interpreter, so the environment is built as usual")
            return None
        job.setup.say(f"venv.build_script provides the environment: {result.binary}")
        command = msgspec.structs.replace(command, args=(result.entry_point or command.args[0], *command.args[1:]))
        enter = ["env", f"--chdir={job.root / result.working_dir}", "--"] if result.working_dir else []
        path = os.pathsep.join(filter(None, [os.path.dirname(result.binary), job.setup.environment.get("PATH")]))
        return Launch([*enter, *command.argv(result.binary)], {"PATH": path})
