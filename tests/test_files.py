"""Whatever remat writes goes through one function. A schedule stands for plans and traces here."""

import os
from unittest import mock

import pytest

import remat

SCHEDULE = remat.Schedule.build("gpipe", ranks=2, microbatches=2)


def test_a_read_only_file_is_kept(tmp_path):
    (path := tmp_path / "kept.csv").write_text("old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"kept\.csv: it is read-only"):
        SCHEDULE.save(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize("linked", [False, True])
def test_a_pipe_is_kept(tmp_path, linked):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    with pytest.raises(OSError, match="a pipe, a socket or a device"):
        SCHEDULE.save(link if linked else pipe)
    assert pipe.is_fifo()


def test_a_folder_that_may_not_be_written_is_blamed_by_the_users_name(tmp_path):
    def refuse(scratch, *args, **kwargs):
        raise PermissionError(13, "Permission denied", str(scratch))

    with mock.patch("pathlib.Path.open", refuse), pytest.raises(PermissionError) as caught:
        SCHEDULE.save(tmp_path / "mine.csv")
    assert caught.value.filename == str(tmp_path / "mine.csv")
