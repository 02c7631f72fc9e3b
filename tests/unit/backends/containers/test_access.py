import os

from task_agent_backends.containers import access


def test_what_was_written_deep_in_a_shared_folder_is_found_without_listing_all_of_it(tmp_path, monkeypatch):
    for name in ("images/cats", "runs/old"):
        (tmp_path / name).mkdir(parents=True)
    (new := tmp_path / "runs/old/new").touch()
    for name in (".", "images", "images/cats", "runs"):
        os.utime(tmp_path / name, (0, 0))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert list(access.created_by(tmp_path, os.getuid(), since=1)) == [str(new)]
    counts_subfolders = (tmp_path / "images/cats").stat().st_nlink == 2  # btrfs does not
    assert (str(tmp_path / "images/cats") not in listed) == counts_subfolders
