"""The parts of three SDKs that the backends use although they are not documented as public.

pyproject.toml has an upper bound for each SDK. When one of these tests fails after raising it, adapt the backend.
"""

import base64
import inspect
import json

import pytest
import requests
import urllib3


def response(status, body):
    answer = requests.Response()
    answer.status_code, answer._content = status, json.dumps(body).encode()
    return answer


def test_dockers_client_makes_raw_requests():
    from docker import APIClient, errors

    with APIClient("unix:///nowhere.sock", version="1.41") as client:
        assert isinstance(client, requests.Session)
        assert (client.base_url, client.api_version) == ("http+docker://localhost", "1.41")
    with pytest.raises(errors.APIError) as raised:
        errors.create_api_error_from_http_exception(requests.HTTPError(response=response(409, {"message": "no"})))
    assert (raised.value.status_code, raised.value.explanation) == (409, "no")


def test_dockers_helpers_read_names_and_logins(tmp_path):
    from docker import auth, utils

    assert auth.resolve_repository_name("python:3") == ("docker.io", "python:3")
    assert utils.parse_repository_tag("host:5000/a:1") == ("host:5000/a", "1")
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"auths": {"host": {"auth": base64.b64encode(b"me:pw").decode()}}}))
    login = auth.load_config(str(config)).resolve_authconfig("host")
    assert (login["username"], login["password"]) == ("me", "pw")
    assert json.loads(base64.urlsafe_b64decode(auth.encode_header(login))) == login


def test_podmans_client_makes_raw_requests():
    from podman.api.client import APIClient, APIResponse
    from podman.errors import APIError

    for method in (APIClient.get, APIClient.post, APIClient.put, APIClient.delete):
        assert {"path", "params", "timeout"} <= inspect.signature(method).parameters.keys()
    answer = APIResponse(response(404, {"cause": "none", "message": "no"}))
    assert callable(answer.iter_lines) and callable(answer.close)
    with pytest.raises(APIError) as raised:
        answer.raise_for_status()
    assert (raised.value.status_code, raised.value.explanation) == (404, "no")


def test_kubernetes_client_lends_its_transports():
    pytest.importorskip("kubernetes")
    from kubernetes.client import Configuration
    from kubernetes.client.rest import RESTClientObject
    from kubernetes.stream.ws_client import create_websocket

    assert isinstance(RESTClientObject(Configuration()).pool_manager, urllib3.PoolManager)
    assert list(inspect.signature(create_websocket).parameters)[:3] == ["configuration", "url", "headers"]
