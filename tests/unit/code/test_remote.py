"""Logins and protocols against a real sshd and git-http-backend, on their usual ports in a private network."""

import base64
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from uv import find_uv_bin

from task_agent.code import history_packs
from task_agent.model.errors import PrepareFailed
from task_agent.model.git_settings import GitHost, GitSettings
from task_agent.node.logs.secret_list import read_secrets
from tests.rigs.git import PASSWORD, USER, Checkouts, HttpServer, Repo, SshServer, make_certificate
from tests.support.netns import Namespace, entered
from tests.support.rigs import needs
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel

HOST, OTHER_HOST = "127.0.0.1", "127.0.0.2"
HTTPS_URL, SCP_URL = f"https://{HOST}/team/r.git", f"git@{HOST}:team/r.git"


@pytest.fixture(autouse=True)
def network():
    with Namespace() as namespace, entered(namespace.path):
        yield


@pytest.fixture
def certificate(tmp_path, checkout):
    path = make_certificate(tmp_path)
    checkout.environment["GIT_SSL_CAINFO"] = str(path)
    return path


@pytest.fixture
def https(served, certificate):
    with HttpServer(served, HOST, 443, certificate) as server:
        yield server


@pytest.fixture
def other(served, certificate):
    with HttpServer(served, OTHER_HOST, 443, certificate) as server:
        yield server


@pytest.fixture
def sshd(served, tmp_path):
    with SshServer(served, tmp_path / "sshd", ports=[22, 2222]) as server:
        yield server


def login(host=HOST, **keys):
    return GitSettings(hosts=(GitHost(host, **{"user": USER, "password": PASSWORD, **keys}),))


def key(sshd, **keys):
    return GitSettings(hosts=(GitHost(HOST, ssh_user=sshd.user, ssh_key_file=str(sshd.key), **keys),))


def logins_seen(server):
    return {header for _, header, _ in server.requests} - {None}


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        (HTTPS_URL, login()),
        (HTTPS_URL, login("*")),
        (HTTPS_URL, login(f"https://{HOST}:443/team/", password=f"{PASSWORD}\n")),
        (f"https://someone@{HOST}/team/r.git", login(f"{HOST}/team/r")),
        (f"https://{USER}@{HOST}/team/r.git", login(user="")),
        (f"https://{USER}:{PASSWORD}@{HOST}/team/r.git", GitSettings()),
        (SCP_URL, login()),
        (SCP_URL, login("*")),
        (f"ssh://git@{HOST}:2222/team/r.git", login()),
        (f"ssh://git@{HOST}:team/r.git", login()),
        (f"git://{HOST}/team/r.git", login()),
    ],
)
def test_a_login_is_used_and_left_nowhere(checkout, repo, https, tmp_path, url, settings):
    (checkout.home / ".gitconfig").write_text("[credential]\nhelper = store\n")
    checkout.environment["GIT_TRACE"] = str(tmp_path / "argv")
    assert checkout(url, settings).head == repo.head
    found = subprocess.run(["grep", "-rl", PASSWORD, tmp_path], capture_output=True, text=True).stdout.splitlines()
    records = checkout.setup.folder.path
    holders = {os.path.relpath(path, records).split("/")[0] for path in found}
    assert holders == {"secrets", ".secrets.spare", ".git-logins"}
    assert PASSWORD not in str({**checkout.setup.environment, "PYTEST_CURRENT_TEST": ""})


def test_a_password_is_only_text(checkout, repo, https):
    password = "p@ss: $(w) 'o\"r\\d% é"
    https.accepted = "Basic " + base64.b64encode(f"{USER}:{password}".encode()).decode()
    for scheme in ("basic", "basic-header"):
        assert checkout(HTTPS_URL, login(password=password, scheme=scheme)).head == repo.head


