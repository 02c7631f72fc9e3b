"""Choose the build of PyTorch that this worker's driver can run.

A flavour is PyTorch's name for a kind of build, such as cu121, rocm6.2 or cpu. The installer chooses the file.
"""

import re
from contextlib import suppress
from pathlib import Path

from ..dists import Distribution
from ..lines import name_of, without_options
from ..protocol import InstallOptions, NetworkError, Plan, say
from .uv_or_pip import Installer

FAMILY = ("torch", "torchvision", "torchaudio", "torchtext", "torchcsprng")
_PUBLIC_INDEX = "https://download.pytorch.org/whl/{flavour}"
_CUDA = (132, 130, 129, 128, 126, 124, 121, 118, 117, 116, 115, 113, 111, 110, 102, 101, 92)
_COMPANIONS = (*FAMILY, "triton", "pytorch-triton-rocm")
_RUNTIME = re.compile(
    r"nvidia-(cu(?!da-nvcc|tlass)|nccl|nv(jit|shmem|tx))|cuda-(toolkit|bindings)$|(pytorch-)?triton(-rocm)?$"
)
_LOCAL_VERSION = re.compile(r"(?<=\d)\+([\w.]+)")


def driver_cuda() -> "str | None":
    """Return the newest CUDA version that the driver runs, as "12.4", or None if there is no driver."""
    with suppress(ImportError, OSError):
        import ctypes

        version = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return f"{version.value // 1000}.{version.value % 1000 // 10}"
    return None


