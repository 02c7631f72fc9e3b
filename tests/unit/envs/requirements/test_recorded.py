"""A ClearML task's lists, from the server's document through real installers and back."""

import msgspec
import pytest
from msgspec.structs import asdict

from task_agent.clearml.source.package_lists import PackageLists, read_lists, with_frozen_lists
from task_agent.envs.plan.packages import make_plans
from task_agent.envs.requirements.conda_selection import select_conda_lists
from task_agent.model.attempt import Facts
from task_agent.model.errors import PrepareFailed
from task_agent.model.task import Provenance
from tests.rigs.environments import build_sdist, project_files, serve, user_environment
from tests.support.wheels import build_wheel


def read(stored):
    return read_lists(msgspec.convert(stored, PackageLists))


def written_back(stored, pip=(), conda=()):
    return with_frozen_lists(stored, read(stored), Facts(packages=tuple(pip), conda_packages=tuple(conda)))


@pytest.fixture
def run(machine):
    machine.wheel("numeric", "1.0")
    machine.wheel("numeric", "2.0")
    machine.wheel("frames", requires=["numeric>=2"])
    return lambda stored, *files, **options: machine.prepare(*files, **options, **asdict(read(stored)))


OURS = written_back({"pip": "numeric"}, ["numeric==1.0"])
WITHOUT_DIGEST = {"pip": ["numeric==1.0"], "org_pip": "numeric"}  # clearml-agent's, or our first release's


@pytest.mark.parametrize(
    ("stored", "provenance"),
    [
        ({"pip": "a"}, Provenance.WRITTEN),
        ({"pip": ["a==1"]}, Provenance.WRITTEN),
        (OURS, Provenance.FROZEN),
        ({**OURS, "pip": "# saved by the web UI\r\nNumeric==1.0\r\n"}, Provenance.FROZEN),
        ({**OURS, "pip": ["numeric==2.0"]}, Provenance.EDITED),
        ({**OURS, "pip": ""}, Provenance.EDITED),
        (WITHOUT_DIGEST, Provenance.PRESUMED_FROZEN),
        ({"pip": ["a==1 # b", "", ".", "c @ file:///c", "d.whl"], "org_pip": ""}, Provenance.PRESUMED_FROZEN),
        ({**WITHOUT_DIGEST, "pip": "numeric==1.0"}, Provenance.EDITED),
        ({**WITHOUT_DIGEST, "pip": ["numeric==1.0", "frames"]}, Provenance.EDITED),
    ],
)
def test_who_wrote_a_list(stored, provenance):
    assert read(stored).provenance is provenance


@pytest.mark.parametrize("frozen", [OURS, WITHOUT_DIGEST], ids=["ours", "without a digest"])
@pytest.mark.parametrize("form", ["\n".join, list], ids=["text", "array"])
@pytest.mark.parametrize("edit", [["numeric==1.99"], ["numeric==1.0", "frames==1.0"]], ids=["absent", "conflict"])
def test_an_edit_that_cannot_be_met_fails(run, frozen, form, edit):
    with pytest.raises(PrepareFailed, match="could not install"):
        run({**frozen, "pip": form(edit)}, queue={"installer": "uv"})


@pytest.mark.parametrize("source", ["auto", "original"])
def test_an_edit_gets_its_dependencies_and_becomes_the_original(run, source):
    edited = {**OURS, "pip": "frames"}
    task = run(edited, queue={"source": source})
    assert (task.version("numeric"), task.facts.substitutions) == ("2.0", ())
    after = written_back(edited, task.facts.packages)
    assert (after["pip"], after["org_pip"]) == (["frames==1.0", "numeric==2.0"], "frames")
    assert written_back(after, task.facts.packages) == after


def test_an_edit_made_since_the_task_was_read_is_left_alone():
    stored = {"pip": "edited after a reset"}
    assert with_frozen_lists(stored, read({"pip": "a"}), Facts(packages=("a==1",))) == stored


def test_our_own_freeze_is_installed_as_it_stands_or_gives_way(run, machine):
    conflicting = run(written_back({"pip": "frames"}, ["frames==1.0", "numeric==1.0"]))
    assert (conflicting.version("numeric"), conflicting.facts.substitutions) == ("1.0", ())
    for _ in range(2):  # built, then reused
        withdrawn = run(written_back({"pip": "numeric"}, ["numeric==0.1"]), queue={"installer": "uv"})
        assert withdrawn.version("numeric") == "2.0"
        assert "original list" in withdrawn.facts.substitutions[0]
    with serve(machine.root) as (gone, _):
        del machine.variables["PIP_NO_INDEX"]
        machine.variables["UV_HTTP_RETRIES"] = "0"
    with pytest.raises(PrepareFailed, match="check the network"):
        run(written_back({"pip": "numeric"}, [f"-i {gone}", "numeric==0.1"]))


@pytest.mark.parametrize(
    "line",
    [
        "elsewhere @ file:///other/machine/elsewhere-1.0-py3-none-any.whl",
        "-e /other/machine/project",
        "windows-only==1.0",
        "other-python==1.0",
        "numeric==1.0+ubuntu1",
        "needs-headers==1.0",
    ],
)
def test_a_freeze_without_a_digest_gives_way_to_the_other_machines_obstacles(run, machine, line):
    machine.wheel("windows-only", tag="py3-none-win_amd64")
    machine.wheel("other-python", tag="cp36-cp36m-linux_x86_64")
    build_sdist(machine.wheels, "needs_headers", at_build="raise SystemExit('no such header')")
    task = run({"pip": [line], "org_pip": "frames"})
    assert task.version("frames") == "1.0"
    assert "original list" in task.facts.substitutions[0]


