"""Which folders count as a task's own."""


def test_a_folder_that_has_a_new_tasks_id_is_neither_adopted_nor_deleted(rig):
    for name in ("1", "2", "999999"):
        (rig.paths.tasks / name).mkdir(parents=True)
        (rig.paths.tasks / name / "theirs").touch()
    assert (rig.start().submit(), rig.submit()) == ("1", "2")
    assert not (rig.paths.tasks / "1/theirs").exists()
    rig.remove("2")
    rig.end("1")
    rig.remove("1")
    assert len(list(rig.paths.tasks.glob("[!.]*/theirs"))) == 3
