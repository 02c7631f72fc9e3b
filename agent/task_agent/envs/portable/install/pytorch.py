"""Choosing the PyTorch build that this worker's driver can run. The installer chooses the file."""

import re
from contextlib import suppress
from pathlib import Path

from ..dists import Distribution
from ..protocol import InstallOptions, NetworkError, Plan, bare, name_of, say
from .uv_or_pip import Installer

FAMILY = ("torch", "torchvision", "torchaudio", "torchtext", "torchcsprng")
_PUBLIC_INDEX = "https://download.pytorch.org/whl/{flavour}"
_CUDA = (132, 130, 129, 128, 126, 124, 121, 118, 117, 116, 115, 113, 111, 110, 102, 101, 92)
_COMPANIONS = (*FAMILY, "triton", "pytorch-triton-rocm")
_RUNTIME = re.compile(
    r"nvidia-(cu(?!da-nvcc|tlass)|nccl|nv(jit|shmem|tx))|cuda-(toolkit|bindings)$|(pytorch-)?triton(-rocm)?$"
)
_LOCAL = re.compile(r"(?<=\d)\+([\w.]+)")


def driver_cuda() -> str:
    """The newest CUDA that the driver runs, as "12.4"; empty with no driver."""
    with suppress(ImportError, OSError):
        import ctypes

        version = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return f"{version.value // 1000}.{version.value % 1000 // 10}"
    return ""


def flavours(method: InstallOptions) -> "list[str]":
    """Best first. A driver also runs later builds of its own major version."""
    if not method.gpu:
        return ["cpu"]
    cuda, rocm = method.cuda_version or driver_cuda(), Path("/opt/rocm/.info/version")
    if cuda:
        own = int(cuda.replace(".", ""))
        older = sorted({own, *(known for known in _CUDA if known <= own)}, reverse=True)
        later = sorted(known for known in _CUDA if known > own and known // 10 == own // 10)
        return [f"cu{number}" for number in sorted(older + later, key=lambda number: -(number // 10))]
    if rocm.exists():
        major, minor = rocm.read_text().split(".")[:2]
        return [f"rocm{major}.{older}" for older in range(int(minor), -1, -1)]
    return []


def unfit(torch: Distribution, method: InstallOptions) -> str:
    """Why this build would leave the worker's GPU idle, if it would."""
    path = torch.info.parent / "torch" / "version.py"
    if not method.gpu or not path.exists():
        return ""
    built = dict(re.findall(r"^(cuda|hip|xpu)\b.*= *['\"](\d+)", path.read_text("utf-8"), re.MULTILINE))
    cuda = method.cuda_version or driver_cuda()
    if not built:
        return f"torch {torch.version} is a CPU build, and this worker has a GPU"
    if cuda and int(built.get("cuda", 0)) > int(cuda.partition(".")[0]):
        return f"torch {torch.version} is built for CUDA {built['cuda']}, and this driver runs CUDA {cuda} at most"
    return ""


def adapt(
    plan: Plan, installer: Installer, substitutions: "list[str]", instead_of: "Distribution | None" = None
) -> Plan:
    """The plan with this worker's flavour of the same versions. `instead_of` is a build that turned out unfit."""
    asked = [line for line in plan.lines if name_of(line) in FAMILY and "@" not in line]
    indexes = installer.indexes(plan)
    if not installer.tools.uv or installer.method.torch_index == "none":
        return plan
    if instead_of:
        if not any(name_of(line) == "torch" for line in asked):
            asked.append("torch")
    elif indexes.torch:
        for index in indexes.torch:
            plan = _with_pages(plan, installer, index)
        return plan
    elif not asked or (installer.below and installer.satisfied(asked)):
        return plan
    elif not _LOCAL.search(" ".join(asked)) and (plan.complete or any(map(_is_runtime, plan.lines))):
        return plan  # it pins the main index's build, down to its CUDA libraries
    plain = [_LOCAL.sub("", bare(line)) for line in asked]
    pinned = _LOCAL.findall(" ".join(asked))[:1]
    usable = flavours(installer.method) or pinned
    usable.sort(key=lambda flavour: flavour not in pinned)
    chosen, versions = _from_torch_index(plan, installer, plain, usable)
    if not versions:
        if not pinned and not instead_of:
            return plan
        versions = _from_configured(plan, installer, plain, usable)
    if not versions:
        return plan
    say("PyTorch: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    same = pinned == _LOCAL.findall(" ".join(versions.values()))[:1]
    if pinned and not same:
        substitutions.append(f"{asked[0]} is installed as {versions.get(name_of(asked[0]))}, this worker's flavour")
    kept = [line for line in chosen.lines if line not in asked and (same or not _is_runtime(line))]
    exact = [f"{name}=={version}" for name, version in versions.items() if f"{name}==" in " ".join(plain)]
    # A ceiling for the rest, so that they can still be resolved together: above it, the main index's build would win.
    ceilings = [f"{name}<={_LOCAL.sub('', version)}" for name, version in versions.items()]
    lines = [line for line in plain if name_of(line) not in map(name_of, exact) or "*" in line]
    return chosen._replace(lines=kept + lines + exact, constraints=_for_any_flavour(plan) + ceilings)


def _from_torch_index(
    plan: Plan, installer: Installer, lines: "list[str]", usable: "list[str]"
) -> "tuple[Plan, dict[str, str]]":
    template = installer.method.torch_index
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
                return _with_pages(plan, installer, index), versions
    except NetworkError as failure:
        if template != "auto":
            raise
        say(f"{failure.message}; PyTorch comes from the configured indexes")
    return plan, {}


def _from_configured(plan: Plan, installer: Installer, lines: "list[str]", usable: "list[str]") -> "dict[str, str]":
    newest = installer.offered(plan, lines) or {}
    for flavour in usable if newest else ():
        pins = [f"{name}=={_LOCAL.sub('', version)}+{flavour}" for name, version in newest.items()]
        versions = installer.offered(plan, pins)
        if versions:
            return versions
    return newest


def _with_pages(plan: Plan, installer: Installer, index: str) -> Plan:
    """Only these packages come from PyTorch's index, whose copies of others are old."""
    pages = {name: f"{index.rstrip('/')}/{name}/" for name in _COMPANIONS}
    links = [f"--find-links {page}" for name, page in pages.items() if installer.offered(plan, [name], page)]
    return plan._replace(options=plan.options + links, constraints=_for_any_flavour(plan))


def _for_any_flavour(plan: Plan) -> "list[str]":
    """Its constraints, without the hashes that a lock has for one flavour."""
    return [bare(line) if name_of(line) in _COMPANIONS else line for line in plan.constraints]


def _is_runtime(line: str) -> bool:
    """Whether it pins a library that belongs to one CUDA flavour."""
    return bool(_RUNTIME.match(name_of(line)))
