"""Install a plan into a base, and the repository's own packages into a layer."""

import hashlib
import os
import re
import shutil
from pathlib import Path
from urllib.parse import unquote

from .. import dists
from ..lines import name_of, path_of, without_login, without_options
from ..protocol import BaseManifest, Exports, InstallError, InstallOptions, Interpreter, Plan, say
from ..tools import InstallTools
from . import pytorch, venvs
from .frozen import check_paths, is_machine_specific, path_lines, without_met_pins
from .uv_or_pip import Installer, ListRefused

# What packages that are built without isolation import in their setup.py, besides PyTorch.
_BUILD_NEEDS = {"flash-attn": ["ninja", "packaging", "psutil"], "apex": ["ninja", "packaging"]}


class BaseBuilder:
    """Builds one base, and collects the ways in which it differs from what was asked for."""

    def __init__(self, root: "Path | None", python: Interpreter, options: InstallOptions, tools: InstallTools) -> None:
        """Prepare to build at `root`. With None, the packages go into the running interpreter's own folders."""
        self.root, self.python, self.options, self.tools = root, python, options, tools
        self.below = python.sites if options.on_own_packages else []
        self.substitutions: list[str] = []

    def build(self, plans: "list[Plan]") -> BaseManifest:
        """Install the first plan. If that is a frozen list which cannot be installed here, install the second.

        The manifest is saved in the base too, for the layers that go on top of it.
        """
        number = 0
        try:
            site = self._build(plans[0])
        except ListRefused as refusal:
            if len(plans) == 1 or not (plans[0].fall_back_always or is_machine_specific(refusal)):
                raise
            say("WARNING: the frozen list cannot be installed here; trying the task's original list")
            number, self.substitutions = 1, []
            site = self._build(plans[1])
            self.substitutions.append("the frozen list cannot be installed here, so the task's original list was used")
        packages = self._clean_up_and_freeze(plans[number], site)
        exports = venvs.exports_of(self.root, self.python, self.below) if self.root else Exports({}, {})
        manifest = BaseManifest(number, packages, self.substitutions, exports, empty=not dists.installed([site]))
        if self.root:
            manifest.save(self.root)
        return manifest

    def _clean_up_and_freeze(self, plan: Plan, site: Path) -> "list[str]":
        """Remove the packages that were dropped or belong in the layer, and return the lines of all the others."""
        frozen = {name: dist.frozen() for name, dist in dists.installed(self.below).items()}
        wheels = {_real_path(line) for line in plan.local if line not in plan.for_layer}
        folders = tuple(_real_path(line) + "/" for line in plan.for_layer)
        origins = {_real_path(url): origin for url, origin in plan.git_origins.items()}
        for name, dist in dists.installed([site]).items():
            path = _real_path(dist.origin().get("url", ""))
            frozen.pop(name, None)
            if path in origins:
                dist.record_git_origin(origins[path])
            if name in plan.dropped or (path not in wheels and (path + "/").startswith(folders)):
                dist.remove()
            elif path not in wheels:  # its line stands for it: an index may have another package of that name
                frozen[name] = dist.frozen()
        frozen.update(path_lines(plan, dists.installed([site, *self.below])))
        if self.root:
            for link in site.glob("*.egg-link"):  # how an old pip installs the repository's packages
                link.unlink()
                (site / "easy-install.pth").write_text("")
        return sorted(map(without_login, frozen.values()))

    def _build(self, plan: Plan) -> Path:
        """Install the plan, with a build of PyTorch that fits the GPU. Return the folder that holds the packages."""
        for line in plan.local:
            _check_hashes(line)
        installer = self._start_over()
        plan = self._keep_own_builds(check_paths(plan, installer.below), installer)
        self._install(pytorch.adapt(plan, installer, self.substitutions), installer)
        self._note_vendor_builds(plan, installer)
        torch = dists.installed([installer.site]).get("torch")
        if torch and pytorch.gpu_problem(torch, self.options):
            other = pytorch.adapt(plan, installer, self.substitutions, instead_of=torch)
            if other != plan:
                installer = self._start_over()
                self._install(other, installer)
                torch = dists.installed([installer.site]).get("torch")
        if not torch and "torch" in map(name_of, plan.lines):
            torch = installer.below.get("torch")
        problem = pytorch.gpu_problem(torch, self.options) if torch else None
        if problem and not self.options.allow_cpu_torch:
            raise InstallError(
                problem,
                "pin a version that has a build for this driver, point packages.torch_index at an index with one, "
                "or set packages.allow_cpu_torch = true for the queue",
            )
        if problem:
            say(problem)
        return installer.site

    def _start_over(self) -> Installer:
        """Make the root an empty virtual environment, and return its installer."""
        if self.root:
            self.root.mkdir(exist_ok=True)
            for child in self.root.iterdir():  # the root itself may be a mount
                if child.is_symlink() or child.is_file():
                    child.unlink()
                else:
                    shutil.rmtree(child)
            venvs.create(self.root, self.python, [*self.below, str(self.root / "lent")])
            venvs.provide_pip(self.root / "lent", self.tools.spare_pip)
        return Installer(self.root, self.python, self.options, self.tools)

    def _keep_own_builds(self, plan: Plan, installer: Installer) -> Plan:
        """Change each pin that the image's own build meets, as its 2.1.0a0+b5021ba does for 2.1.0+cu118."""
        lines = []
        for line in plan.lines:
            pin = re.match(r"[^=@;]+==([\d.]*\d)([^\s;,*]*)($|[\s;])", line)  # the release, and what follows it
            own = installer.below.get(name_of(line))
            if pin and own and "+" in pin.group(2) + own.version and own.version != pin.group(1) + pin.group(2):
                release = re.match(r"[\d.]*\d", own.version)
                if release and release.group() == pin.group(1) and not pytorch.gpu_problem(own, self.options):
                    self.substitutions.append(f"{line} is met by {own.version}, which is already there")
                    line = line[: pin.start(1)] + own.version + without_options(line[pin.end(2) :])
            lines.append(line)
        return plan._replace(lines=lines)

    def _note_vendor_builds(self, plan: Plan, installer: Installer) -> None:
        """Record each vendor's build that stood in for a release in a range, or in a package's dependency."""
        own = dists.installed([installer.site])
        needs = [dist.requires() for dist in own.values()]
        asked = {name_of(line) for lines in (plan.lines, *needs) for line in lines if re.match(r"[^;]*[<>=]", line)}
        for name in sorted(asked - set(own) - {name_of(line) for line in plan.lines if _is_pin(line)}):
            dist = installer.below.get(name)
            if dist and dist.version != dist.version_for_uv:
                self.substitutions.append(
                    f"{name} {dist.version}, which is already there, counts as {dist.version_for_uv}"
                )

    def _install(self, plan: Plan, installer: Installer) -> None:
        """Install the main list, then the replacements, the optional lines, and those that are built last."""
        worked = _install_with_fallbacks(plan, installer)
        # The later steps must not change the versions that are installed now.
        pinned = worked._replace(
            constraints=worked.constraints + [without_options(line) for line in plan.lines if _is_pin(line)]
        )
        own = dists.installed([installer.site])
        needed = {name_of(line) for dist in own.values() for line in dist.requires() if ";" not in line}
        instead = {line for name, line in plan.replaced.items() if name in needed}
        installer.install(pinned, sorted(instead - {*worked.lines, *worked.late}))
        left_out = [] if worked.optional else plan.optional
        for line in left_out:
            try:
                installer.install(pinned, [line])
            except ListRefused:
                self.substitutions.append(f"{line} is optional and cannot be installed here, so it was left out")
        present = {**installer.below, **own}
        against = " ".join(present[name].frozen() for name in ("torch", "tensorflow", "numpy") if name in present)
        for line in worked.late:
            variables = {**self.options.build_variables.get(name_of(line), {}), "TASK_AGENT_BUILT_AGAINST": against}
            installer.install(pinned, [line], {name_of(line): variables})


