"""What gets installed, from where, and by which installer."""

import hashlib
import os
import subprocess
import sys

import pytest

from task_agent import envs
from task_agent.model.errors import PrepareFailed
from task_agent.node.disk.files import remove_tree
from tests.rigs.environments import build_sdist, project_files, serve, write_files
from tests.rigs.git import PASSWORD, USER, HttpServer, Repo
from tests.support.wheels import build_wheel

PYPROJECT = '[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3.8"\ndependencies = [{}]\n'


def run_uv(machine, *args):
    index = ["--no-index", "--find-links", machine.wheels, "--no-cache", "--python", sys.executable, "-q"]
    subprocess.run([envs.uv_path(), *args, *index], cwd=machine.root, check=True)


@pytest.fixture
def toys(machine):
    machine.wheel("toy", requires=["below"])
    machine.wheel("below")
    return lambda: (machine.wheel("toy", "2.0", requires=["below"]), machine.wheel("below", "2.0"))


@pytest.fixture
def web(machine):
    (machine.root / "web").mkdir()
    machine.variables = {name: value for name, value in machine.variables.items() if not name.startswith("PIP_")}
    machine.variables.update(PIP_CONFIG_FILE=str(machine.root / "pip.conf"), PIP_RETRIES="0")
    with serve(machine.root / "web") as (url, asked):
        (machine.root / "pip.conf").write_text(
            f"\ufeff[global]\r\nindex-url = {url}/main\r\nextra-index-url = {url}/0\n"
        )
        machine.variables["PIP_CONSTRAINT"] = os.devnull
        machine.variables["PIP_FIND_LINKS"] = str(machine.root / "missing")
        machine.asked = asked
        yield url


def publish(machine, index, name, version="1.0", **options):
    return build_wheel(machine.root / "web" / index / name, name, version, **options)


@pytest.mark.parametrize("lock", ["uv.lock", "pylock.toml", "poetry.lock"])
def test_a_lock_file_is_obeyed(machine, toys, lock):
    (machine.root / "pyproject.toml").write_text(PYPROJECT.format('"toy"'))
    if lock == "poetry.lock":
        (machine.root / lock).write_text(
            "".join(f'[[package]]\nname = "{n}"\nversion = "1.0"\n' for n in ("toy", "below"))
        )
    else:
        run_uv(machine, *(["lock"] if lock == "uv.lock" else ["pip", "compile", "pyproject.toml", "-o", lock]))
    toys()
    files = {name: (machine.root / name).read_text() for name in ("pyproject.toml", lock)}
    task = machine.prepare(files)
    assert f"packages from {lock}" in task.log
    assert (task.version("toy"), task.version("below")) == ("1.0", "1.0")
    assert machine.prepare(files).facts.environment_reused
    if lock != "pylock.toml":
        stale = machine.prepare({**files, "pyproject.toml": PYPROJECT.format('"toy>=2"')})
        assert "out of date for toy" in stale.log
        assert (stale.version("toy"), stale.version("below")) == ("2.0", "1.0")


@pytest.mark.parametrize("locked", [True, False])
def test_a_member_of_a_uv_workspace_gets_its_siblings_and_the_shared_lock(machine, toys, locked):
    machine.wheel("sibling", "9.0")  # a stranger's, on the index
    files = {f"members/s/{path}": text for path, text in project_files("sibling", "VERSION = 'ours'").items()}
    files["members/s/pyproject.toml"] += '[project]\nname = "sibling"\nversion = "1.0"\n'
    files["members/p/pyproject.toml"] = PYPROJECT.format('"toy", "sibling"')
    files["members/p/main.py"] = ""
    files["pyproject.toml"] = '[tool.uv]\nworkspace.members = ["members/*"]\nsources.sibling.workspace = true\n'
    if locked:
        write_files(machine.root, files)
        run_uv(machine, "lock")
        files["uv.lock"] = (machine.root / "uv.lock").read_text()
    files["pyproject.toml"] += 'required-version = "==0.5.1"\n'
    toys()
    task = machine.prepare(files, script="members/p/main.py")
    assert (task.version("sibling"), task.version("toy")) == ("ours", "1.0" if locked else "2.0")


