"""Filling a base from a plan, and a layer from the repository."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from .. import dists
from ..protocol import (
    IN_BUNDLE,
    BaseManifest,
    Exports,
    InstallError,
    InstallOptions,
    Interpreter,
    Plan,
    bare,
    name_of,
    path_of,
    say,
)
from ..tools import InstallTools
from . import pytorch, venvs
from .frozen import is_foreign, path_lines, settle_paths, without_met_pins
from .uv_or_pip import Installer, ListRefused

# What packages that are built without isolation import in their setup.py, besides PyTorch.
_BUILD_NEEDS = {"flash-attn": ["ninja", "packaging", "psutil"], "apex": ["ninja", "packaging"]}


class BaseBuilder:
    def __init__(
        self,
        root: "Path | None",
        python: Interpreter,
        on_own_packages: bool,
        method: InstallOptions,
        tools: InstallTools,
    ) -> None:
        """With no `root`, it installs into the running interpreter's own folders."""
        self.root, self.python, self.on_own_packages = root, python, on_own_packages
        self.below = python.sites if on_own_packages else []
        self.method, self.tools = method, tools
        self.substitutions: list[str] = []

    def build(self, plans: "list[Plan]", origins: "dict[str, str]") -> BaseManifest:
        """A second plan is the original of a frozen first. `origins` tells where checked-out requirements came from."""
        number, self.substitutions = 0, []
        try:
            site = self._build(plans[0])
        except ListRefused as refusal:
            if len(plans) == 1 or not (plans[0].fall_back_always or is_foreign(refusal)):
                raise
            say("WARNING: the frozen list cannot be installed here; trying the task's original list")
            number, self.substitutions = 1, []
            site = self._build(plans[1])
            self.substitutions.append("the frozen list cannot be installed here, so the task's original list was used")
        frozen = {name: dist.frozen() for name, dist in dists.installed(self.below).items()}
        plan = plans[number]
        wheels = {_place(line) for line in plan.local if line not in plan.for_layer}
        folders = tuple(_place(line) + "/" for line in plan.for_layer)
        origins = {os.path.realpath(path): origin for path, origin in origins.items()}
        for name, dist in dists.installed([site]).items():
            place = _place(dist.origin().get("url", ""))
            frozen.pop(name, None)
            if place in origins:
                dist.came_from_git(origins[place])
            if name in plan.dropped or (place not in wheels and (place + "/").startswith(folders)):
                dist.remove()
            elif place not in wheels:  # its line stands for it: an index may have another package of that name
                frozen[name] = dist.frozen()
        frozen.update(path_lines(plan, dists.installed([site, *self.below])))
        for link in site.glob("*.egg-link") if self.root else ():  # how an old pip installs the repository's packages
            link.unlink()
            (site / "easy-install.pth").write_text("")
        exports = venvs.exports_of(self.root, self.python, self.on_own_packages) if self.root else Exports({}, {})
        packages = sorted(map(dists.without_login, frozen.values()))
        return BaseManifest(number, packages, self.substitutions, exports, empty=not dists.installed([site]))

    def _build(self, plan: Plan) -> Path:
        """Returns the folder that holds the packages."""
        for line in plan.local:
            _check_hashes(line)
        installer = self._begin()
        plan = self._keep_own_builds(settle_paths(plan, installer.below), installer)
        self._install(pytorch.adapt(plan, installer, self.substitutions), installer)
        self._note_vendor_builds(plan, installer)
        torch = dists.installed([installer.site]).get("torch")
        if torch and pytorch.unfit(torch, self.method):
            other = pytorch.adapt(plan, installer, self.substitutions, instead_of=torch)
            if other != plan:
                installer = self._begin()
                self._install(other, installer)
                torch = dists.installed([installer.site]).get("torch")
        if not torch and "torch" in map(name_of, plan.lines):
            torch = installer.below.get("torch")
        problem = torch and pytorch.unfit(torch, self.method)
        if problem and not self.method.allow_cpu_torch:
            raise InstallError(
                problem,
                "pin a version that has a build for this driver, point packages.torch_index at an index with one, "
                "or set packages.allow_cpu_torch = true for the queue",
            )
        if problem:
            say(problem)
        return installer.site

    def _begin(self) -> Installer:
        if self.root:
            self.root.mkdir(exist_ok=True)
            for child in self.root.iterdir():  # the root itself may be a mount
                child.unlink() if child.is_symlink() or child.is_file() else shutil.rmtree(child)
            venvs.create(self.root, self.python, [*self.below, str(self.root / "lent")])
            venvs.lend_pip(self.root / "lent", self.tools.spare_pip)
        return Installer(self.root, self.python, self.below, self.method, self.tools)

    def _keep_own_builds(self, plan: Plan, installer: Installer) -> Plan:
        """An image's own build of a pinned version stands for it, as 2.1.0a0+b5021ba does for 2.1.0+cu118."""
        lines = []
        for line in plan.lines:
            pin, own = re.match(r"[^=@;]+==([\d.]*\d)([^\s;,*]*)($|[\s;])", line), installer.below.get(name_of(line))
            if pin and own and "+" in pin.group(2) + own.version and own.version != pin.group(1) + pin.group(2):
                release = re.match(r"[\d.]*\d", own.version)
                if release and release.group() == pin.group(1) and not pytorch.unfit(own, self.method):
                    self.substitutions.append(f"{line} is met by {own.version}, which is already there")
                    line = line[: pin.start(1)] + own.version + bare(line[pin.end(2) :])
            lines.append(line)
        return plan._replace(lines=lines)

    def _note_vendor_builds(self, plan: Plan, installer: Installer) -> None:
        """Those that stand for a release in a range, or for another package's dependency."""
        own = dists.installed([installer.site])
        needs = [dist.requires() for dist in own.values()]
        asked = {name_of(line) for lines in (plan.lines, *needs) for line in lines if re.match(r"[^;]*[<>=]", line)}
        for name in sorted(asked - set(own) - {name_of(line) for line in plan.lines if _is_pin(line)}):
            dist = installer.below.get(name)
            if dist and dist.version != dist.shown_version:
                self.substitutions.append(
                    f"{name} {dist.version}, which is already there, counts as {dist.shown_version}"
                )

    def _install(self, plan: Plan, installer: Installer) -> None:
        taken = _install_most(plan, installer)
        # What follows must not move what is there.
        pinned = taken._replace(constraints=taken.constraints + [bare(line) for line in plan.lines if _is_pin(line)])
        own = dists.installed([installer.site])
        needed = {name_of(line) for dist in own.values() for line in dist.requires() if ";" not in line}
        instead = {line for name, line in plan.replaced.items() if name in needed}
        installer.install(pinned, sorted(instead - {*taken.lines, *taken.late}))
        for line in [] if taken.optional else plan.optional:
            try:
                installer.install(pinned, [line])
            except ListRefused:
                self.substitutions.append(f"{line} is optional and cannot be installed here, so it was left out")
        present = {**installer.below, **own}
        against = " ".join(present[name].frozen() for name in ("torch", "tensorflow", "numpy") if name in present)
        for line in taken.late:
            variables = {**self.method.build_variables.get(name_of(line), {}), "TASK_AGENT_BUILT_AGAINST": against}
            installer.install(pinned, [line], {name_of(line): variables})


