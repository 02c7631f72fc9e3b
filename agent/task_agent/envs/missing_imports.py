"""Advise the owner of a task that failed on a missing import."""

import re
import sys

from task_agent.model.task import TaskSpec

# Packages whose module has another name.
_PACKAGES = {
    "Bio": "biopython",
    "Crypto": "pycryptodome",
    "OpenGL": "pyopengl",
    "OpenSSL": "pyopenssl",
    "PIL": "pillow",
    "absl": "absl-py",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "gitpython",
    "google": "protobuf",
    "grpc": "grpcio",
    "hydra": "hydra-core",
    "imblearn": "imbalanced-learn",
    "jwt": "pyjwt",
    "mpl_toolkits": "matplotlib",
    "open_clip": "open-clip-torch",
    "pkg_resources": "setuptools<81",
    "pylab": "matplotlib",
    "pynvml": "nvidia-ml-py",
    "pywt": "pywavelets",
    "ruamel": "ruamel.yaml",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "skopt": "scikit-optimize",
    "umap": "umap-learn",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
}
_MISSING = re.compile(r"No module named '?([\w.]+)'?|Missing optional dependency '([\w.-]+)'")
_LAST_LINES = 8


def missing_import_advice(log_tail: str, spec: TaskSpec) -> str | None:
    """Return which package to install and where, if the end of the log shows a failed import."""
    found = _MISSING.findall("\n".join(log_tail.splitlines()[-_LAST_LINES:]))
    if not found:
        return None
    module = "".join(found[-1])
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top in ("distutils", "imp"):
        return f"this Python lacks the standard module {module}; ask for another version with --python"
    if top != module and module != "google.protobuf":  # else Python would have named the top one
        return f"{top} is there but has no module {module}; the task may need another version of it"
    package, asked = _PACKAGES.get(top, top.replace("_", "-")), spec.requirements
    if asked.file:
        where = f"add it to {asked.file}"
    elif asked.packages:
        where = f"add --package '{package}'"
        where += " (with --package, the project's own list counts only if --requirements names it)"
    elif asked.recorded and asked.recorded.strip():
        where = "add it to the task's installed packages"
    else:
        where = "add it to the project's requirements.txt, or to the list that the log names in its place"
    return f"the module {top} is missing; if it is not part of the task's code, install the package {package}: {where}"