def test_uvs_overrides_and_constraints_count_without_a_lock(machine, toys):
    toys()
    machine.wheel("strict", requires=["toy==2.0"])
    rules = '[tool.uv]\noverride-dependencies = ["toy==1.0"]\nconstraint-dependencies = ["below<2"]\n'
    task = machine.prepare({"pyproject.toml": PYPROJECT.format('"strict"') + rules})
    assert (task.version("toy"), task.version("below")) == ("1.0", "1.0")


def test_the_hashes_of_a_poetry_lock_are_checked(machine):
    def files(digest):
        lock = f'[[package]]\nname = "toy"\nversion = "1.0"\nfiles = [{{file = "t", hash = "sha256:{digest}"}}]'
        return {"pyproject.toml": PYPROJECT.format('"toy"'), "poetry.lock": lock}

    digest = hashlib.sha256(machine.wheel("toy").read_bytes()).hexdigest()
    with pytest.raises(PrepareFailed):
        machine.prepare(files("0" * 64))
    for installer in ("uv", "pip"):
        assert machine.prepare(files(digest), queue={"installer": installer}).version("toy") == "1.0"


def test_the_repositorys_packages_go_into_the_layer_and_their_dependencies_into_the_base(machine, toys):
    for text in ("VERSION = 'first'", "VERSION = 'second'"):
        files = {
            "requirements.txt": "-e .[x]\n./sub dir[y] ; os_name == 'posix'",
            **project_files("own", text, ["toy", "sub"]),
        }
        files |= {f"sub dir/{path}": text for path, text in project_files("sub", text).items()}
        task = machine.prepare(files)
        assert task.version("own") == task.version("sub") == text.split("'")[1]
        assert task.python("import toy; print(toy.__file__)").startswith(str(task.base))
        assert not list(task.base.glob("lib/*/site-packages/[os][wu][nb]*"))
    assert task.facts.environment_reused
    assert task.facts.packages == ("below==1.0", "toy==1.0", "-e .[x]", "./sub dir[y] ; os_name == 'posix'")


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_a_wheel_file_is_installed_once_for_each_content(machine, installer):
    outside = build_wheel(machine.root / "elsewhere", "far")

    name = "near-1.0+own-py3-none-any.whl"
    contents = {
        text: build_wheel(machine.root, "near", "1.0+own", files={"near.py": f"VERSION = {text!r}"}).read_bytes()
        for text in ("first", "second")
    }

    def prepare(text):
        files = {"requirements.txt": f"w/{name}\n{outside}", f"w/{name}": contents[text]}
        return machine.prepare(files, queue={"installer": installer})

    prepare("first")
    again = prepare("first")
    assert (again.version("near"), again.version("far"), again.log.count("\n")) == ("first", "1.0", 1)
    assert again.facts.packages == (f"./w/{name}", str(outside))
    assert prepare("second").version("near") == "second"
    build_wheel(outside.parent, "far", files={"far.py": "VERSION = 'new'"})
    assert prepare("second").version("far") == "new"


@pytest.mark.parametrize("installer", ["uv", "pip"])
@pytest.mark.parametrize(
    "line", ["./{0} ; os_name == 'posix' --hash sha256:{1} --hash=sha512:0", "near @ file:{0}#sha256={1}", "pylock"]
)
def test_the_hash_of_a_wheel_file_is_checked(machine, installer, line):
    wheel = build_wheel(machine.root, "near")

    def prepare(digest):
        files = {wheel.name: wheel.read_bytes(), "requirements.txt": line.format(wheel.name, digest)}
        if line == "pylock":
            archive = f'{{ path = "{wheel.name}", hashes.sha256 = "{digest}" }}'
            files["pylock.toml"] = f'[[packages]]\nname = "near"\narchive = {archive}'
        return machine.prepare(files, queue={"installer": installer})

    assert prepare(hashlib.sha256(wheel.read_bytes()).hexdigest()).version("near") == "1.0"
    with pytest.raises(PrepareFailed, match=f"{wheel.name} does not have the hash"):
        prepare("0" * 64)