def flavours(options: InstallOptions) -> "list[str]":
    """Return the flavours that can run here, best first. A driver also runs later builds of its major version."""
    if not options.gpu:
        return ["cpu"]
    cuda, rocm = options.cuda_version or driver_cuda(), Path("/opt/rocm/.info/version")
    if cuda:
        own = int(cuda.replace(".", ""))
        older = sorted({own, *(known for known in _CUDA if known <= own)}, reverse=True)
        later = sorted(known for known in _CUDA if known > own and known // 10 == own // 10)
        return [f"cu{number}" for number in sorted(older + later, key=lambda number: -(number // 10))]
    if rocm.exists():
        major, minor = rocm.read_text().split(".")[:2]
        return [f"rocm{major}.{older}" for older in range(int(minor), -1, -1)]
    return []


def gpu_problem(torch: Distribution, options: InstallOptions) -> "str | None":
    """Return why this build of torch cannot use the worker's GPU, or None if it can."""
    path = torch.info.parent / "torch" / "version.py"
    if not options.gpu or not path.exists():
        return None
    built = dict(re.findall(r"^(cuda|hip|xpu)\b.*= *['\"](\d+)", path.read_text("utf-8"), re.MULTILINE))
    cuda = options.cuda_version or driver_cuda()
    if not built:
        return f"torch {torch.version} is a CPU build, and this worker has a GPU"
    if cuda and int(built.get("cuda", 0)) > int(cuda.partition(".")[0]):
        return f"torch {torch.version} is built for CUDA {built['cuda']}, and this driver runs CUDA {cuda} at most"
    return None


def adapt(
    plan: Plan, installer: Installer, substitutions: "list[str]", instead_of: "Distribution | None" = None
) -> Plan:
    """Return the plan with the same versions of PyTorch in this worker's flavour.

    `instead_of` is a build that was installed, and turned out not to fit the GPU.
    """
    asked = [line for line in plan.lines if name_of(line) in FAMILY and "@" not in line]
    indexes = installer.indexes(plan)
    if not installer.tools.uv or installer.options.torch_index == "none":
        return plan
    if instead_of:
        if not any(name_of(line) == "torch" for line in asked):
            asked.append("torch")
    elif indexes.torch:
        for index in indexes.torch:
            plan = _with_torch_pages(plan, installer, index)
        return plan
    elif not asked or (installer.below and installer.satisfied(asked)):
        return plan
    elif not _LOCAL_VERSION.search(" ".join(asked)) and (plan.complete or any(map(_is_runtime, plan.lines))):
        return plan  # it pins the main index's build, down to its CUDA libraries
    any_flavour = [_LOCAL_VERSION.sub("", without_options(line)) for line in asked]
    pinned = _LOCAL_VERSION.findall(" ".join(asked))[:1]
    usable = flavours(installer.options) or pinned
    usable.sort(key=lambda flavour: flavour not in pinned)
    chosen, versions = _from_torch_index(plan, installer, any_flavour, usable)
    if not versions:
        if not pinned and not instead_of:
            return plan
        versions = _from_configured(plan, installer, any_flavour, usable)
    if not versions:
        return plan
    say("PyTorch: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    same_flavour = pinned == _LOCAL_VERSION.findall(" ".join(versions.values()))[:1]
    if pinned and not same_flavour:
        substitutions.append(f"{asked[0]} is installed as {versions.get(name_of(asked[0]))}, this worker's flavour")
    kept = [line for line in chosen.lines if line not in asked and (same_flavour or not _is_runtime(line))]
    exact = [f"{name}=={version}" for name, version in versions.items() if f"{name}==" in " ".join(any_flavour)]
    # A ceiling for the rest, so that they can still be resolved together: above it, the main index's build would win.
    ceilings = [f"{name}<={_LOCAL_VERSION.sub('', version)}" for name, version in versions.items()]
    lines = [line for line in any_flavour if name_of(line) not in map(name_of, exact) or "*" in line]
    return chosen._replace(lines=kept + lines + exact, constraints=_for_any_flavour(plan) + ceilings)


def _from_torch_index(
    plan: Plan, installer: Installer, lines: "list[str]", usable: "list[str]"
) -> "tuple[Plan, dict[str, str]]":
    """Find the first usable flavour in which PyTorch's own index has all the lines.

    Return the plan with that index, and the versions by name. There are no versions if none was found.
    """
    template = installer.options.torch_index
    if template == "auto" and not installer.indexes(plan).public:
        return plan, {}
    try:
        for flavour in usable:
            index = (_PUBLIC_INDEX if template == "auto" else template).replace("{flavour}", flavour).rstrip("/")
            versions = {}
            for line in lines:
                offered = installer.offered(plan, [line], f"{index}/{name_of(line)}/")
                if offered is None:
                    break
                versions.update(offered)
            else:
                return _with_torch_pages(plan, installer, index), versions
    except NetworkError as failure:
        if template != "auto":
            raise
        say(f"{failure.message}; PyTorch comes from the configured indexes")
    return plan, {}


def _from_configured(plan: Plan, installer: Installer, lines: "list[str]", usable: "list[str]") -> "dict[str, str]":
    """Return the versions that the configured indexes have for the lines, in a usable flavour if possible."""
    newest = installer.offered(plan, lines) or {}
    for flavour in usable if newest else ():
        pins = [f"{name}=={_LOCAL_VERSION.sub('', version)}+{flavour}" for name, version in newest.items()]
        versions = installer.offered(plan, pins)
        if versions:
            return versions
    return newest


def _with_torch_pages(plan: Plan, installer: Installer, index: str) -> Plan:
    """Add the index's pages for PyTorch's own packages. Its copies of other packages are old."""
    pages = {name: f"{index.rstrip('/')}/{name}/" for name in _COMPANIONS}
    links = [f"--find-links {page}" for name, page in pages.items() if installer.offered(plan, [name], page)]
    return plan._replace(options=plan.options + links, constraints=_for_any_flavour(plan))


def _for_any_flavour(plan: Plan) -> "list[str]":
    """Return the plan's constraints, without the hashes that a lock file has for one flavour."""
    return [without_options(line) if name_of(line) in _COMPANIONS else line for line in plan.constraints]


def _is_runtime(line: str) -> bool:
    """Return whether the line names a library that belongs to one CUDA flavour."""
    return bool(_RUNTIME.match(name_of(line)))