def _check_hashes(line: str) -> None:
    """Check a local file against the hashes on its line. The installers get it as an argument, without them."""
    if " --hash=" not in line:
        return
    allowed = re.findall(r" --hash=(md5|sha(?:1|224|256|384|512)):(\S+)", line.lower())
    digests = {name: hashlib.new(name) for name, _ in allowed}
    with open(path_of(line), "rb") as file:
        for chunk in iter(lambda: file.read(1 << 20), b""):
            for digest in digests.values():
                digest.update(chunk)
    if not any((name, digest.hexdigest()) in allowed for name, digest in digests.items()):
        hint = "restore the file, or correct the hash if the file was meant to change"
        raise ListRefused(f"{path_of(line)} does not have the hash that the list gives for it", hint)


def _install_with_fallbacks(plan: Plan, installer: Installer) -> Plan:
    """Install all that can be installed in one step, and return the plan that worked.

    After each refusal the plan is relaxed in the next way that applies, and tried again.
    """
    earlier = None
    while True:
        late = list(map(name_of, plan.late))
        needs = [need for name in late for need in ["setuptools", "wheel", *_BUILD_NEEDS.get(name, [])]]
        try:
            first = plan._replace(dropped=plan.dropped + list(filter(None, late)))
            installer.install(first, plan.lines + plan.optional + plan.local + needs)
            return plan
        except ListRefused as refusal:
            culprit = _needing_no_isolation(refusal, plan.lines + plan.local)
            if plan.optional:
                plan = plan._replace(optional=[])
            elif culprit and culprit in plan.local:  # it is built in the layer
                local = [line for line in plan.local if line != culprit]
                plan = plan._replace(local=local, lines=[*plan.lines, "setuptools", "wheel"])
            elif culprit and culprit not in plan.late:
                say(f"{culprit} imports other packages while it is built; building it after them")
                plan = plan._replace(lines=[line for line in plan.lines if line != culprit], late=[*plan.late, culprit])
            elif plan.hints:
                say("the repository's pins do not fit the task's list; going on without them")
                plan = plan._replace(hints=[])
            elif without_met_pins(plan, installer.below) != plan:
                plan = without_met_pins(plan, installer.below)
            elif not installer.fall_back_to_pip(plan, refusal):
                raise refusal from earlier
            earlier = refusal