def test_the_repositorys_package_stays_out_of_the_base_whatever_its_folder_is_called(machine):
    files = {f"c++/{path}": text for path, text in project_files("own").items()}
    task = machine.prepare({**files, "requirements.txt": "-e ./c++"})
    assert (task.version("own"), task.facts.packages) == ("1.0", ("-e ./c++",))
    assert not list(task.base.glob("lib/*/site-packages/own*"))


def test_a_git_branch_is_resolved_each_time(machine):
    repo = Repo(machine.root / "dep", {"README": ""})
    for version in ("1", "2"):
        files = {f"d/{path}": text for path, text in project_files("dep", f"VERSION = {version}").items()}
        head = repo.commit(files)
        line = f"git+file://{machine.root}/dep@main#egg=dep&subdirectory=d"
        task = machine.prepare(packages=(line,))
        assert task.version("dep") == version
        assert task.facts.packages == (f"dep @ git+file://{machine.root}/dep@{head}#subdirectory=d",)
    assert machine.prepare(packages=(line,)).facts.environment_reused


def test_an_annotated_tag_stands_for_its_commit(machine):
    repo = Repo(machine.root / "dep", project_files("dep"))
    repo.git("tag", "-am", "First", "v1")
    task = machine.prepare(packages=(f"dep @ git+file://{repo.path}@v1",))
    assert task.facts.packages == (f"dep @ git+file://{repo.path}@{repo.head}",)
    assert "error" not in task.log


def test_a_package_that_was_built_in_a_checkout_names_its_repository(machine):
    repo = Repo(machine.root / "served/dep", {f"d/{path}": text for path, text in project_files("dep").items()})
    with HttpServer(repo.path.parent) as server:
        with_login = server.url.replace("://", f"://{USER}:{PASSWORD}@")
        task = machine.prepare(packages=(f"git+{with_login}/dep#subdirectory=d",))
    frozen = f"dep @ git+{server.url}/dep@{repo.head}#subdirectory=d"
    assert task.sh("pip freeze") == frozen
    assert task.facts.packages == (frozen,)


def test_the_repositorys_pins_constrain_what_the_recorded_list_omits(machine, toys):
    toys()
    machine.wheel("picky", requires=["below>=2"])
    files = {"requirements.txt": "toy==1.0\nbelow==1.0\nunused==5"}
    assert machine.prepare(files, recorded="toy == 2.0").facts.packages == ("below==1.0", "toy==2.0")
    assert machine.prepare(files, recorded="picky").facts.packages == ("below==2.0", "picky==1.0")


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_dropped_and_optional_packages(machine, toys, installer):
    queue = {"drop": ["below"], "optional": ["absent", "toy"], "installer": installer}
    task = machine.prepare(packages=("toy", "absent"), queue=queue)
    assert (task.facts.packages, task.version("below")) == (("toy==1.0",), None)
    assert "absent is optional" in task.facts.substitutions[0]


def test_a_queue_replaces_a_dependency(machine, toys):
    toys()
    machine.wheel("headless", files={"below/__init__.py": "VERSION = 'headless'"})
    machine.wheel("picky", requires=["below>=2"])
    task = machine.prepare(packages=("toy",), queue={"replace": {"below": "headless", "unused": "absent"}})
    assert (task.facts.packages, task.version("below")) == (("headless==1.0", "toy==2.0"), "headless")
    assert machine.prepare(packages=("picky",), queue={"replace": {"below": "below==1.0"}}).version("below") == "1.0"


def test_a_package_in_a_folder_that_is_edited_in_place_is_built_again(machine):
    write_files(machine.root / "lib", project_files("lib"))
    assert machine.prepare(packages=(f"{machine.root}/lib",)).version("lib") == "1.0"
    write_files(machine.root / "lib", {"BUILD.py": project_files("lib", "VERSION = 2")["BUILD.py"]})
    assert machine.prepare(packages=(f"{machine.root}/lib",)).version("lib") == "2"