def test_an_edit_that_names_a_missing_file_does_not_give_way(run):
    for frozen in (OURS, WITHOUT_DIGEST):
        with pytest.raises(PrepareFailed, match="no such file or folder"):
            run({**frozen, "pip": "numeric @ file:///absent/numeric-1.0+fork-py3-none-any.whl"})


def test_a_freeze_that_pins_the_repositorys_package_gets_it_from_the_checkout(run, machine):
    machine.wheel("own", files={"own.py": "VERSION = 'from the index'"})
    task = run({"pip": ["own==1.0 # as Poetry shows it"], "org_pip": "."}, project_files("own", "VERSION = 'mine'"))
    assert task.version("own") == "mine"


def test_a_freeze_of_an_image_whose_packages_disagree_can_be_edited(run, machine):
    wheels = [machine.wheels / f"{name}-1.0-py3-none-any.whl" for name in ("frames", "numeric")]
    image = user_environment(machine.root / "image", *wheels)
    machine.wheel("plots")
    task = run({**OURS, "pip": "frames==1.0\nnumeric==1.0\nplots"}, existing_python=image)
    assert (task.version("numeric"), task.version("plots")) == ("1.0", "1.0")
    build_wheel(machine.wheels, "numeric", "0.5")
    with pytest.raises(PrepareFailed, match="could not install"):
        run({**OURS, "pip": "frames==1.0\nnumeric==0.5"}, existing_python=image, queue={"installer": "uv"})


def test_what_is_added_to_a_complete_list_is_resolved_against_it(run, machine):
    pylock = {"pylock.toml": 'lock-version = "1.0"\n[[packages]]\nname = "numeric"\nversion = "1.0"\n'}
    with pytest.raises(PrepareFailed, match="could not install"):
        machine.prepare(pylock, file="pylock.toml", packages=("frames",), queue={"installer": "uv"})
    with pytest.raises(PrepareFailed, match="could not install"):
        machine.prepare(pylock, queue={"add": ["frames"], "installer": "uv"})


def test_only_what_conda_provided_is_optional(machine):
    def optional(text, **stored):
        block = f"# Conda Packages\n\n{text}\n\n# pip Packages\n\nother==1\n"
        return make_plans(machine.job(**asdict(read({"pip": block, **stored})))).plans[0].optional

    assert optional("mkl==1\nnumeric==1.99", conda="mkl==1\nnumeric==1.0") == ["mkl==1"]
    assert optional("numeric==1.99", org_pip="numeric") == []
    assert make_plans(machine.job({"requirements.txt": "# conda packages\nnumeric"})).plans[0].lines == ["numeric"]


def test_pygobject_is_optional_by_default(run):
    task = run({"pip": "PyGObject == 3.42.1\nframes"})
    assert task.version("frames") == "1.0"
    assert "pygobject==3.42.1 is optional" in task.facts.substitutions[0]


@pytest.mark.parametrize("source", ["none", "requirements.txt"])
def test_a_queue_that_overrules_the_tasks_packages_says_so(machine, source):
    planned = make_plans(machine.job({"requirements.txt": "a"}, packages=("b",), queue={"source": source}))
    assert "--package and --requirements are not used" in planned.substitutions[0]


def test_what_a_queue_replaces_or_drops_is_a_substitution(machine):
    planned = make_plans(machine.job(recorded="a==1\nb\nc", queue={"replace": {"A": "a==2"}, "drop": ["b", "absent"]}))
    assert [text.split()[0] for text in planned.substitutions] == ["a==1", "b"]


CONDA = written_back({"conda": "tool"}, conda=["tool==1", "libgcc==2"])
EXPORT = '{"dependencies": ["tool=1=h0"]}'


@pytest.mark.parametrize(
    ("stored", "candidates"),
    [
        (CONDA, [("tool==1", "libgcc==2"), ("tool",)]),
        ({**CONDA, "conda": ["tool==9"], "conda_env_json": EXPORT, "pip": "a"}, [("tool==9",)]),
        ({"conda": ["tool==1", "libgcc==2"], "org_conda": "tool"}, [("tool==1", "libgcc==2"), ("tool==1",)]),
        ({"conda": ["own==1", "libgcc==2"], "org_conda": ""}, [("own==1", "libgcc==2"), ("own==1",)]),
        ({"conda": "tool==9", "pip": "a"}, [("tool==9",)]),
        ({"conda": "a == 1", "pip": "a == 1"}, [("a==1",), ("own",), ()]),
        (
            {"conda": "a==1", "pip": "# Conda Packages\na==9\n# pip Packages\n", "org_pip": "a"},
            [("a==9",), ("own",), ()],
        ),
    ],
)
def test_what_may_stand_in_for_a_conda_list(machine, stored, candidates):
    job = machine.job({"environment.yml": "dependencies: [own]"}, **asdict(read(stored)))
    assert [found.specs for found in select_conda_lists(job, "3.12")] == candidates


def test_an_edited_conda_list_outlives_the_export():
    after = written_back({**CONDA, "conda": "tool==2", "conda_env_json": EXPORT}, conda=["tool==2", "libgcc==2"])
    assert (after["org_conda"], read(after).conda_export) == ("tool==2", None)