def install_local(installer: Installer, plan: Plan, lines: "list[str]") -> None:
    """Install the repository's own packages, with those of their dependencies that the base lacks."""
    plan = plan._replace(hints=[])
    try:
        installer.install(plan, lines)
    except ListRefused as refusal:
        if not _needing_no_isolation(refusal, lines):
            if not installer.fall_back_to_pip(plan, refusal):
                raise
            installer.install(plan, lines)
        elif len(lines) > 1:
            for line in lines:
                install_local(installer, plan, [line])
        else:
            say(f"{lines[0]} imports other packages while it is built; building it without isolation")
            installer.install(plan, lines, {})


def _needing_no_isolation(refusal: ListRefused, lines: "list[str]") -> "str | None":
    """Return the line whose isolated build failed on an import, if that is why the list was refused."""
    if "No module named" not in refusal.output:
        return None
    failed = re.search(r"Failed to (?:download and )?build\s+`([^`]+)`", refusal.output)
    what = " ".join(failed.group(1).split()) if failed else ""
    url = what.rpartition(" @ ")[2]
    named = [line for line in lines if name_of(line) and name_of(line) == name_of(what)]
    named += [line for line in lines if url == line or _real_path(url) == _real_path(line) != ""]
    # It may be another package's dependency; and uv does not say which path or bare URL it was.
    others = [what] if _is_pin(what) else [line for line in lines if not name_of(line) and not line.startswith("--")]
    return next(iter(named + others), None)


def _real_path(text: str) -> str:
    """Return the real path that a local line or a file URL names. It is empty for anything else."""
    path = unquote(text[len("file://") :]) if text.startswith("file://") else path_of(text)
    return path and os.path.realpath(path)


def _is_pin(line: str) -> bool:
    return bool(re.match(r"[\w.-]+==", line))