def test_a_list_that_only_pip_takes_gets_pip(machine):
    machine.wheel("toy")
    task = machine.prepare({"requirements.txt": "--prefer-bin  # pip takes an option by its beginning\ntoy"})
    assert "trying pip" in task.log
    assert task.version("toy") == "1.0"


def test_pip_checks_the_hashes_of_a_list_in_which_some_lines_have_none(machine):
    def prepare(digest):
        lines = f"toy==1.0 --hash=sha256:{digest}\n{build_wheel(machine.root, 'near')}\nplain\n-c pins"
        return machine.prepare({"requirements.txt": lines, "pins": "toy<2"}, queue={"installer": "pip"})

    for name in ("below", "plain"):
        machine.wheel(name)
    task = prepare(hashlib.sha256(machine.wheel("toy", requires=["below"]).read_bytes()).hexdigest())
    assert [task.version(name) for name in ("toy", "below", "near", "plain")] == ["1.0"] * 4
    with pytest.raises(PrepareFailed):
        prepare("0" * 64)


def test_a_wrong_hash_is_refused(machine):
    machine.wheel("toy")
    with pytest.raises(PrepareFailed):
        machine.prepare(packages=(f"toy==1.0 --hash=sha256:{'0' * 64}",))


@pytest.mark.parametrize(
    "how", ["named by the queue", "listed", "a dependency", "git", "git, named", "in the repository"]
)
def test_a_package_that_needs_others_at_build_time(machine, how):
    for name in ("setuptools", "wheel", "numpy"):
        machine.wheel(name)
    machine.wheel("numpy", "2.0")
    machine.wheel("model", requires=["kernel"])
    build = "import numpy; text = 'VERSION = %r' % (numpy.VERSION + os.environ.get('ARCH', ''))"
    files = project_files("kernel", at_build=build)
    build_sdist(machine.wheels, "kernel", at_build=build)
    Repo(machine.root / "kernel", files)
    files["pyproject.toml"] += '[project]\nname = "kernel"\nversion = "1.0"\n'
    lines = {"a dependency": "model", "git": f"git+file://{machine.root}/kernel", "in the repository": "."}
    line = lines.get(how.removesuffix(", named"), "kernel")
    arch = " sm80" * (how != "git")  # a bare URL has no name for variables to go by
    queue = {"build_last": ["kernel"] * ("named" in how), "build_variables": {"Kernel": {"ARCH": arch}}}
    for numpy in ("1.0", "2.0", "2.0"):
        task = machine.prepare(files, packages=(line, f"numpy=={numpy}"), queue=queue)
        assert task.version("kernel") == numpy + arch
    assert task.facts.environment_reused


def test_indexes(machine, web):
    publish(machine, "main", "toy", "2.0")
    publish(machine, "private", "toy")
    publish(machine, "0", "toy", "0.1")
    assert machine.prepare(packages=("toy==2.0",)).version("toy") == "2.0"
    (machine.root / "pip.conf").write_text(f"[install]\nindex_url = {web}/main\n")
    queue = {"extra_index_urls": [f"{web}/private"]}
    assert machine.prepare(packages=("toy",), queue=queue).version("toy") == "1.0"
    with pytest.raises(PrepareFailed, match="unsafe-best-match"):
        machine.prepare(packages=("toy==2.0",), queue=queue)
    assert (
        machine.prepare(packages=("toy",), queue={**queue, "index_strategy": "unsafe-best-match"}).version("toy")
        == "2.0"
    )


