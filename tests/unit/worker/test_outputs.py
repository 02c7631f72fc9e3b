"""What a task wrote is told from what it was given, and in doubt it is kept. The test writes for the task."""

import os
import time

import pytest

from task_agent.node.disk.files import remove_tree


def outputs(bench, id="1.1"):
    bench.finish(id)
    return [os.path.relpath(path, bench.folder(id).tree) for path in bench.progress(id).outputs]


def test_an_untouched_checkout_is_deleted_with_its_bytecode(bench):
    bench.run("1.1")
    (cache := bench.folder("1.1").code / "__pycache__").mkdir()
    (cache / "train.cpython-311.pyc").touch()
    assert outputs(bench) == []
    assert (os.listdir(bench.folder("1.1").tree), bench.progress("1.1").kept_files) == ([], False)


def test_a_rewrite_with_the_same_size_and_an_old_time_is_seen(bench):
    bench.run("1.1")
    path = bench.folder("1.1").code / "train.py"
    before = path.stat()
    path.write_bytes(b"GIVEN")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert outputs(bench) == ["1/code/train.py"]


def test_no_time_has_a_say(bench):
    """To a check of which is newer, this looks like a clock that stepped back after the launch."""
    bench.run("1.1")
    os.utime(bench.folder("1.1").inventory, (time.time() + 60,) * 2)
    (path := bench.folder("1.1").code / "model.pt").write_text("weights")
    os.utime(path, (0, 0))
    assert outputs(bench) == ["1/code/model.pt"]


@pytest.mark.parametrize(
    "damage", [os.unlink, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"\xc1")]
)
def test_without_its_inventory_everything_is_kept(bench, damage):
    bench.run("1.1")
    damage(bench.folder("1.1").inventory)
    assert outputs(bench) == ["1/code/train.py"]


NAMES = ["backend/a", "private/a", "env/a", "progress.json", "task.log", "secrets", "launched", "../a", "../2/code/a"]


def test_every_name_beside_and_above_the_code_is_the_tasks(bench):
    bench.run("1.1")
    paths = [bench.folder("1.1").workspace / name for name in NAMES]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert sorted(outputs(bench)) == sorted(os.path.normpath(f"1/{name}") for name in NAMES)
    assert {path.read_text() for path in paths} == {"mine"}
    bench.run("1.2")
    assert outputs(bench, "1.2") == []
    assert [path.read_text() for path in bench.folder("1.2").workspace.glob("code-before-*/a")] == ["mine"]


def test_a_file_in_the_place_of_a_later_attempts_folder_is_moved_aside(bench):
    bench.run("1.1")
    bench.folder("1.2").workspace.write_text("mine")
    bench.finish("1.1")
    bench.run("1.2")
    assert [path.read_text() for path in bench.folder("1.2").tree.glob("2-before-*")] == ["mine"]


def test_a_link_to_a_given_file_keeps_that(bench):
    bench.run("1.1")
    (link := bench.folder("1.1").output / "best.py").symlink_to(bench.folder("1.1").code / "train.py")
    assert (outputs(bench), link.read_text()) == (["output/best.py"], "given")


def test_a_file_in_its_environment_is_kept_but_is_no_output(bench):
    bench.run("1.1")
    (layer := bench.folder("1.1").layer).mkdir()
    (layer / "downloaded").touch()
    assert (outputs(bench), bench.progress("1.1").kept_files, os.listdir(layer)) == ([], True, ["downloaded"])


def test_what_it_wrote_into_another_tasks_tree_is_listed(bench):
    bench.run("1.1")
    (bench.folder("1.1").output / "first").touch()
    bench.finish("1.1")
    bench.run("2.1", links={"out": str(bench.folder("1.1").output)})
    (bench.folder("2.1").code / "out/second").touch()
    assert outputs(bench, "2.1") == ["../1/output/second"]


def test_a_folder_deeper_than_any_path_is_kept_and_can_be_removed(bench):
    bench.run("1.1")
    folder = os.open(code := bench.folder("1.1").code, os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("deeper", dir_fd=folder)
        folder, above = os.open("deeper", os.O_RDONLY, dir_fd=folder), folder
        os.close(above)
    os.close(os.open("model.pt", os.O_CREAT, dir_fd=folder))
    os.close(folder)
    [listed] = outputs(bench)
    assert listed.startswith("1/code/deeper/deeper/")
    remove_tree(code)
    assert not code.exists()