def _check_hashes(line: str) -> None:
    """The installers get a local file on their command line, where it can have none."""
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
        raise ListRefused(f"{path_of(line)} does not have the hash that the list gives for it", hint, "")


def _install_most(plan: Plan, installer: Installer) -> Plan:
    """All that can be installed at once. Each refusal gets the next remedy; the result is the plan that worked."""
    earlier = None
    while True:
        late = list(map(name_of, plan.late))
        needs = [need for name in late for need in ["setuptools", "wheel", *_BUILD_NEEDS.get(name, [])]]
        try:
            first = plan._replace(dropped=plan.dropped + list(filter(None, late)))
            installer.install(first, plan.lines + plan.optional + plan.local + needs)
            return plan
        except ListRefused as refusal:
            culprit = _needs_the_others(refusal, plan.lines + plan.local)
            if plan.optional:
                plan = plan._replace(optional=[])
            elif culprit in plan.local:  # it is built in the layer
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
    """Whatever they need and the base lacks comes with them."""
    plan = plan._replace(hints=[])
    try:
        installer.install(plan, lines)
    except ListRefused as refusal:
        if not _needs_the_others(refusal, lines):
            if not installer.fall_back_to_pip(plan, refusal):
                raise
            installer.install(plan, lines)
        elif len(lines) > 1:
            for line in lines:
                install_local(installer, plan, [line])
        else:
            say(f"{lines[0]} imports other packages while it is built; building it without isolation")
            installer.install(plan, lines, {})


def _needs_the_others(refusal: ListRefused, lines: "list[str]") -> str:
    """The line whose isolated build failed on an import, if that is what happened."""
    if "No module named" not in refusal.output:
        return ""
    failed = re.search(r"Failed to (?:download and )?build\s+`([^`]+)`", refusal.output)
    what = " ".join(failed.group(1).split()) if failed else ""
    url = what.rpartition(" @ ")[2]
    named = [line for line in lines if name_of(line) and name_of(line) == name_of(what)]
    named += [line for line in lines if url == line or _place(url) == _place(line) != ""]
    # It may be another package's dependency; and uv does not say which path or bare URL it was.
    others = [what] if _is_pin(what) else [line for line in lines if not name_of(line) and not line.startswith("--")]
    return next(iter(named + others), "")


def _place(text: str) -> str:
    """The real path of a local line or a file URL, else nothing. Installers differ in what they quote."""
    path = unquote(text[len("file://") :]) if text.startswith("file://") else path_of(text)
    return path and os.path.realpath(path)


def _is_pin(line: str) -> bool:
    return bool(re.match(r"[\w.-]+==", line))


def plans_of(orders: "dict[str, Any]", bundle: Path) -> "tuple[list[Plan], dict[str, str]]":
    """The plans and their origins, with the bundle's place filled in where they refer to files in it."""
    text = json.dumps(orders["plans"]).replace(IN_BUNDLE, bundle.as_uri())
    origins = {str(bundle / path): origin for path, origin in orders["origins"].items()}
    return [Plan(*plan) for plan in json.loads(text)], origins
