"""Project files that are misspelt, mis-encoded or of the wrong shape get a message, and never another list."""

import pytest

from task_agent.envs.plan import python_version
from task_agent.envs.plan.packages import make_plans
from task_agent.envs.requirements.conda_selection import select_conda_lists
from task_agent.model.errors import InvalidSpec
from tests.rigs.environments import log_of

PROJECT = '[project]\nname = "p"\n'
POETRY = '[tool.poetry.dependencies]\na = "1"\n'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pyproject.toml", PROJECT + 'Dependencies = ["a"]', "'Dependencies'.* write 'dependencies'"),
        ("pyproject.toml", PROJECT + 'dependancies = ["a"]', "write 'dependencies'"),
        ("pyproject.toml", PROJECT + 'install_requires = ["a"]', "write 'dependencies'"),
        ("pyproject.toml", PROJECT + 'requires_python = ">=3.12"', "write 'requires-python'"),
        ("pyproject.toml", PROJECT + 'dependencies = "six"', "Expected `array`, got `str`"),
        ("pyproject.toml", PROJECT + '[project.dependencies]\nsix = "1.0"', "Expected `array`, got `object`"),
        ("pyproject.toml", PROJECT + '[project.urls]\ndependencies = ["a"]', "project.urls"),
        ("pyproject.toml", PROJECT + '[build-system]\ndependencies = ["a"]', r"move them below \[project\]"),
        ("pyproject.toml", 'dependencies = ["a"]', r"move them below \[project\]"),
        ("pyproject.toml", '[Project]\ndependencies = ["a"]', "write 'project'"),
        ("pyproject.toml", PROJECT + '[tool.uv.source]\na = {path = "a"}', "write 'sources'"),
        ("pyproject.toml", PROJECT + '[tool.uv]\nconstraint-dependencies = "a"', "Expected `array`"),
        ("pyproject.toml", POETRY.replace("tool", "tools"), "write 'tool'"),
        ("pyproject.toml", POETRY.replace("dependencies", "dependency"), "write 'dependencies'"),
        ("pyproject.toml", POETRY.replace('"1"', '{verison = "1"}'), "write 'version'"),
        ("main.py", '# /// script\n# Dependencies = ["a"]\n# ///\n', "write 'dependencies'"),
        ("main.py", '# /// script\n# dependencies = "six"\n# ///\n', "Expected `array`"),
        ("main.py", '# /// script\n# dependencies = ["a"]\nimport a\n', "must run from"),
        ("main.py", '# /// script\n#dependencies = ["a"]\n# ///\n', "must run from"),
        ("main.py", '#/// Script\n# dependencies = ["a"]\n# ///\n', "must run from"),
        ("pylock.toml", "", r"no \[\[packages\]\]"),
        ("pylock.toml", 'lock-version = "1.0"\n[[package]]\nname = "a"', r"no \[\[packages\]\]"),
        ("uv.lock", "", r"no \[\[package\]\]"),
        ("poetry.lock", '[[package]]\nname = "a"\nversion = "1"', "no pyproject.toml beside it"),
        ("requirements.txt", "a @ https://h/café.zip".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(machine, name, text, message):
    with pytest.raises(InvalidSpec, match=f"{name}.*{message}"):
        make_plans(machine.job({name: text}))


@pytest.mark.parametrize("name", ["Requirements.txt", "requirement.txt", "requirements.txt.txt"])
def test_a_misnamed_list_is_pointed_out(machine, name):
    assert make_plans(machine.job({name: "a"})).remarks[0].startswith(f"{name} is not read")


def test_a_bad_file_beside_a_recorded_list_is_named(machine):
    job = machine.job({"requirements.txt": "a=1", "environment.yml": "Variables: {A: b}"}, recorded="b", conda="b")
    assert "the repository's pins are not used: requirements.txt" in make_plans(job).remarks[0]
    assert select_conda_lists(job, "3.12")[0].specs == ("b",)
    assert "channels and variables are not used: environment.yml" in job.setup.facts.substitutions[0]


def test_keys_that_only_look_alike_pass(machine):
    text = f"""{PROJECT}dependencies = ["a"]
        description = "café"
        dev-dependencies = ["b"]
        [tool.uv]
        no-sources = false
        dev-dependencies = []
        build-constraint-dependencies = []
        index-strategy = "first-index"
        [tool.poe]
    """
    assert make_plans(machine.job({"pyproject.toml": text.encode("cp1252")})).plans[0].lines == ["a"]


@pytest.mark.parametrize("name", ["requirements.txt", "pyproject.toml", "uv.lock", "environment.yml"])
def test_a_link_that_leads_nowhere_is_not_taken_for_no_list(machine, name):
    job = machine.job()
    (job.root / name).symlink_to("../outside")
    with pytest.raises(InvalidSpec, match=name):
        select_conda_lists(job, "3.12") if name.endswith(".yml") else make_plans(job)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Dependencies: [a]", "write 'dependencies'"),
        ("packages: [a]", "write 'dependencies'"),
        ("channel: [own]\ndependencies: [a]", "write 'channels'"),
        ("dependencies: [a]\nvariable: {A: b}", "write 'variables'"),
        ("dependencies: [a]\ndependencies: [b]", "'dependencies' twice"),
        ("dependencies: [a]\npip: [b]", "'- pip:'"),
        ("dependencies: [a, Pip: [b]]", "section 'Pip:'"),
        ("dependencies:\n- a:\n", "section 'a:'"),
        ("variables: {CITY: Köln}".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_environment_file_that_would_be_misread_is_refused(machine, text, message):
    with pytest.raises(InvalidSpec, match=f"environment.yml.*{message}"):
        select_conda_lists(machine.job({"environment.yml": text}), "3.12")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_an_environment_file_as_editors_save_it(machine, encoding):
    text = "name: café\r\nplatforms: [linux-64]\r\ndependencies:\r\n  - a  # für Tests\r\n".encode(encoding)
    assert select_conda_lists(machine.job({"environment.yml": text}), "3.12")[0].specs == ("a",)


@pytest.mark.parametrize(
    "text", [" 3.9.1 \r\n", "# ours\n3.9  # why", "python3.9", "cpython-3.9.1-linux-x86_64-gnu", "3.9.1/envs/ml"]
)
def test_spellings_of_a_python_version(machine, text):
    assert python_version.choices(machine.job({".python-version": text}), python_version.ANY)[0] == "3.9"


def test_a_python_version_that_names_none(machine):
    with pytest.raises(InvalidSpec, match="'3,9', which is no version"):
        python_version.choices(machine.job({".python-version": "3,9"}), python_version.ANY)
    assert python_version.choices(machine.job({".python-version": "3,9"}, python="3.9"), "3.9") == ["3.9"]
    job = machine.job({".python-version": "my-env"})
    assert python_version.choices(job, python_version.ANY) == [python_version.ANY]
    assert "'my-env', which names no version" in log_of(job)
