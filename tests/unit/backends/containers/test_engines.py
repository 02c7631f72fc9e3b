"""The adapters, where no engine is needed."""

from task_agent.backend.loading import make_backend
from task_agent.model.attempt import Gpu
from task_agent.model.settings import QueueSettings
from task_agent.node.paths import Paths
from task_agent_backends.docker import _device_nodes


def test_docker_is_told_the_device_nodes_of_the_leased_gpus(tmp_path):
    for bus, (uuid, minor) in enumerate([("GPU-a", 1), ("GPU-b", 0)]):
        (folder := tmp_path / f"proc/driver/nvidia/gpus/{bus}").mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t\t NVIDIA H100\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n")
    (tmp_path / "dev").mkdir()
    for node in ("nvidiactl", "nvidia0", "nvidia1"):
        (tmp_path / "dev" / node).touch()
    assert _device_nodes([Gpu("0", "GPU-a")], tmp_path) == ["/dev/nvidiactl", "/dev/nvidia1"]


def test_an_engine_that_is_not_there_fails_its_check_with_a_fix(tmp_path):
    (paths := Paths(tmp_path, tmp_path, tmp_path)).create()
    for name in ("docker", "podman"):
        queue = QueueSettings(name="q", backend=name, sections={name: {"host": f"unix://{tmp_path}/absent.sock"}})
        [check] = make_backend(queue, paths).probe()
        assert not check.ok and f"systemctl enable --now {name}.socket" in check.fix
