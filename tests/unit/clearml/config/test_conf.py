"""clearml.conf and the CLEARML_* variables, as the settings of a queue file with `source = clearml`."""

import json
import os
import sys

import msgspec
import pytest

from task_agent.clearml.config.files import write_files
from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.config.server import Server
from task_agent.config.queues import make_queue
from task_agent.model.errors import InvalidConfig
from task_agent.model.git_settings import GitHost

API = """
api {
    # as the web UI prints it
    web_server: http://server.test:8080/
    api_server: http://server.test:8008/
    files_server: http://server.test:8081
    credentials {"access_key": "KEY", "secret_key": "FILE-SECRET"}
}
"""
# What clearml-agent's own wizard leaves in every file.
STOCK = """
agent.git_user=""
agent.git_pass=""
agent.package_manager.extra_index_url= [

]
agent {
    worker_id: ""
    force_git_ssh_protocol: false
    python_binary: ""
    package_manager: {
        type: pip,
        pip_version: ["<20.2 ; python_version < '3.10'"]
        system_site_packages: false,
        conda_channels: ["pytorch", "conda-forge", "defaults", ]
    },
    venvs_dir = ~/.clearml/venvs-builds
    venvs_cache: { max_entries: 10, path: ~/.clearml/venvs-cache },
    translate_ssh: true,
    custom_build_script: ""
    default_docker: { image: "nvidia/cuda:12.6.3", match_rules: [{image: "python:3.9", match: {}}] }
    snug { enabled: false, aggregator_url: null }
}
sdk {
    storage.cache { default_base_dir: "~/.clearml/cache", size.min_free_bytes = 10GB }
    google.storage { }
}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [
        name
        for name in os.environ
        if name.startswith(("CLEARML_", "TRAINS_", "AWS_", "AZURE_", "CUD", "TASK_AGENT_", "DOCKER_"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))

    def load(text="", keys=(), api=API, **variables):
        if api or text:
            (tmp_path / "clearml.conf").write_text(api + text)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return make_queue({"name": "q", "source": "clearml", **dict(keys)}, "q.conf")

    return load


def options(queue):
    return msgspec.convert(queue.sections["clearml"], ClearmlOptions)


def server(queue):
    return Server.of(options(queue).config)


def test_a_stock_file_changes_nothing_and_draws_no_warning(load, caplog):
    queue, plain = load(STOCK), make_queue({"name": "q"}, "q.conf")
    assert (queue.backend, queue.packages, queue.git) == (plain.backend, plain.packages, plain.git)
    assert server(queue)[:3] == ("http://server.test:8008", "http://server.test:8080", "http://server.test:8081")
    assert options(queue).config["sdk"]["storage"]["cache"]["size"]["min_free_bytes"] == "10GB"
    assert not caplog.text


def test_layers_from_trains_conf_up_to_named_variables(load, tmp_path):
    (tmp_path / "trains.conf").write_text("sdk.log { a: trains, b: trains }\napi.host: http://old.test")
    queue = load(
        "sdk.log { b: clearml, c: clearml }\nagent.worker_name: file",
        CLEARML_AGENT__SDK__LOG__C="[1, 2]",
        CLEARML_AGENT__AGENT__WORKER_NAME="by-key",
        TRAINS_WORKER_NAME="old-spelling",
        TRAINS_API_SECRET_KEY="loses",
        CLEARML_API_SECRET_KEY="wins",
    )
    assert options(queue).config["sdk"]["log"] == {"a": "trains", "b": "clearml", "c": [1, 2]}
    assert options(queue).worker_name == "old-spelling"
    assert (server(queue).api, server(queue).secret_key) == ("http://server.test:8008", "wins")


def test_variables_alone_are_enough(load):
    queue = load(api="", CLEARML_API_HOST="https://a.test", CLEARML_AUTH_TOKEN="t", CLEARML_API_HOST_VERIFY_CERT="0")
    assert (server(queue).api, server(queue).token, server(queue).verify) == ("https://a.test", "t", False)


def test_a_key_in_a_variable_keeps_what_hocon_would_cut(load):
    queue = load(CLEARML_AGENT__AGENT__GIT_PASS="a#b$c{", CLEARML_AGENT__AGENT__DEFAULT_PYTHON="3.10")
    assert (queue.git.hosts[0].password, queue.packages.python) == ("a#b$c{", "3.10")


def test_a_queues_own_file_outranks_the_daemons_variables_and_the_home_files(load, tmp_path):
    (tmp_path / "own.conf").write_text("api { host: http://own.test, credentials.access_key: OWN }")
    keys = {"clearml": {"config_file": "~/own.conf"}}
    queue = load("agent.worker_name: home", keys, CLEARML_API_HOST="http://other.test", CLEARML_API_SECRET_KEY="fills")
    assert (server(queue).api, server(queue).secret_key, options(queue).worker_name) == ("http://own.test", "fills", "")


def test_a_blank_in_a_queues_own_file_is_a_gap(load, tmp_path):
    (tmp_path / "own.conf").write_text(API + 'api.credentials.secret_key: ""\nsdk.aws.s3 { key: "", region: own }')
    variables = {"CLEARML_API_SECRET_KEY": "fills", "AWS_ACCESS_KEY_ID": "too", "AWS_DEFAULT_REGION": "other"}
    queue = load("", {"clearml": {"config_file": "~/own.conf"}}, **variables)
    assert server(queue).secret_key == "fills"
    assert options(queue).config["sdk"]["aws"]["s3"] == {"key": "too", "region": "own"}


def test_a_file_saved_on_windows_reads_the_same(load, tmp_path):
    clean = load(STOCK)
    (tmp_path / "clearml.conf").write_text(API + STOCK, encoding="utf-8-sig", newline="\r\n")
    assert load(api="") == clean


def test_storage_variables_reach_the_sdk_and_the_git_login_does_not(load):
    text = 'agent.git_pass: GIT-TOKEN\nsdk.azure.storage.containers: [{account_name: "first"}]'
    config = options(load(text, AWS_SECRET_ACCESS_KEY="s3", AZURE_STORAGE_ACCOUNT="a", AZURE_STORAGE_KEY="k")).config
    assert config["sdk"]["aws"]["s3"]["secret"] == "s3"
    assert config["sdk"]["azure"]["storage"]["containers"][1:] == [{"account_name": "a", "account_key": "k"}]
    assert "GIT-TOKEN" not in json.dumps(config)


def test_the_queue_file_outranks_the_task_agent_block_which_outranks_the_agent_keys(load):
    text = 'agent.default_python: "3.9"\ntask_agent { packages.python: "3.12", keep_outputs: 2d, retries: 1 }'
    queue = load(text, {"retries": 2})
    assert (queue.packages.python, queue.keep_outputs_s, queue.retries) == ("3.12", 2 * 86400, 2)


def test_the_environment_section_is_exported_and_steers_the_agent_too(load):
    text = "environment { A: 1, EMPTY: null, CLEARML_AGENT_FORCE_UV: 1 }"
    queue = load(text)
    assert queue.environment == {"A": "1", "EMPTY": "", "CLEARML_AGENT_FORCE_UV": "1"}
    assert queue.packages.source == "project"
    assert load(text, CLEARML_AGENT_ENABLE_ENV_CONFIG_SECTION="0").environment == {}


def test_files_are_written_private_and_a_bad_one_only_warns(load, tmp_path):
    (tmp_path / "kept").write_text("mine")
    text = """files {
        key { path: "~/deep/key", format: base64, target_format: bytes, contents: "AP8=" }
        bad { path: "~/kept/below", contents: x }
        data { path: "$HOME/d.json", target_format: json, contents { a: [1] }, mode: "0o644" }
        yaml { path: "~/d.yml", target_format: yaml, contents { a: é }, mode: 640 }
        kept { path: "~/kept", contents: theirs, overwrite: false }
    }"""
    (warning,) = write_files(options(load(text)).config)
    assert "files.bad" in warning
    found = {name: (tmp_path / name).read_bytes() for name in ("deep/key", "d.yml", "kept")}
    assert found == {"deep/key": b"\0\xff", "d.yml": "a: é\n".encode(), "kept": b"mine"}
    assert json.loads((tmp_path / "d.json").read_text()) == {"a": [1]}
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("deep/key", "d.json", "d.yml")]
    assert modes == [0o600, 0o644, 0o640]
    assert "files" not in options(load(text + "\nagent.apply_files: false")).config


def test_a_git_login_for_any_server_draws_a_warning(load, caplog):
    load('agent { git_pass: token, git_host: "git.test" }')
    assert not caplog.text
    load("agent.git_pass: token")
    assert "agent.git_host is not set" in caplog.text


def test_git_logins_keep_their_order_and_their_hosts(load):
    text = """agent {
        git_user: me, git_pass: 1234, force_git_ssh_port: 2222, git_use_azure_pat: true
        git.extra_credentials: [{username: other, password: p, host: "git.test/team"}]
    }"""
    assert load(text).git.hosts == (
        GitHost(host="git.test/team", user="other", password="p", scheme="basic-header", ssh_port=2222),
        GitHost(host="*", user="me", password="1234", scheme="basic-header", ssh_port=2222),
    )
    forced = load("agent.force_git_ssh_protocol: true", CLEARML_AGENT_GIT_HOST="git.test")
    assert forced.git.hosts == (GitHost(host="git.test", protocol="ssh"),)


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("extra_index_url: https://i.test/simple", "extra_index_urls", ("https://i.test/simple",)),
        ('extra_pip_install_flags: ["--trusted-host i.test"]', "pip_arguments", ("--trusted-host", "i.test")),
        ("system_site_packages: true", "system_packages", True),
        ("force_upgrade: true", "refresh_s", 0),
        ("force_repo_requirements_txt: true", "source", "repository"),
        ("force_original_requirements: true", "source", "original"),
        ("type: poetry", "source", "project"),
        ('type: uv, uv_sync_extra_args: ["--extra", "gpu", "--extra=viz", "--frozen"]', "extras", ("gpu", "viz")),
        ('type: poetry, poetry_install_extra_args: ["--with", "a,b", "-v"]', "groups", ("a", "b")),
        ("uv_unsafe_best_match: true", "index_strategy", "unsafe-best-match"),
        ("post_optional_packages: [late]", "optional", ("pygobject", "late")),
        ("priority_optional_packages: [early]", "optional", ("early",)),
        ("priority_optional_packages: []", "optional", ()),
        ("pytorch_resolve: none", "torch_index", "none"),
        ('extra_index_url_template: "https://m.test/cu{}/"', "torch_index", "https://m.test/{flavour}/"),
    ],
)
def test_package_manager_keys(load, text, key, expected):
    assert getattr(load(f"agent.package_manager {{ {text} }}").packages, key) == expected


@pytest.mark.parametrize(
    ("written", "version"),
    [("12.1", "12.1"), ("121", "12.1"), ("12.1.1", "12.1"), ("100", "10.0"), ("92", "9.2"), ("12", "12.0"), ("0", "")],
)
def test_cuda_versions(load, written, version):
    assert load(CUDA_VERSION=written).packages.cuda_version == version


def test_conda_as_the_manager_chooses_the_backend_unless_the_queue_does(load):
    text = "agent.package_manager { type: conda, conda_channels: [mine] }"
    assert (load(text).backend, load(text).sections["conda"]["channels"]) == ("conda", ["mine"])
    assert load(text, {"backend": "venv"}).backend == "venv"


def test_skip_variables_build_on_a_python_that_is_there(load):
    queue = load(CLEARML_AGENT_SKIP_PIP_VENV_INSTALL=sys.executable)
    assert (queue.sections["venv"]["base"], queue.packages.source) == (sys.executable, "auto")
    assert load(CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL="true").packages.source == "none"


def test_container_keys(load, tmp_path):
    text = """agent {
        python_binary: /host/python
        default_docker { image: "python:3.12", arguments: ["--network=host", "-e A=b"] }
        extra_docker_arguments: ["-v", "/my data:/data"]
        extra_docker_shell_script: ["apt-get install x", "dnf install x"]
        docker_force_pull: true
    }
    files.key { path: "~/.key", contents: k }"""
    queue = load(text, {"backend": "docker"}, CLEARML_AGENT_DOCKER_HOST_MOUNT="/outer:/inner")
    assert queue.packages.python == ""
    assert queue.sections["docker"] == {
        "image": "python:3.12",
        "image_arguments": ["--network=host", "-e", "A=b"],
        "arguments": ["-v", "/my data:/data"],
        "setup_script": "set +e\napt-get install x\ndnf install x\ntrue",
        "pull": "always",
        "host_paths": {"/inner": "/outer"},
        "files": {"~/.key": str(tmp_path / ".key")},
        "caches": {"CLEARML_CACHE_DIR": ""},
    }


@pytest.mark.parametrize(
    ("text", "variables", "named"),
    [
        ("", {"CLEARML_AGENT_EXEC_USER": "bob"}, "CLEARML_AGENT_EXEC_USER: this is not supported"),
        ("", {"CLEARML_CONFIG_FILE": "/absent.conf"}, "/absent.conf: No such file"),
        ("", {"CLEARML_API_HOST_VERIFY_CERT": "/absent.pem"}, "CLEARML_API_HOST_VERIFY_CERT: there is no file"),
        ("", {"CLEARML_API_HOST": "server.test:8008"}, "api.api_server"),
        ('api.credentials.secret_key: ""', {}, "api.credentials"),
        ("agent.enable_task_env: maybe", {}, "clearml.conf: agent.enable_task_env: expected true or false"),
        ("agent.package_manager.type: mamba", {}, "agent.package_manager.type"),
        ('agent.package_manager { type: uv, uv_sync_extra_args: ["--no-build"] }', {}, "--no-build is not supported"),
        ("agent.docker_args_allowed_port_range: [1, 2]", {}, "agent.docker_args_allowed_port_range"),
        ('agent.extra_docker_arguments: ["-e", "A=${CLEARML_TASK.id}"]', {}, "agent.extra_docker_arguments: templ"),
        ("agent.custom_build_script: /build.sh", {}, "agent.custom_build_script"),
        ('agent.uptime: ["9-17 WEEKDAYS"]', {}, "9-17 WEEKDAYS"),
        ("environment { WAIT: 5m }", {}, "environment.WAIT"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, text, variables, named):
    with pytest.raises(InvalidConfig, match=named):
        load(text, {"backend": "docker"}, **variables)


def test_container_keys_are_no_obstacle_without_containers(load):
    assert load("agent.docker_args_allowed_port_range: [1, 2]").backend == "venv"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("azure.storage { containers: [] }", "it belongs inside sdk { }, as sdk.azure.storage"),
        ("sdk { environment { A: 1, B: 2 } }", "it belongs at the top level, as environment"),
        ("agent.extra_index_url: []", "as agent.package_manager.extra_index_url"),
        ("agent.venvs_dir: /big/builds", "TASK_AGENT_STATE_DIR moves those files"),
        ("agent.git_usr: me", "did you mean agent.git_user?"),
    ],
)
def test_a_misplaced_key_draws_a_warning_that_says_where_it_belongs(load, caplog, text, advice):
    load(text)
    assert advice in caplog.text