def test_a_token_in_place_of_the_user(checkout, repo, https):
    token = "t0ken" * 8
    https.accepted = "Basic " + base64.b64encode(f"{token}:".encode()).decode()
    code = checkout(f"https://{token}@{HOST}/team/r.git")
    assert token not in checkout.log + (code.path / ".git/config").read_text()


def test_a_failure_says_what_was_tried(checkout, repo, https):
    with pytest.raises(PrepareFailed) as wrong:
        checkout(HTTPS_URL, login(password="wrong-password"))
    assert f"tried {HTTPS_URL} with the login for {HOST} as {USER}" in str(wrong.value)
    assert "Authentication failed" in str(wrong.value)
    with pytest.raises(PrepareFailed) as none:
        checkout(HTTPS_URL)
    assert f"tried {HTTPS_URL} with no login" in str(none.value)
    assert f"tried ssh://git@{HOST}/team/r.git with the keys of ssh-agent" in str(none.value)
    assert "git.hosts" in none.value.hint


@pytest.mark.parametrize("settings", [login(), login("*"), login(scheme="basic-header")])
def test_submodules_get_the_login_of_their_own_server_only(checkout, repo, served, https, other, settings):
    repo.add_submodule("lib", Repo(served / "lib.git", {"l.py": "l"}), f"git@{HOST}:lib.git")
    assert (checkout(HTTPS_URL, settings).path / "lib/l.py").exists()
    repo.add_submodule("foreign", Repo(served / "foreign.git", {"l.py": ""}), f"{other.url}/foreign.git")
    with pytest.raises(PrepareFailed, match=r"foreign\.git with no login"):
        checkout(HTTPS_URL, settings)
    assert other.requests
    assert not logins_seen(other)


@pytest.mark.parametrize("scheme", ["basic", "bearer"])
def test_a_redirect_takes_no_login_along(checkout, repo, https, other, scheme):
    https.redirect_to = other.url
    with pytest.raises(PrepareFailed):
        checkout(HTTPS_URL, login(scheme=scheme))
    assert not logins_seen(other)


def test_a_login_for_a_path_stays_there(checkout, repo, https):
    with pytest.raises(PrepareFailed):
        checkout(HTTPS_URL, login(f"{HOST}/tea"))
    assert not logins_seen(https)
    assert checkout(HTTPS_URL, GitSettings(hosts=login(f"{HOST}/team").hosts + login(password="wrong").hosts))


@pytest.mark.parametrize("host", [HOST, "*"])
def test_plain_http_gets_a_login_only_on_request(checkout, repo, served, host):
    with HttpServer(served) as server:
        with pytest.raises(PrepareFailed, match="only if its host begins with http://"):
            checkout(f"{server.url}/team/r.git", login(host))
        assert not logins_seen(server)
        for url in (f"{server.url}/team/r.git", SCP_URL):
            assert checkout(url, login(server.url)).head == repo.head


def test_a_bearer_token(checkout, repo, https):
    https.accepted = f"Bearer {PASSWORD}"
    assert checkout(HTTPS_URL, login(scheme="bearer")).head == repo.head
    assert PASSWORD in read_secrets(checkout.setup.folder)


def test_the_users_own_credential_helper_applies(checkout, repo, https):
    (checkout.home / ".gitconfig").write_text("[credential]\nhelper = store\n")
    (checkout.home / ".git-credentials").write_text(f"https://{USER}:{PASSWORD}@{HOST}\n")
    assert checkout(HTTPS_URL).head == repo.head


def test_rewriting(checkout, repo, https):
    settings = GitSettings(hosts=login().hosts, rewrite={f"https://{OTHER_HOST}/": f"https://{HOST}/team/"})
    assert checkout(f"https://{OTHER_HOST}/r.git", settings).head == repo.head
    assert checkout.setup.run(["git", "ls-remote", f"https://{OTHER_HOST}/r.git"], capture=True).stdout


