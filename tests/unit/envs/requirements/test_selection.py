"""Reading lists, and choosing among them. Nothing is installed here."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_agent.envs import uv_path
from task_agent.envs.cache.memo import cache_key
from task_agent.envs.machine import public_index
from task_agent.envs.missing_imports import missing_import_advice
from task_agent.envs.plan.packages import make_plans
from task_agent.envs.portable.install.indexes import Indexes
from task_agent.envs.requirements.pip_format import parse
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Command, Requirements, TaskSpec
from tests.rigs.environments import Machine

SHA = "a" * 40
PYPROJECT = '[project]\nname = "p"\nversion = "1"\ndependencies = ["declared"]\n'
PYLOCK = 'lock-version = "1.0"\n[[packages]]\nname = "locked"\nversion = "1"\n'
INLINE = '# /// script\n# requires-python = ">=3.9"\n# dependencies = [\n#   "inline",\n# ]\n# ///\nprint()\n'


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("scikit_learn == 1.4.0", "scikit-learn==1.4.0"),
        ("Pkg >=1.2  # why", "pkg>=1.2"),
        ("pkg[B_x, a]==1 ; python_version<'3.10'", 'pkg[a,b-x]==1; python_version < "3.10"'),
        ("torch == 2.1.0+cu118", "torch==2.1.0+cu118"),
        ("pkg>=1.0.*", "pkg>=1.0.*"),
        ("pkg==1 \\\n  --hash sha256:b \\\n  --hash=sha256:a", "pkg==1 --hash=sha256:a --hash=sha256:b"),
        (f"git+https://h/r.git@{SHA}#egg=my_pkg&subdirectory=d", f"my-pkg @ git+https://h/r.git@{SHA}#subdirectory=d"),
        ("-e git+https://h/r.git@main#egg=pkg[x]", "pkg[x] @ git+https://h/r.git@main"),
        ("pkg@git+https://h/r.git ; os_name == 'posix'", "pkg @ git+https://h/r.git ; os_name == 'posix'"),
        ("git+git@h:g/r.git@v1#egg=pkg", "pkg @ git+ssh://git@h/g/r.git@v1"),
        ("git+git://h/r.git", "git+git://h/r.git"),
        ("https://h/my_pkg-1.0-py3-none-any.whl", "my-pkg @ https://h/my_pkg-1.0-py3-none-any.whl"),
        ("pkg @ https://h/x.tar.gz#sha256=0", "pkg @ https://h/x.tar.gz#sha256=0"),
        ("pkg @ file:///no/such/conda-bld/work", "pkg"),
        ("pkg @ https://${LOGIN}@h/x.zip", "pkg @ https://me:pw@h/x.zip"),
        ("pkg; platform_release == 'a/b'", 'pkg; platform_release == "a/b"'),
        ("zc.recipe.egg", "zc-recipe-egg"),
        ("zope.interface", "zope-interface"),
        ("ruamel.zipper==1", "ruamel-zipper==1"),
    ],
)
def test_forms_of_a_line(tmp_path, text, line):
    assert parse(f"# Python 3.11.4 (main)\n\n{text}\n", "list", tmp_path, {"LOGIN": "me:pw"}).lines == [line]


def test_options_paths_and_nested_files(machine):
    files = {
        "requirements.txt": "-r deps/base.txt\n--extra-index-url https://e/simple # comment\n-i=https://i\n-e .\n"
        "./my sub[gpu]\n--no-index -f wheels\n-f https://h/links.html",
        "deps/base.txt": "-r ../requirements.txt\n-c file:pins.txt\na",
        "deps/pins.txt": "b==1",
        "my sub/setup.py": "",
    }
    [one] = make_plans(machine.job(files)).plans
    assert (one.lines, one.constraints, one.local) == (["a"], ["b==1"], ["-e .", "./my sub[gpu]"])
    assert sorted(one.options) == [
        "--extra-index-url https://e/simple",
        "--find-links ./wheels",
        "--find-links https://h/links.html",
        "--index-url https://i",
        "--no-index",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ok\nnumpy=1.2", "requirements.txt, line 2: 'numpy=1.2' is not a requirement"),
        ("-r gone.txt", "gone.txt does not exist"),
        ("own @ ./gone", "there is no ./gone"),
        ("-e ./gone", "there is no ./gone"),
        ("own @ file:///gone.whl --hash=sha256:0", "there is no /gone.whl"),
        (". --hash=sha256:0", "a folder has no hash"),
        ("a\0b", "is not a requirement"),
        ("./" + "x" * 300, "File name too long"),
    ],
)
def test_a_bad_list_is_refused_by_line(machine, text, message):
    with pytest.raises(InvalidSpec, match=message):
        make_plans(machine.job({"requirements.txt": text}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_files_as_editors_save_them(machine, encoding):
    files = {"requirements.txt": "a==1 # café\r\n\r\nb \\\r\n >=2\r\n".encode(encoding)}
    assert make_plans(machine.job(files)).plans[0].lines == ["a==1", "b>=2"]


def test_the_order_of_precedence(machine):
    files = {"main.py": INLINE, "pylock.toml": PYLOCK, "requirements.txt": "listed", "pyproject.toml": PYPROJECT}

    def winner(source="auto", **asked):
        return make_plans(machine.job(files, queue={"source": source}, **asked)).plans[0].lines

    assert winner(packages=("option",), recorded="recorded") == ["option"]
    assert winner(packages=("listed==2", "more"), file="requirements.txt") == ["listed==2", "more"]
    assert winner(recorded="recorded") == ["recorded"]
    assert winner(recorded="# only a comment") == []
    assert winner(recorded="-r  requirements.txt") == ["listed"]
    assert winner("original", recorded="recorded", original="original") == ["original"]
    assert winner("project", recorded="recorded") == ["locked==1"]
    assert winner("repository", recorded="recorded") == ["inline"]
    assert winner("pyproject.toml", packages=("option",)) == ["declared"]
    assert winner("none", packages=("option",), extra=("clearml",)) == []
    with pytest.raises(InvalidSpec, match=r"takes requirements from uv\.lock"):
        winner("uv.lock")
    for name, line in zip(list(files), ["inline", "locked==1", "listed", "declared"], strict=True):
        assert winner(recorded=" \n") == [line]
        del files[name]
    files["pyproject.toml"] = "[tool.ruff]\n"
    assert make_plans(machine.job(files)).source is None


def test_every_requirements_file_down_to_the_script_counts_and_the_nearest_wins(machine):
    files = {"requirements.txt": "a==1\nb", "x/requirements.txt": "a==2", "x/y/t.py": "", "z/requirements.txt": "c"}
    planned = make_plans(machine.job(files, script="x/y/t.py"))
    assert (planned.source, planned.plans[0].lines) == ("requirements.txt and x/requirements.txt", ["a==2", "b"])


def test_recorded_lists(machine):
    recorded = "clearml==1\n# Conda Packages\npython==3.9\nmkl==2024\n# pip Packages\na == 1\nclearml==2\n"
    [one] = make_plans(machine.job({"requirements.txt": "a==0\nb[x]<2\nc"}, recorded=recorded)).plans
    assert (one.lines, one.optional, one.hints) == (["a==1", "clearml==2"], ["mkl==2024"], ["b<2"])


def test_a_queue_adds_replaces_and_drops(machine):
    queue = {"add": ["a==9", "new"], "replace": {"Open_CV": "headless", "absent": "x"}, "drop": ["pywin32"]}
    [one] = make_plans(
        machine.job(queue=queue, packages=("a==1", "open-cv", "pywin32", "flash_attn"), extra=("e",))
    ).plans
    assert (one.lines, one.late) == (["a==1", "e", "headless", "new"], ["flash-attn"])


def test_a_poetry_project_without_a_lock(machine):
    pyproject = """[tool.poetry]
        name = "p"
        [tool.poetry.dependencies]
        python = "^3.9"
        a = "^0.2.3"
        b = { version = "~1.2", extras = ["x"], python = "<3.11" }
        c = "*"
        d = { version = "1.0", optional = true }
        e = { git = "https://h/e.git", tag = "v1" }
        f = ">= 1, < 2"
    """
    planned = make_plans(machine.job({"pyproject.toml": pyproject}))
    assert planned.python == ">=3.9,<4"
    assert planned.plans[0].lines == [
        "a<0.3,>=0.2.3",
        'b[x]<1.3,>=1.2; python_full_version < "3.11"',
        "c",
        "e @ git+https://h/e.git@v1",
        "f<2,>=1",
    ]


@pytest.mark.parametrize(
    "text", ["[project", "[tool.poetry]\nname = 1", "[project]\ndependencies = 3", '[project]\ndependencies = ["a b"]']
)
def test_a_bad_pyproject_is_named(machine, text):
    with pytest.raises(InvalidSpec, match=r"pyproject\.toml"):
        make_plans(machine.job({"pyproject.toml": text}))


pins = st.dictionaries(
    st.sampled_from(["a", "b-c", "scikit-learn", "x1"]), st.sampled_from(["", "==1", "==1.1", ">=2"])
)


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("keys"))
    return lambda text: cache_key(make_plans(machine.job(recorded=f"#\n{text}")).plans)


@given(pins, st.randoms())
def test_the_key_ignores_spelling_and_order(key, pins, random):
    lines = [
        random.choice([name, name.upper(), name.replace("-", "_")])
        + rule.replace("==", " == ")
        + random.choice(["", " # x", "\r"])
        for name, rule in pins.items()
        for _ in range(random.randint(1, 2))
    ]
    random.shuffle(lines)
    assert key("\n".join(lines)) == key("\n".join(map("".join, pins.items())))


@given(pins, pins)
def test_other_requirements_have_another_key(key, first, second):
    keys = {key("\n".join(map("".join, pins.items()))) for pins in (first, second)}
    assert len(keys) == 1 + (first != second)


@given(
    st.lists(st.sampled_from([*"a1 \n\\#;@=<[]./~'\"\0-", "-r", "-e", "-f", "--hash", "git+", "file:", "://", "#egg="]))
)
def test_any_text_is_read_or_refused(key, pieces):
    try:
        assert key("".join(pieces))
    except InvalidSpec as error:
        assert "line" in error.message or "does not exist" in error.message


@pytest.mark.parametrize(
    ("tail", "asked", "words"),
    [
        ("ModuleNotFoundError: No module named 'cv2'", {}, "opencv-python: add it to the project's requirements.txt"),
        ("/env/bin/python: No module named yaml", {"packages": ("a",)}, "add --package 'pyyaml'"),
        ("ImportError: Missing optional dependency 'xlrd'.", {"recorded": "a"}, "xlrd: add it to the task's installed"),
        ("ModuleNotFoundError: No module named 'distutils'", {}, "another version with --python"),
        ("ModuleNotFoundError: No module named 'keras.engine'", {}, "keras is there"),
    ],
)
def test_advice_on_a_missing_import(tail, asked, words):
    spec = TaskSpec("t", Command("python", ("t.py",)), requirements=Requirements(**asked))
    assert words in missing_import_advice(f"Traceback\n{tail}\n", spec)
    assert missing_import_advice(tail + "\nhandled" * 20, spec) is None


def test_uvs_sources_keep_their_markers_and_extras(machine):
    pyproject = PYPROJECT.replace('"declared"', '"a>=1", "b[x]; os_name == \'posix\'"')
    pyproject += """[tool.uv.sources]
        a = [{ git = "https://h/a.git", marker = "sys_platform == 'linux'" }, { url = "https://h/a.zip", extra = "e" }]
        b = { path = "b" }
    """
    [one] = make_plans(machine.job({"pyproject.toml": pyproject, "b/setup.py": ""})).plans
    assert one.lines == ["a @ git+https://h/a.git ; sys_platform == 'linux'", "a>=1"]
    assert one.local == ["./b[x] ; os_name == 'posix'"]


def test_extras_and_groups_go_by_any_spelling_and_may_name_each_other(machine):
    pyproject = f"""{PYPROJECT}
        [project.optional-dependencies]
        all = ["P[gpu_stuff,all]", "p[old]; python_version < '3'"]
        gpu-stuff = ["a"]
        old = ["b; os_name == 'posix'"]
        [dependency-groups]
        Train_Deps = [{{ include-group = "basics" }}]
        Basics = ["c"]
    """
    queue = {"extras": ["ALL", "absent"], "groups": ["train.deps"]}
    lines = make_plans(machine.job({"pyproject.toml": pyproject}, queue=queue)).plans[0].lines
    assert lines == ["a", 'b; os_name == "posix" and python_version < "3"', "c", "declared"]


@pytest.mark.parametrize("place", ["./sub", "file:sub", "file:///${PROJECT_ROOT}/sub", "{root:uri}/sub"])
def test_a_named_folder_is_the_repositorys_own(machine, place):
    files = {"pyproject.toml": PYPROJECT.replace("declared", f"own[x] @ {place}"), "sub/setup.py": ""}
    [one] = make_plans(machine.job(files)).plans
    assert (one.lines, one.local) == ([], ["./sub[x]"])


def test_an_explicit_index_counts_only_where_a_source_names_it(machine):
    indexes = ", ".join(f'{{ name = "{name}", url = "https://h/{name}", explicit = true }}' for name in ("cpu", "gpu"))
    sources = '[{ index = "cpu", extra = "cpu" }, { index = "gpu", extra = "gpu" }]'
    files = {"pyproject.toml": f"{PYPROJECT}[tool.uv]\nindex = [{indexes}]\nsources.declared = {sources}"}
    assert make_plans(machine.job(files)).plans[0].options == []
    assert make_plans(machine.job(files, queue={"extras": ["cpu"]})).plans[0].options == [
        "--extra-index-url https://h/cpu"
    ]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ('uv.index = [{url = "a://", default = true}, {url = "b://"}]', "--extra-index-url b:// --index-url a://"),
        ('uv.index = [{url = "a://", default = true, explicit = true}]', "--index-url a://"),
        ('uv.index = [{url = "a://", default = true}, {url = "PUBLIC"}]', "--extra-index-url a://"),
        ('uv.index = [{url = "PUBLIC", default = true}, {url = "b://"}]', "--extra-index-url b://"),
        ('uv.index = [{url = "wheels", default = true, format = "flat"}]', "--find-links ./wheels --no-index"),
        ('uv = {index-url = "a://", extra-index-url = ["b://"]}', "--extra-index-url b:// --index-url a://"),
        ('poetry.source = [{url = "a://", priority = "primary"}]', "--index-url a://"),
        ('poetry.source = [{url = "a://", priority = "primary"}, {name = "PyPI"}]', "--extra-index-url a://"),
        ('poetry.source = [{url = "a://", priority = "supplemental"}]', "--extra-index-url a://"),
    ],
)
def test_which_of_a_projects_indexes_is_the_main_one(machine, table, options):
    table = table.replace("PUBLIC", public_index(machine.job().setup))
    assert (
        " ".join(make_plans(machine.job({"pyproject.toml": f"{PYPROJECT}[tool]\n{table}"})).plans[0].options) == options
    )


def test_a_list_that_names_the_machines_index_keeps_its_login():
    indexes = Indexes({"index-url": "https://me:word@h/simple/"}, ["--index-url https://h/simple"])
    assert indexes.lines() == ["--index-url https://me:word@h/simple/"]


def test_the_default_index_in_a_lock_stands_for_this_sites_own(machine):
    job = machine.job()
    default = public_index(job.setup)
    assert default in subprocess.check_output(
        [sys.executable, "-m", "pip", "--isolated", "install", "--help"], text=True, env={"PIP_CONFIG_FILE": os.devnull}
    )
    lock = f'{PYLOCK}index = "{default}/"\n[[packages]]\nname = "b"\nversion = "1"\nindex = "https://own/simple"\n'
    assert make_plans(machine.job({"pylock.toml": lock})).plans[0].options == ["--extra-index-url https://own/simple"]


def test_pytorchs_index_comes_after_the_default_one(machine):
    options = ["--extra-index-url https://h/whl/cpu", "--extra-index-url https://own"]
    assert Indexes({}, options, uv_path()).lines() == [
        "--extra-index-url https://own",
        f"--extra-index-url {public_index(machine.job().setup)}",
        "--index-url https://h/whl/cpu",
    ]
    assert Indexes({}, options).lines() == options  # pip looks in all of them


def test_a_setup_py_counts_where_there_is_nothing_else(machine):
    files = {"setup.py": "setup(install_requires=['a'])", "pyproject.toml": "[tool.black]"}
    planned = make_plans(machine.job(files))
    assert (planned.source, planned.plans[0].local) == ("setup.py", ["-e ."])
    assert make_plans(machine.job(files, activated="/env/bin/python")).empty
    assert make_plans(machine.job({"setup.cfg": "[flake8]"})).empty


def test_what_debians_pip_freeze_makes_up_is_left_out(machine):
    planned = make_plans(machine.job({"requirements.txt": "a==1\npkg-resources==0.0.0"}))
    assert planned.plans[0].lines == ["a==1"]
    assert "pkg-resources" in planned.remarks[0]


@pytest.mark.parametrize(
    ("text", "can_change"),
    [
        ("a==1\nb @ git+https://h/b.git\nhttps://h/c-1-py3-none-any.whl\nd @ https://h/d.zip#sha256=0", False),
        ("a==1.*", True),
        ("a @ https://h/archive/main.zip", True),
        ("-r https://h/requirements.txt", True),
        ("-e .", True),
    ],
)
def test_which_lists_are_resolved_again(machine, text, can_change):
    assert make_plans(machine.job({"requirements.txt": text})).can_change == can_change


def test_a_conda_file_is_not_taken_for_a_list(machine):
    with pytest.raises(InvalidSpec, match="is a conda environment"):
        make_plans(machine.job({"environment.yml": "name: a"}, file="environment.yml"))
