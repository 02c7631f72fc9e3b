"""`--docker` with the container keys of a clearml.conf, on real Docker."""

import pytest

from tests.rigs.sites import open_site

CONF = """
agent {
    extra_docker_arguments: ["--network=host", "-e A=$MINE"]
    extra_docker_shell_script: ["false", "export B=script"]
    git_pass: CANARY123456
}
environment { C: section }
files.key { path: "~/.tool/key", contents: written }
"""
SHOW = """import os
print(*map(os.environ.get, ["A", "B", "C", "D", "MINE"]), open(os.path.expanduser("~/.tool/key")).read())
print("CANARY" in open(os.environ["CLEARML_CONFIG_FILE"]).read() + str(os.environ))
raise SystemExit(4)
"""


@pytest.mark.xdist_group("containers")
def test_execute_and_daemon_in_containers():
    with open_site("docker") as site, site.server() as clearml:
        agent, image = site.agent, site.engine.base()
        clearml.write_config(agent.home / "clearml.conf", CONF)
        agent.env.update(DOCKER_HOST=site.engine.host, MINE="host")  # the running daemon has neither
        done = agent("execute", "--id", clearml.create(SHOW), "--cpu-only", "--docker", image, "-e", "D=flag", code=4)
        assert done.stdout == "host script section flag None written\nFalse\n"

        agent("daemon", "--queue", clearml.queue_name, "--cpu-only", "--docker", f"{image} -e D=quoted", "--detached")
        clearml.wait_for_output(clearml.submit(SHOW), "host script section quoted None written")
        clearml.wait_for_output(clearml.submit(SHOW, container={"image": image}), "host script section None None")