def test_a_remote_repository_cannot_name_a_local_submodule(checkout, repo, served, https):
    repo.add_submodule("lib", Repo(served / "lib.git", {"l.py": ""}), str(served / "lib.git"))
    with pytest.raises(PrepareFailed, match="names a folder on this machine"):
        checkout(HTTPS_URL, login())


def test_a_passing_server_error_is_waited_out(checkout, repo, https):
    https.errors = [503]
    assert checkout(HTTPS_URL, login()).head == repo.head


def test_eight_workers_fetch_a_cold_repository_once(checkout, repo, https):
    with ThreadPoolExecutor(8) as pool:
        heads = set(pool.map(lambda _: checkout(HTTPS_URL, login()).head, range(8)))
    assert (heads, https.fetches) == ({repo.head}, 1)
    https.requests.clear()
    checkout(HTTPS_URL, login(), commit=repo.head)
    assert https.requests == []


def package(name):
    """With a build backend of its own, so that no index is needed."""
    backend = (
        "import shutil\ndef build_wheel(folder, *_, **__):\n    return shutil.copy(WHEEL, folder).split('/')[-1]\n"
    )
    return {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": f"{backend}WHEEL = '{name}-1.0-py3-none-any.whl'\n",
    }


@pytest.mark.parametrize("settings", [login(), login("*")])
def test_private_dependencies_of_dependencies(checkout, repo, served, https, tmp_path, settings):
    for name, requires in [("outer", [f"inner @ git+ssh://git@{HOST}/inner.git"]), ("inner", [])]:
        source = Repo(served / f"{name}.git", package(name))
        build_wheel(source.path, name, requires=requires)
        source.commit({})
    checkout(HTTPS_URL, settings)
    options = ["--no-config", "--no-index", f"--python={sys.executable}", f"--cache-dir={tmp_path}/uv"]
    requirement = f"outer @ git+https://{HOST}/outer.git"
    checkout.setup.run([find_uv_bin(), "pip", "install", *options, f"--target={tmp_path}/site", requirement])
    assert (tmp_path / "site/inner/__init__.py").exists()
    assert PASSWORD not in checkout.log + next(tmp_path.glob("site/inner-*/direct_url.json")).read_text()


def test_ssh_user_and_port(checkout, repo, sshd):
    assert checkout(f"ssh://{HOST}:2222/team/r.git", key(sshd)).head == repo.head
    assert f"ssh://{sshd.user}@{HOST}:2222/team/r.git" in checkout.log
    checkout(SCP_URL, key(sshd, ssh_port=2222))
    assert f"fetching ssh://{sshd.user}@{HOST}:2222/team/r.git" in checkout.log


def test_forced_ssh_outranks_a_password(checkout, repo, sshd, https):
    settings = key(sshd, protocol="ssh", user=USER, password=PASSWORD)
    for url in (SCP_URL, HTTPS_URL):
        assert checkout(url, settings).head == repo.head
        assert "protocol = ssh" in checkout.log
        assert checkout.setup.run(["git", "ls-remote", url], capture=True).stdout
    assert https.requests == []


def test_ssh_is_tried_when_https_has_no_login(checkout, repo, sshd, https):
    assert checkout(HTTPS_URL, key(sshd)).head == repo.head
    assert f"using ssh://{sshd.user}@{HOST}/team/r.git" in checkout.log


def test_https_is_tried_when_ssh_has_no_key(checkout, served, sshd, https):
    public = Repo(served / "public.git", {"f.py": ""})
    assert checkout(f"git@{HOST}:public.git").head == public.head


def test_a_new_host_key_is_remembered_and_a_changed_one_refused(checkout, repo, sshd):
    checkout(SCP_URL, key(sshd))
    sshd.stop()
    sshd.start()
    with pytest.raises(PrepareFailed, match="HOST IDENTIFICATION HAS CHANGED") as changed:
        checkout(SCP_URL, key(sshd))
    assert f"{checkout.paths.internal}/git/known_hosts:1" in changed.value.message


