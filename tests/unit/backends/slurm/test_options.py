import pytest

from task_agent_backends.slurm.options import SlurmOptions


def test_sbatch_gets_each_setting():
    arguments = ("--qos long", "--comment=two words", "--exclusive", "--wait-all-nodes=1")
    options = SlurmOptions(time_s=5430, memory=3 << 29, gpu_type="a100", arguments=arguments)
    assert options.sbatch_arguments(2) == [
        *("--time=91:00", "--mem=1536M", "--gres=gpu:a100:2"),
        *("--qos", "long", "--comment=two words", "--exclusive", "--wait-all-nodes=1"),
    ]
    assert SlurmOptions(time_s="1-12:00:00").sbatch_arguments(0) == ["--time=1-12:00:00"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"time_s": 30}, "a minute or more"),
        ({"time_s": "soon"}, "a minute or more"),
        ({"arguments": "--qos long --array=1-4"}, "--array"),
        ({"arguments": ("-o log",)}, "-o"),
        ({"poll_s": 0}, "once a second"),
    ],
)
def test_wrong_settings_are_named(settings, words):
    with pytest.raises(ValueError, match=words):
        SlurmOptions(**settings)
