"""Clones of a finished task, with their packages as they are or edited."""

from tests.support.wheels import build_wheel

SCRIPT = "import numeric\nprint('got', numeric.VERSION)\n"


def clone(clearml, task, pip=None):
    """`pip` is saved as the web UI saves an edit: as text, beside the other keys."""
    new = clearml.call("tasks.clone", task=task["id"], new_task_name="clone")["id"]
    if pip is not None:
        clearml.call("tasks.edit", task=new, script={"requirements": {**task["script"]["requirements"], "pip": pip}})
    return clearml.wait(clearml.enqueue(new))


def test_an_edit_to_a_clone_is_installed_or_fails_and_is_never_lost(agent, clearml):
    build_wheel(agent.wheels, "numeric", "1.0")
    clearml.start(agent, "packages.installer = uv")
    first = clearml.wait(clearml.submit(SCRIPT, {"requirements": {"pip": "numeric"}}))
    build_wheel(agent.wheels, "numeric", "2.0")
    build_wheel(agent.wheels, "frames", requires=["numeric>=2"])

    same = clone(clearml, first)
    assert "got 1.0" in clearml.log(same["id"])
    assert same["script"]["requirements"] == first["script"]["requirements"]
    for edit in ("numeric==1.99", "numeric==1.0\nframes"):
        failed = clone(clearml, first, edit)
        assert (failed["status"], failed["script"]["requirements"]["pip"]) == ("failed", edit)
    edited = clone(clearml, first, "numeric\nframes")
    lists = edited["script"]["requirements"]
    assert "got 2.0" in clearml.log(edited["id"])
    assert (lists["pip"], lists["org_pip"]) == (["frames==1.0", "numeric==2.0"], "numeric\nframes")
