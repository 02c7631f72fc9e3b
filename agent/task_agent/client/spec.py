"""Building a task's spec from the submitter's options, folder and variables."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from task_agent.client.options import TaskOptions
from task_agent.client.project import relative_to_root
from task_agent.model.errors import InvalidSpec
from task_agent.model.secrets import mask_secrets, secrets_in
from task_agent.model.sweeps import placeholders
from task_agent.model.task import Command, ContainerRequest, InPlace, Repository, Requirements, TaskSpec

MAX_NAME_LENGTH = 200  # of a name that is made from the command


class SpecBuilder:
    """Has one method for each kind of code: repository, in place and snapshot. All of them raise InvalidSpec."""

    def __init__(self, options: TaskOptions, folder: Path, variables: Mapping[str, str]) -> None:
        self._options, self._folder, self._variables = options, folder, variables
        self._script = self._find_script()
        self.base = self._base_spec()  # all that does not depend on where the code is

    def for_repository(self, url: str) -> TaskSpec:
        """Return the spec of a task that checks out this repository."""
        if os.path.exists(self._path(url)):
            url = os.path.abspath(self._path(url))
        code = Repository(url, commit=self._options.commit or "", branch=self._options.branch or "")
        spec = replace(self.base, code=code, links=self._links(None, "."))
        return self._with_requirements(spec, None)

    def for_running_in_place(self, root: Path) -> TaskSpec:
        """Return the spec of a task that runs in the project's own folder."""
        spec = self._for_project(root)
        if spec.files:
            raise InvalidSpec(f"--requirements {self._options.requirements} is outside the project", "copy it in")
        return replace(spec, code=InPlace(str(root)), links={})

    def for_snapshot(self, root: Path) -> tuple[TaskSpec, list[str]]:
        """Return a spec that lacks only its snapshot, and the files that this must hold even if git ignores them.

        Paths that would lead back to the submitter's copy of the project are made relative.
        """
        spec, script = self._for_project(root), self._script
        if spec.requirements.activated:
            spec = replace(spec, python_path=_editable_folders(spec.requirements.activated, root))
        required = [spec.requirements.file] if spec.requirements.file and not spec.files else []
        if script and os.path.isfile(self._path(script)):
            relative = relative_to_root(root, self._path(script))
            if relative is None:
                raise InvalidSpec(f"{script} is outside the project, {root}", "cd to its folder, or use --in-place")
            required.append(relative)
            if os.path.isabs(script) or ".." in script:
                from_workdir = os.path.relpath(root / relative, self._folder)
                args = tuple(from_workdir if arg == script else arg for arg in spec.command.args)
                spec = replace(spec, command=Command(spec.command.kind, args))
        return spec, required

    def _for_project(self, root: Path) -> TaskSpec:
        script, sweep_keys = self._script, placeholders(tuple(self._options.sweep))
        if script and not sweep_keys.search(script) and not os.path.isfile(self._path(script)):
            raise InvalidSpec(f"there is no file {script} in {self._folder}", "check the name, or cd to the project")
        workdir = os.path.relpath(self._folder, root)
        spec = replace(self.base, workdir=workdir, links=self._links(root, workdir))
        return self._with_requirements(spec, root)

    def _path(self, given: str) -> str:
        return os.path.join(self._folder, given)

    def _find_script(self) -> str | None:
        """Return the project's file that the command runs, if it names one."""
        first = self._options.arguments[0]
        if self._options.module:
            return None
        if first.endswith((".py", ".sh")):
            return first
        if os.path.isabs(first) or not os.path.isfile(self._path(first)):
            return None
        search_path = os.pathsep.join(os.get_exec_path(self._variables))
        return first if "/" in first or not shutil.which(first, path=search_path) else None

    def _base_spec(self) -> TaskSpec:
        options, environment = self._options, self._environment()
        secrets = list(secrets_in((tuple(options.arguments), environment)))
        if options.name:
            name = mask_secrets(options.name, secrets)
        else:
            typed = ["-m", *options.arguments] if options.module else options.arguments
            name = mask_secrets(shlex.join(typed), secrets)[:MAX_NAME_LENGTH]
        activated = _activated_python(self._variables)
        return TaskSpec(
            name=name,
            command=self._command(),
            requirements=Requirements(options.python, tuple(options.packages), activated=activated),
            container=ContainerRequest(options.image or ""),
            environment=environment,
            gpus=options.gpus,
            timeout_s=options.timeout_s,
            retries=options.retries,
        )

    def _command(self) -> Command:
        first, *rest = self._options.arguments
        if self._options.module:
            return Command("python", ("-m", first, *rest))
        if self._script is None:
            return Command("program", (first, *rest))
        if first.startswith("-") or ("/" not in first and not first.endswith((".py", ".sh"))):
            first = f"./{first}"
        if first.endswith(".sh"):
            return Command("program", ("bash", first, *rest))
        if first.endswith(".py"):
            return Command("python", (first, *rest))
        if first.endswith(".ipynb"):
            hint = f"run it with: task-agent run --package papermill --package ipykernel -- papermill {first} out.ipynb"
            raise InvalidSpec(f"{self._script} is a notebook", hint)
        if not os.access(self._path(first), os.X_OK):
            hint = f"name its interpreter, as in: -- python {self._script}"
            raise InvalidSpec(f"{self._script} is not executable", hint)
        return Command("program", (first, *rest))

    def _environment(self) -> dict[str, str]:
        environment = {}
        for name, value in self._options.env.items():
            if not name or (value is None and name not in self._variables):
                hint = f"export it, or write --env {name or 'K'}=VALUE"
                raise InvalidSpec(f"--env {name}: you have no such variable", hint)
            environment[name] = self._variables[name] if value is None else value
        return environment

    def _links(self, root: Path | None, workdir: str) -> dict[str, str]:
        """Return each link's target by its path in the task's code. A task from a repository has no `root`.

        A path outside the project appears under its own name in the working folder.
        """
        links: dict[str, str] = {}
        for link in self._options.links:
            path = self._path(link)
            if not os.path.exists(path):
                raise InvalidSpec(f"--link {link}: there is no such file or folder", "check the name")
            in_workdir = os.path.join(workdir, os.path.basename(os.path.abspath(path)))
            name = os.path.normpath(relative_to_root(root or self._folder, path) or in_workdir)
            if name in (".", workdir):
                raise InvalidSpec(f"--link {link} is the project itself", "use --in-place")
            target, existing = os.path.realpath(path), links.get(name)
            if not existing and root and os.path.lexists(root / name):
                existing = os.path.realpath(root / name)
            hint = f"give it a name in the project (ln -s {target} NAME), and --link that"
            if existing and existing != target:
                raise InvalidSpec(f"--link {link} would take the place of {existing}", hint)
            if self._options.in_place and not existing:
                raise InvalidSpec("--in-place makes no links", hint)
            links[name] = target
        return links

    def _with_requirements(self, spec: TaskSpec, root: Path | None) -> TaskSpec:
        """Add the requirements file. One outside the project is sent in the spec.

        For a task from a repository, which has no `root`, a file that is not on this machine is the repository's.
        """
        file = self._options.requirements
        if not file:
            return spec
        path = Path(self._path(file))
        if not os.path.isfile(path):
            if root:
                raise InvalidSpec(f"--requirements {file}: there is no such file", "check the name")
        elif root and (relative := relative_to_root(root, path)):
            file = relative
        else:
            contents = path.read_bytes()
            if root:
                _refuse_includes(file, path.parent, contents)
            # Named by its contents: a follow-up's snapshot holds its parent's file, which would stand in for this one.
            file = f".task-agent-requirements-{hashlib.sha256(contents).hexdigest()[:8]}{path.suffix}"
            spec = replace(spec, files={file: contents})
        return replace(spec, requirements=replace(spec.requirements, file=file))


