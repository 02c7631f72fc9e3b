import ssl
import subprocess

import pytest

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.config.server import Server
from task_agent.clearml.source import api as client
from task_agent.clearml.source.api import ClearmlApi, InternalError, NotSent, Rejected, ServerError
from task_agent.clearml.source.queues import find_queue
from task_agent.model.errors import InvalidConfig
from tests.rigs.clearml import Clearml
from tests.rigs.clearml_endpoints import Refusal
from tests.rigs.clearml_server import StandIn
from tests.support.rigs import needs


def connect(clearml, **changes):
    return ClearmlApi(Server.of(clearml.config)._replace(**changes))


def test_an_expired_token_is_replaced_unnoticed(stand_in):
    api = connect(stand_in)
    api.call("server.info")
    stand_in.server.expire_tokens()
    assert api.call("server.info")["version"] == "2.3.0"
    assert stand_in.server.requests["auth.login"] == 2


def test_a_lone_token_is_renewed_while_it_is_valid(stand_in, monkeypatch):
    first = stand_in.call("auth.login")["token"]
    api = connect(stand_in, access_key="", secret_key="", token=first)
    monkeypatch.setattr(client, "RENEW_TOKEN_S", 0)
    api.call("server.info")
    del stand_in.server.tokens[first]
    assert api.call("server.info")


def test_wrong_keys_and_a_dead_server_are_told_apart(stand_in):
    with pytest.raises(NotSent, match="refuses the credentials"):
        connect(stand_in, secret_key="wrong").call("server.info")
    api = connect(stand_in)
    api.call("server.info")
    with stand_in.server.outage(), pytest.raises(NotSent, match="cannot be reached: Connection refused"):
        api.call("server.info")
    assert api.call("server.info")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("drop", ServerError),
        ("hang", ServerError),
        (502, ServerError),
        (404, ServerError),
        (413, Rejected),
        (Refusal(500, 100, "General data error"), InternalError),
        (Refusal(400, 121, "Failed changing task status"), ServerError),
        (Refusal(400, 101, "Invalid task id"), Rejected),
    ],
)
def test_passing_and_permanent_errors_are_told_apart(stand_in, monkeypatch, fault, kind):
    api = connect(stand_in)
    api.call("debug.ping")
    if fault == "hang":
        monkeypatch.setattr(client, "READ_TIMEOUT_S", 0.05)
    stand_in.server.fault(fault, "server.info")
    with pytest.raises(kind) as raised:
        api.call("server.info")
    assert raised.type is kind


def test_long_lists_are_not_cut_and_no_ids_is_no_tasks(stand_in):
    tasks = [stand_in.create(system_tags=["hidden"]) for _ in range(1001)]
    api = connect(stand_in)
    assert sorted(task["id"] for task in api.get_all("tasks", [])) == sorted(tasks)
    assert sorted(task["id"] for task in api.get_all("tasks", [], id=tasks)) == sorted(tasks)
    assert list(api.get_all("tasks", [], id=[])) == []


def test_a_netrc_does_not_replace_the_token(stand_in, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login anonymous password guest\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    stand_in.server.files["diff"] = b"text"
    assert connect(stand_in).download(f"{stand_in.server.files_url}/diff", 100) == b"text"


def test_files_come_from_the_configured_file_server_alone(stand_in):
    stand_in.server.files["diff"] = b"text"
    assert connect(stand_in).download(f"{stand_in.server.api_url}/diff", 100) == b"text"
    assert stand_in.server.requests.keys() == {"auth.login", "files"}


def test_a_private_certificate_needs_its_bundle(tmp_path):
    needs("openssl")
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    clearml = Clearml(StandIn(tls=tls))
    try:
        assert connect(clearml, verify=str(certificate)).call("server.info")
        with pytest.raises(NotSent, match=r"(?s)certificate verify failed.*api\.verify_certificate"):
            connect(clearml).call("server.info")
    finally:
        clearml.server.close()


def test_queues_are_found_by_id_or_by_name_in_any_case(stand_in):
    api, odd = connect(stand_in), stand_in.create_queue("GPU (a+b)")
    stand_in.create_queue("GPU (a+b) large")
    for name in (odd, "GPU (a+b)", "gpu (A+B)"):
        assert find_queue(api, ClearmlOptions(queue=name), "ours") == odd
    assert find_queue(api, ClearmlOptions(default_queue=True), "ours") == stand_in.call("queues.get_default")["id"]
    with pytest.raises(InvalidConfig, match=r"(?s)no queue 'ours'.*--create-queue"):
        find_queue(api, ClearmlOptions(), "ours")
    created = find_queue(api, ClearmlOptions(create_queue=True), "ours")
    assert find_queue(api, ClearmlOptions(create_queue=True), "ours") == created