@pytest.mark.parametrize("locked", [False, True])
def test_a_projects_default_index_takes_the_place_of_the_main_one(machine, web, locked):
    (machine.root / "pip.conf").write_text(f"[global]\nindex-url = {web}/main\n")
    publish(machine, "main", "toy")  # a stranger's
    ours = publish(machine, "private", "toy")
    index = f'[[tool.uv.index]]\nurl = "{web}/private"\ndefault = true\n'
    files = {"pyproject.toml": PYPROJECT.format('"toy"') + index}
    if locked:
        write_files(machine.root, files)
        subprocess.run([envs.uv_path(), "lock", "-q", "--no-cache", "-p", sys.executable], cwd=machine.root, check=True)
        files["uv.lock"] = (machine.root / "uv.lock").read_text()
    assert machine.prepare(files, queue={"installer": "pip"}).version("toy") == "1.0"
    remove_tree(ours.parent)
    with pytest.raises(PrepareFailed):
        machine.prepare(files)
    assert not [path for path in machine.asked if path.startswith("/main")]


def test_a_private_package_that_fails_to_build_is_not_replaced_by_a_public_one(machine, web):
    publish(machine, "main", "toy", "2.0")
    (machine.root / "web/private/toy").mkdir(parents=True)
    build_sdist(machine.root / "web/private/toy", "toy", at_build="1 / 0")
    with pytest.raises(PrepareFailed, match="uv could not install"):
        machine.prepare(packages=("toy",), queue={"extra_index_urls": [f"{web}/private"]})


def test_an_edit_to_the_machines_constraints_gives_a_new_environment(machine, toys):
    toys()
    machine.variables["PIP_CONSTRAINT"] = str(machine.root / "constraints.txt")
    for version in ("1.0", "2.0"):
        (machine.root / "constraints.txt").write_text(f"below=={version}")
        assert machine.prepare(packages=("toy==1.0",)).version("below") == version


def test_an_index_password_is_in_no_command_line_and_no_record(machine, web):
    (folder := machine.root / "web/private/toy").mkdir(parents=True)
    build_sdist(folder, "toy", at_build="text = 'VERSION = %r' % open(f'/proc/{os.getppid()}/cmdline', 'rb').read()")
    task = machine.prepare(recorded=f"--extra-index-url {web.replace('//', '//me:CANARY123456@')}/private\ntoy")
    assert "pip" in task.version("toy")
    assert "CANARY" not in task.version("toy") + str(task.facts) + task.log
    assert subprocess.run(["grep", "-rq", "CANARY", machine.paths.cache]).returncode == 1
    assert "CANARY123456" in task.job.folder.secrets.read_text()


@pytest.mark.parametrize("setting", ["PIP_CERT", "SSL_CERT_FILE"])
def test_the_machines_index_and_certificates_serve_here_and_elsewhere(machine, setting):
    publish(machine, "main", "toy")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    certificate, extensions = machine.root / "site.pem", "subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*request.split(), *extensions.split(), "-keyout", certificate, "-out", certificate], check=True)
    elsewhere = {"PATH": "/usr/bin:/bin", "PIP_CONFIG_FILE": os.devnull, "TASK_AGENT_UV": envs.uv_path()}
    with serve(machine.root / "web", certificate) as (url, _):
        machine.variables = {**elsewhere, "PIP_INDEX_URL": f"{url}/main", "PIP_RETRIES": "0"}
        with pytest.raises(PrepareFailed, match="could not get"):
            machine.prepare(packages=("toy",))
        machine.variables[setting] = str(certificate)
        assert machine.prepare(packages=("toy",)).version("toy") == "1.0"
        job = machine.job(packages=("toy",))
        machine.variables = elsewhere
        assert machine.build_bundle(job)[2]["packages"] == ["toy==1.0"]


def test_an_earlier_environment_serves_while_the_index_is_down(machine):
    publish(machine, "main", "toy")
    del machine.variables["PIP_NO_INDEX"]
    machine.variables["PIP_RETRIES"] = "0"
    with serve(machine.root / "web") as (url, _):
        queue = {"index_url": f"{url}/main", "refresh": 0}
        machine.prepare(packages=("toy",), queue=queue)
    assert "using the earlier environment" in machine.prepare(packages=("toy",), queue=queue).log


def torch(machine, index, version, cuda, name="torch", **options):
    files = {f"{name}/__init__.py": f"VERSION = {version!r}\n", f"{name}/version.py": f"cuda: object = {cuda!r}\n"}
    publish(machine, index, name, version, files=files, **options)