def _refuse_includes(file: str, folder: Path, contents: bytes) -> None:
    """Refuse a requirements file that includes its neighbours. Sent alone, it would include the task's files."""
    for name in re.findall(r"(?m)^\s*(?:-[rc]|--requirement|--constraint)[=\s]*([^/\s]\S*)", os.fsdecode(contents)):
        if os.path.isfile(folder / name):
            problem = f"--requirements {file} is outside the project, and includes {name}"
            raise InvalidSpec(problem, "copy both into the project")


def _activated_python(variables: Mapping[str, str]) -> str | None:
    """Return the interpreter of the activated virtual or conda environment. If both are, take the first on PATH."""
    prefixes = filter(None, map(variables.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    folders = [str(Path(prefix, "bin")) for prefix in prefixes if Path(prefix, "bin/python").exists()]
    on_path = [folder for folder in os.get_exec_path(variables) if folder in folders]
    return f"{(on_path or folders)[0]}/python" if folders else None


def _editable_folders(python: str, root: Path) -> tuple[str, ...]:
    """Return the project's folders that `pip install -e` put on this interpreter's path, relative to `root`."""
    found: list[Path] = []
    for packages in Path(python).parents[1].glob("lib/python*/site-packages"):
        for file in packages.glob("*.pth"):
            found += map(Path, file.read_text(errors="replace").splitlines())
        for file in packages.glob("__editable__*_finder.py"):
            mapping = re.search(r"^MAPPING\b.*", file.read_text(errors="replace"), re.MULTILINE)
            found += (Path(path).parent for path in re.findall(r"'[^'.]+': '([^']+)'", mapping[0] if mapping else ""))
    own = (path for path in found if path.is_relative_to(root) and "site-packages" not in path.parts)
    return tuple(dict.fromkeys(str(path.relative_to(root)) for path in own))
