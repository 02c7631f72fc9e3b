import subprocess
import sys

from task_agent.clearml.in_task import launch
from tests.unit.clearml.source.test_documents import INJECTION


def test_the_sdks_injected_lines_move_below_future_imports(tmp_path):
    (tmp_path / "clearml.py").write_text("class Task:\n    init = lambda: print('attached')\n")
    source = '"""Doc."""\nfrom __future__ import (\n    annotations,\n)\n@print\nclass A: pass\n'
    (tmp_path / "a.py").write_text(INJECTION + "\n" + source)
    output = subprocess.check_output([sys.executable, launch.__file__, "a.py"], cwd=tmp_path, text=True)
    assert output == "attached\n<class '__main__.A'>\n"
