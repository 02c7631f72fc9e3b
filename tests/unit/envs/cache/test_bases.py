"""Sharing bases between tasks, and keeping each task's changes to itself."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from task_agent import envs
from task_agent.envs.install.program import PortableProgram
from task_agent.envs.portable.cache import compile_bytecode
from task_agent.model.errors import PrepareFailed
from task_agent.node.disk.files import remove_tree, walk
from tests.rigs.environments import Machine, Prepared, build_sdist, serve, user_environment, write_files
from tests.support.waiting import wait_for

TOOL = {
    "tool.py": "import sys\nVERSION = '1.0'\ndef main():\n    print(sys.prefix)\n",
    "tool-1.0.data/scripts/native": "#!/bin/sh\necho native\n",
    "tool-1.0.data/data/share/tool/template": "old",
    "tool.pth": "import os; os.environ['PTH_RAN'] = '1'\n",
}
EDIT = "import os, toy; os.chmod(toy.__file__, 0o644); open(toy.__file__, 'a').write('VERSION = 666')"


def test_a_second_task_reuses_the_base_and_starts_no_process(machine, monkeypatch):
    machine.wheel("toy", requires=["below"])
    machine.wheel("below")
    first = machine.prepare({"requirements.txt": "toy"})
    assert "packages from requirements.txt: building" in first.log
    assert (first.facts.packages, first.facts.environment_reused) == (("below==1.0", "toy==1.0"), False)
    wait_for(lambda: (first.base / ".notes/compiled").exists(), "bytecode")
    assert list(first.base.glob("lib/*/site-packages/toy/__pycache__/*.pyc"))
    assert not any(entry.stat().st_mode & 0o222 for entry in walk(first.base / "lib", skip=("__pycache__",)))
    first.end()
    with monkeypatch.context() as patched:
        patched.delattr(subprocess, "Popen")
        second = machine.prepare(packages=("Toy",))
    assert (second.base, second.facts.environment_reused, second.version("below")) == (first.base, True, "1.0")
    assert second.log.count("\n") == 1

    machine.wheel("more")
    third = machine.prepare(packages=("toy", "more"))
    for pattern in ("toy/__init__.py", "toy/__pycache__/*.pyc"):
        [mine], [theirs] = (base.glob(f"lib/*/site-packages/{pattern}") for base in (third.base, first.base))
        assert mine.samefile(theirs)


def test_what_the_script_imports_is_compiled_first(machine):
    modules = {f"toy/{name}.py": "" for name in ("a_unused", "lazy", "x", "y", "sub/__init__", "sub/z", "tests/test")}
    first = "from . import (x as why,\n    y)\nfrom toy.sub import z\ndef later():\n    import toy.lazy\n"
    machine.wheel("toy", files={**modules, "toy/__init__.py": first})
    task = machine.prepare({"main.py": "import os, helper  # ours", "helper.py": "import toy"}, packages=("toy",))
    [site] = task.base.glob("lib/*/site-packages")
    found = [os.path.relpath(path, site) for path in compile_bytecode.imported((f"{task.job.cwd}/main.py",), str(site))]
    assert found == [f"toy/{name}.py" for name in ("__init__", "x", "y", "sub/__init__", "sub/z")]
    wait_for(lambda: (task.base / ".notes/compiled").exists(), "bytecode")
    compiled = {path.name.partition(".")[0]: path.stat().st_mtime_ns for path in site.glob("toy/**/*.pyc")}
    assert set(compiled) == {"__init__", "a_unused", "lazy", "x", "y", "z"}
    assert compiled["z"] <= compiled["a_unused"] or len(os.sched_getaffinity(0)) > 2  # else several work at once


@pytest.mark.parametrize("killed", [False, True])
def test_several_processes_share_the_compiling(tmp_path, killed):
    names = [f"m{number}" for number in range(30)]
    write_files(tmp_path, {f"site/{name}.py": "" for name in names} | {"site/broken.py": "def"})
    (tmp_path / "main.py").write_text(f"import {', '.join(names[::-2])}")
    on_five_processors = f"""if True:
        import os, py_compile, runpy
        os.sched_getaffinity = lambda _: range(5)
        first, compile = os.getpid(), py_compile.compile
        def noted(*args, **options):
            if {killed} and os.getpid() != first:
                os.kill(os.getpid(), 9)
            os.write(1, b"%d " % os.getpid())
            return compile(*args, **options)
        py_compile.compile = noted
        os.sched_setscheduler = lambda *_: None
        runpy.run_path({compile_bytecode.__file__!r}, run_name="__main__")"""
    places = [tmp_path / name for name in ("site", "lock", "done")] + [tmp_path / "main.py"]
    compilers = subprocess.check_output([sys.executable, "-ISc", on_five_processors, *places]).split()
    assert (tmp_path / "done").exists() != killed
    if not killed:
        assert len(set(compilers)) == 4
        assert {path.name.partition(".")[0] for path in tmp_path.glob("site/__pycache__/*")} == set(names)


def test_eight_tasks_share_one_probe_and_one_build(machine, monkeypatch):
    verbs, call = [], PortableProgram.call
    monkeypatch.setattr(
        PortableProgram, "call", lambda self, verb, *rest: verbs.append(verb) or call(self, verb, *rest)
    )
    machine.wheel("toy")
    jobs = [machine.job(packages=("toy",)) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        prepared = list(pool.map(lambda job: Prepared(job, envs.prepare(job)), jobs))
    assert sorted(one.facts.environment_reused for one in prepared) == [False] + [True] * 7
    assert len({one.base for one in prepared}) == 1
    assert verbs == ["probe", "base"]


@pytest.mark.parametrize("below", ["base", "user's environment"])
def test_the_layer_has_what_is_below_and_keeps_what_pip_installs(tmp_path, below):
    (root := tmp_path / "a café").mkdir()
    machine = Machine(root)
    machine.variables["PIP_FIND_LINKS"] = machine.wheels.as_uri()
    wheel = machine.wheel("tool", files=TOOL, scripts={"tool": "tool:main"})
    existing_python = user_environment(root / "own", wheel) if below != "base" else None
    task = machine.prepare(packages=("tool==1.0",), existing_python=existing_python)
    assert task.sh("tool") == str(task.job.folder.layer) == task.sh("echo $VIRTUAL_ENV")
    assert task.sh('"$VIRTUAL_ENV/bin/native"; cat "$VIRTUAL_ENV/share/tool/template"') == "native\nold"
    assert task.python("import os; print(os.environ['PTH_RAN'])") == "1"
    newer = {
        name.replace("1.0", "2.0"): text.replace("1.0", "2.0").replace("old", "new") for name, text in TOOL.items()
    }
    machine.wheel("tool", "2.0", files=newer, scripts={"tool": "tool:main"})
    assert task.sh('pip install -q tool==2.0 && cat "$VIRTUAL_ENV/share/tool/template"') == "new"
    assert task.version("tool") == "2.0"
    task.end()
    later = machine.prepare(packages=("tool==1.0",), existing_python=existing_python)
    assert (later.facts.environment_reused, later.version("tool")) == (True, "1.0")
    assert later.sh('cat "$VIRTUAL_ENV/share/tool/template"') == "old"


def test_pip_in_a_task_builds_in_isolation_from_the_base(machine):
    machine.wheel("toy")
    build_sdist(machine.wheels, "fresh", at_build="import importlib.util as u; assert not u.find_spec('toy')")
    task = machine.prepare(packages=("toy",))
    task.sh("pip install -q fresh")
    assert task.version("fresh") == "1.0"


def test_no_requirements_need_no_index_and_see_nothing_of_the_agent(machine):
    with serve(machine.wheels) as (url, asked):
        machine.variables = {"PATH": "/usr/bin:/bin", "PIP_INDEX_URL": url}
        task = machine.prepare()
    assert asked == []
    assert task.facts.packages == ()
    assert (
        task.python("import importlib.util as u; print(u.find_spec('msgspec'), u.find_spec('task_agent'))")
        == "None None"
    )
    assert task.sh("python -m pip --version").startswith("pip ")


@pytest.mark.parametrize("how", ["ends", "still runs", "its worker dies"])
def test_an_edit_reaches_no_later_task(machine, how):
    for name in ("toy", "other", "third"):
        machine.wheel(name)
    sibling = machine.prepare(packages=("toy", "other"))
    sibling.end()
    vandal = machine.prepare(packages=("toy",))
    vandal.python(EDIT)
    assert vandal.version("toy") == "666"
    if how == "ends":
        vandal.end()
        assert not vandal.base.exists()
    elif how == "its worker dies":
        remove_tree(vandal.job.folder.private)
    for packages in [("toy", "third"), ("toy", "other"), ("toy",)]:
        assert machine.prepare(packages=packages).version("toy") == "1.0"
    if how == "still runs":
        assert vandal.version("toy") == "666"


def test_an_edit_to_what_came_from_a_wheel_file_reaches_no_later_task(machine):
    packages = (str(machine.wheel("toy")),)
    first = machine.prepare(packages=packages)
    first.python(EDIT)
    first.end()
    assert machine.prepare(packages=packages).version("toy") == "1.0"


def test_a_task_ends_cleanly_after_the_bases_were_deleted_by_hand(machine):
    task = machine.prepare()
    remove_tree(task.base.parent)
    task.end()
    assert not machine.prepare().facts.environment_reused


def test_a_file_that_a_task_adds_reaches_no_later_task(machine):
    machine.wheel("toy")
    first = machine.prepare(packages=("toy",))
    first.python("import os, toy; os.chmod(toy.__path__[0], 0o755); open(toy.__path__[0] + '/added.py', 'w')")
    first.end()
    assert (
        machine.prepare(packages=("toy",)).python("import os, toy; print('added.py' in os.listdir(*toy.__path__))")
        == "False"
    )


def test_damage_repairs_itself(machine):
    machine.wheel("toy")
    first = machine.prepare(packages=("toy",))
    first.end()
    [package] = first.base.glob("lib/*/site-packages/toy")
    package.parent.chmod(0o755)
    remove_tree(package)
    for archive in machine.paths.cache.glob("uv/*/archive-v*/*"):
        remove_tree(archive)
    assert machine.prepare(packages=("toy",)).version("toy") == "1.0"


def test_unpinned_names_are_resolved_again_after_refresh(machine):
    machine.wheel("toy")
    running, pinned = machine.prepare(packages=("toy",)), machine.prepare(packages=("toy==1.0",))
    machine.wheel("toy", "2.0")
    assert machine.prepare(packages=("toy",)).version("toy") == "1.0"
    assert machine.prepare(packages=("toy",), queue={"refresh": 0}).version("toy") == "2.0"
    assert machine.prepare(packages=("toy",)).version("toy") == "2.0"
    assert running.version("toy") == "1.0"
    assert machine.prepare(packages=("toy==1.0",), queue={"refresh": 0}).base == pinned.base


def test_a_failed_build_leaves_nothing_behind(machine):
    with pytest.raises(PrepareFailed, match="could not install"):
        machine.prepare(packages=("toy",))
    assert not [name for name in os.listdir(machine.paths.cache / "envs") if "." not in name]
    machine.wheel("toy")
    assert machine.prepare(packages=("toy",)).version("toy") == "1.0"


@pytest.mark.parametrize("packages", [("light",), ("vision", "heavy==1.4.0a0+abc"), ("vision", "heavy==1.4.0")])
def test_a_vendors_build_stands_for_its_release(machine, packages):
    own = [machine.wheel("heavy", "1.4.0a0+abc"), machine.wheel("vision", requires=["heavy (==1.4.0a0+abc)"])]
    python = user_environment(machine.root / "own", *own)
    for wheel in own:
        wheel.unlink()
    machine.wheel("heavy", "2.0")
    machine.wheel("light", requires=["heavy>=1.4.0"])
    task = machine.prepare(packages=packages, existing_python=python)
    assert task.version("heavy") == "1.4.0a0+abc"
    assert len(task.facts.substitutions) == ("heavy==1.4.0a0+abc" not in packages)


def test_a_users_environment_is_built_upon_and_never_changed(machine):
    (own := machine.root / "own-wheels").mkdir()
    for wheel in (machine.wheel("kept", "1.0+site"), machine.wheel("old")):
        wheel.rename(own / wheel.name)
    python = user_environment(machine.root / "own", *own.iterdir())
    before = {entry.path for entry in walk(python.parents[1], skip=("__pycache__",))}
    machine.wheel("old", "2.0")
    machine.wheel("top", requires=["kept", "old>=2"])
    task = machine.prepare(packages=("top", "kept==1.0+other"), existing_python=python)
    assert task.facts.packages == ("kept==1.0+site", "old==2.0", "top==1.0")
    assert task.facts.substitutions == ("kept==1.0+other is met by 1.0+site, which is already there",)
    assert (task.version("kept"), task.version("old")) == ("1.0+site", "2.0")
    assert not list(task.base.glob("lib/*/site-packages/kept*"))
    assert {entry.path for entry in walk(python.parents[1], skip=("__pycache__",))} == before

    activated = machine.prepare(activated=str(python))
    assert "activated environment" in activated.log
    assert activated.version("old") == "1.0"
    assert machine.prepare({"requirements.txt": "old"}, activated=str(python)).version("kept") is None
    subprocess.run([envs.uv_path(), "pip", "uninstall", "-q", "--no-cache", "-p", python, "old"], check=True)
    assert machine.prepare(activated=str(python)).facts.packages == ("kept==1.0+site",)
    with pytest.raises(PrepareFailed, match=r"asks for Python 3\.7, and the environment at"):
        machine.prepare(python="3.7", existing_python=python)
