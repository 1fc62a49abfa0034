"""Saving changes a file's content, and nothing else about it."""

import os
import stat
from pathlib import Path

import pytest

from tfagents_lite.system.atomic import replacing


def write(path, text="new"):
    with replacing(path) as draft:
        draft.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_the_mode_stays_and_the_time_moves_on(mode, tmp_path):
    write(path := tmp_path / "file", "old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    write(path)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)
    assert path.stat().st_mtime > 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_stays(tmp_path):
    write(path := tmp_path / "file", "old")
    os.chown(path, 1234, 5678)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("exists", [True, False])
def test_a_chain_of_links_stays_and_its_target_is_replaced(exists, tmp_path):
    target = tmp_path / "store/blob"
    if exists:
        write(target, "old")
    (tmp_path / "middle").symlink_to("store/blob")
    (link := tmp_path / "latest.keras").symlink_to("middle")
    with replacing(link) as draft:
        assert draft.suffix == ".keras", "writers choose their format by it"
        draft.write_text("new")
    assert (os.readlink(link), target.read_text(), os.listdir(target.parent)) == ("middle", "new", ["blob"])


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(link)
        assert reader.read() == "new" and pipe.is_fifo()


def test_an_error_leaves_the_old_file_and_no_draft(tmp_path):
    write(path := tmp_path / "file", "old")
    with pytest.raises(KeyError), replacing(path) as draft:
        draft.write_text("half")
        raise KeyError
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])


@pytest.mark.parametrize(
    ("name", "wording"), [("folder", "is a folder"), ("loop", "loop of links"), ("s3://bucket/a", "not a local path")]
)
def test_a_path_that_cannot_work_is_refused_before_the_work(name, wording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    with pytest.raises((OSError, ValueError), match=wording), replacing(Path(name)):
        pytest.fail("The block ran.")
    assert sorted(os.listdir()) == ["folder", "loop"]
