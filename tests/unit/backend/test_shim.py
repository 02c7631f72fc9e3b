import subprocess
import sys

from task_agent.backend.process import SHIM


def test_the_shim_imports_nothing_slow():
    """Every task waits for these imports. With no arguments, the shim fails once it has done them."""
    done = subprocess.run([sys.executable, "-I", "-S", "-X", "importtime", SHIM], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "wrapper.shim_main" in imported
    assert not imported & {"task_agent", "enum", "typing", "re", "contextlib", "pathlib", "json"}
