"""Damage to the list of secrets reveals none of them."""

import pytest

from task_agent.model.logs import Part
from task_agent.node.disk.files import append
from task_agent.node.logs.secret_list import add_secrets
from tests.unit.node.logs.helpers import SECRET, shown

DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut within a line": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "cut at a line": lambda path: path.write_bytes(path.read_bytes().rpartition(b"\n")[0]),
    "zeroed": lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(9)),
    "changed": lambda path: path.write_bytes(path.read_bytes().replace(b"CANARY", b"CANARX")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_log_is_masked_and_whole_with_any_one_file_of_the_list_damaged(folder, damage):
    add_secrets(folder, ["A first one", SECRET])
    append(folder.log(Part.TASK), f"a {SECRET} b".encode())
    for path in folder.secrets.parent.glob("*secrets*"):
        whole = path.read_bytes()
        DAMAGE[damage](path)
        assert shown(folder) == b"a ************ b"
        path.write_bytes(whole)


def test_the_log_is_held_back_when_every_copy_of_the_list_is_damaged(folder):
    add_secrets(folder, [SECRET])
    append(folder.log(Part.TASK), f"a {SECRET} b".encode())
    for path in folder.secrets.parent.glob("*secrets*"):
        path.write_bytes(b"")
    add_secrets(folder, ["a later one"])
    assert shown(folder).startswith(b"\n[task-agent: 16 bytes left out: they may hold secrets")


def test_a_list_in_the_first_stored_format_is_read_and_added_to(folder):
    folder.secrets.write_text(f'\n"{SECRET}"')
    append(folder.log(Part.TASK), f"{SECRET} later".encode())
    assert shown(folder) == b"************ later"
    add_secrets(folder, ["later"])
    assert shown(folder) == b"************ *****"
