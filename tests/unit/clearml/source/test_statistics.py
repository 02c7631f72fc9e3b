import subprocess

import pytest

from task_agent.clearml.source import statistics


def test_free_disk_space_is_what_df_says(tmp_path):
    used = subprocess.check_output(["df", "--output=pcent", tmp_path], text=True).split()[-1]
    free = statistics.LoadSampler().statistics((), str(tmp_path))["disk_free_home"]
    assert free == pytest.approx(100 - int(used.rstrip("%")), abs=2)