def test_ssh_works_with_a_line_break_in_the_state_path_and_a_damaged_configuration(repo, sshd, tmp_path):
    (root := tmp_path / "two\nlines").mkdir()
    checkout = Checkouts(root)
    for _ in range(2):
        assert checkout(f"ssh://{HOST}:2222/team/r.git", key(sshd)).head == repo.head
        [config] = checkout.paths.internal.glob("git/ssh-*")
        config.write_bytes(b"")
    assert config.with_name("known_hosts").read_text()


def test_the_users_own_ssh_settings_apply(checkout, repo, sshd, tmp_path):
    url = f"{sshd.user}@{HOST}:team/r.git"
    socket = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(lambda: not subprocess.run(["ssh-add", sshd.key], env={"SSH_AUTH_SOCK": socket}).returncode)
            checkout.environment["SSH_AUTH_SOCK"] = str(socket)
            assert checkout(url).head == repo.head
        finally:
            agent.terminate()
    with pytest.raises(PrepareFailed, match="Permission denied"):
        checkout(url)

    command = f"ssh -i '{shutil.copy(sshd.key, tmp_path / 'my key')}'"
    checkout.environment["GIT_SSH_COMMAND"] = command
    assert checkout(url).head == repo.head
    checkout.environment["GIT_SSH_COMMAND"] = ""
    (checkout.home / ".gitconfig").write_text(f"[core]\nsshCommand = {command}\n")
    assert checkout(url).head == repo.head

    (checkout.home / ".gitconfig").unlink()
    (checkout.home / ".ssh").mkdir()
    (checkout.home / ".ssh/config").write_text(f"Host lab\nHostName {HOST}\nPort 2222\nIdentityFile {sshd.key}\n")
    assert checkout("lab:team/r.git").head == repo.head


@pytest.fixture
def large(repo):
    needs("git-lfs")
    repo.git("lfs", "install", "--local")
    repo.commit({"data/.gitattributes": "*.bin filter=lfs -text\n", "data/w.bin": b"\0weights" * 1000})
    return repo


def test_large_files_are_downloaded_once(checkout, large, https):
    for _ in range(2):
        https.requests.clear()
        code = checkout(SCP_URL, login(), commit=large.head)
        assert (code.path / "data/w.bin").read_bytes() == b"\0weights" * 1000
        assert code.git("status", "--porcelain") == ""
    assert https.requests == []
    assert (checkout(SCP_URL, GitSettings(hosts=login().hosts, lfs=False)).path / "data/w.bin").stat().st_size < 200


@pytest.mark.parametrize("size", [0, 10, 8000])
def test_a_damaged_large_file_is_downloaded_again(checkout, large, size):
    checkout(large.path)
    (cached,) = checkout.paths.cache.glob("lfs/*/objects/*/*/*")
    cached.unlink()
    cached.write_bytes(bytes(size))
    assert (checkout(large.path).path / "data/w.bin").read_bytes() == b"\0weights" * 1000


def test_large_files_leave_the_shared_packs_untouched(checkout, large, monkeypatch):
    monkeypatch.setattr(history_packs, "MAX_COPIED_BYTES", 0)
    first, second = ({pack.stat().st_ino for pack in checkout(large.path).path.rglob("*.pack")} for _ in range(2))
    assert first == second


def test_a_patch_to_a_large_file(checkout, large, https):
    large.write({"data/w.bin": "newer"})
    patch = large.raw("diff", "HEAD")
    assert (checkout(HTTPS_URL, login(), patch=patch).path / "data/w.bin").read_text() == "newer"
    shutil.rmtree(checkout.paths.cache)
    next(path for path in large.path.glob(".git/lfs/objects/*/*/*") if path.stat().st_size == 5).unlink()
    with pytest.raises(PrepareFailed, match=r"w\.bin"):
        checkout(HTTPS_URL, login(), patch=patch)