class TestPytorch:
    @pytest.fixture
    def prepare(self, machine, web):
        for flavour, cuda in {"cpu": None, "cu113": "11.3", "cu115": "11.5", "cu121": "12.1"}.items():
            torch(machine, f"whl/{flavour}", f"1.11.0+{flavour}", cuda)
            torch(machine, f"whl/{flavour}", f"0.12.0+{flavour}", cuda, "torchvision", requires=["torch==1.11.0"])
        torch(machine, "whl/cu117", "1.11.0+cu117", "11.7", tag="cp38-cp38-linux_s390x")
        torch(machine, "main", "1.11.0", "12.1")
        publish(machine, "whl/cu115", "common", "0.1")
        publish(machine, "main", "common")

        def prepare(*packages, gpu=True, **queue):
            queue = {"torch_index": web + "/whl/{flavour}", "cuda_version": "11.7", **queue}
            return machine.prepare(packages=packages, gpu=gpu, queue=queue)

        return prepare

    def test_the_newest_flavour_that_has_the_version_for_this_platform(self, machine, prepare):
        torch(machine, "main", "9.0", "12.1")
        task = prepare("torch==1.11.0", "torchvision", "common")
        assert task.facts.packages == ("common==1.0", "torch==1.11.0+cu115", "torchvision==0.12.0+cu115")
        assert task.facts.substitutions == ()
        assert prepare("torch").version("torch") == "1.11.0+cu115"

    def test_a_pinned_flavour_is_kept_if_it_can_run(self, prepare):
        assert prepare("torch==1.11.0+cu113").facts.substitutions == ()
        task = prepare("torch==1.11.0+cu121", "nvidia-cublas-cu12==12.1")
        assert task.facts.substitutions == ("torch==1.11.0+cu121 is installed as 1.11.0+cu115, this worker's flavour",)
        assert prepare("torch==1.11.0+cu121", gpu=False).version("torch") == "1.11.0+cpu"

    def test_the_flavour_follows_the_version_of_a_poetry_lock(self, machine, prepare, web):
        torch(machine, "whl/cu117", "2.0+cu117", "11.7")
        [wheel] = machine.root.glob("web/main/torch/*.whl")
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        lock = f'[[package]]\nname = "torch"\nversion = "1.11.0"\nfiles = [{{hash = "sha256:{digest}"}}]'
        files = {"pyproject.toml": PYPROJECT.format('"torch>=1"'), "poetry.lock": lock}
        for queue in ({"torch_index": web + "/whl/{flavour}"}, {"extra_index_urls": [f"{web}/whl/cu115"]}):
            task = machine.prepare(files, gpu=True, queue={"cuda_version": "11.7", **queue})
            assert task.version("torch") == "1.11.0+cu115"

    def test_torch_as_a_dependency(self, machine, prepare):
        publish(machine, "main", "lightning", requires=["torch"])
        assert prepare("lightning").version("torch") == "1.11.0+cu115"

    def test_the_lists_own_torch_index_serves_only_torch(self, prepare, web):
        task = prepare(f"--extra-index-url {web}/whl/cu115", "torch", "common", torch_index="auto")
        assert (task.version("torch"), task.version("common")) == ("1.11.0+cu115", "1.0")

    def test_behind_a_mirror(self, machine, prepare):
        torch(machine, "main", "2.0+cpu", None)
        with pytest.raises(PrepareFailed, match=r"torch 2\.0\+cpu is a CPU build"):
            prepare("torch==2.0", torch_index="auto")
        assert prepare("torch==2.0", torch_index="auto", allow_cpu_torch=True).version("torch") == "2.0+cpu"
        torch(machine, "main", "2.0+cu115", "11.5")
        torch(machine, "main", "2.0+cu121", "12.1")
        assert prepare("torch==2.0", torch_index="auto").version("torch") == "2.0+cu115"
        assert not [path for path in machine.asked if path.startswith("/whl")]
