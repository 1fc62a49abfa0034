import os
import subprocess
import sys

import pytest

from tfagents_lite import program_cache
from tfagents_lite.program_cache import ProgramCache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cache is only on under Linux")


def run(store, compiler="a", writes=(), **options):
    """What a process finds, which then compiles `writes`."""
    cache = ProgramCache(store, compiler, **options)
    folder = cache.open()
    found = {x.name: x.read_bytes() for x in folder.iterdir()}
    for name, code in dict(writes).items():
        (folder / name).write_bytes(code)
    cache.close()
    return found


def test_programs_reach_the_next_process_with_the_same_compiler_only(tmp_path):
    assert run(tmp_path, writes={"one.pb": b"1"}) == {}
    assert run(tmp_path, writes={"two.pb": b"2"}) == {"one.pb": b"1"}
    assert run(tmp_path) == {"one.pb": b"1", "two.pb": b"2"}
    assert run(tmp_path, "another processor") == {}
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("damaged", [b"", b"co", b"cove"])
def test_a_damaged_program_never_reaches_xla(tmp_path, damaged):
    run(tmp_path, writes={"one.pb": b"code"})
    next(tmp_path.iterdir()).write_bytes(damaged)
    assert run(tmp_path) == {}
    assert not list(tmp_path.iterdir())


def test_the_oldest_programs_go_but_not_from_under_a_running_process(tmp_path):
    run(tmp_path, writes={"old.pb": b"123"})
    os.utime(next(tmp_path.iterdir()), (0, 0))
    running = ProgramCache(tmp_path, "a").open()
    run(tmp_path, writes={"new.pb": b"456"}, most_bytes=5)
    assert run(tmp_path) == {"new.pb": b"456"}
    assert (running / "old.pb").read_bytes() == b"123"


def test_the_folder_of_a_killed_process_is_cleared_and_not_trusted(tmp_path, monkeypatch):
    (ProgramCache(tmp_path, "a").open() / "half.pb").write_bytes(b"co")
    monkeypatch.setattr(program_cache.psutil, "pid_exists", lambda _: False)
    assert run(tmp_path) == {}
    assert not list(tmp_path.iterdir())


def test_a_folder_that_others_can_write_in_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    assert ProgramCache(tmp_path, "a").open() is None


@pytest.mark.parametrize(
    ("flags", "root"),
    [("--tf_xla_persistent_cache_directory=mine", "cache"), ("flags.txt", "cache"), ("", ""), ("", "file")],
)
def test_the_users_own_choice_holds_and_a_folder_that_cannot_be_made_is_no_error(tmp_path, monkeypatch, flags, root):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TF_XLA_FLAGS", flags)
    monkeypatch.setenv("TFAGENTS_LITE_CACHE", root)
    program_cache.turn_on.__wrapped__()
    assert os.environ["TF_XLA_FLAGS"] == flags


def test_a_job_on_another_machine_does_not_use_its_parents_folder(monkeypatch):
    inherited = os.environ.get("TF_XLA_FLAGS", "")
    monkeypatch.setenv("TF_XLA_FLAGS", inherited)
    monkeypatch.setenv("TFAGENTS_LITE_CACHE", "")
    program_cache.turn_on.__wrapped__()
    assert os.environ["TF_XLA_FLAGS"] == inherited
    monkeypatch.setattr(program_cache.platform, "node", lambda: "another")
    program_cache.turn_on.__wrapped__()
    assert "running" not in os.environ["TF_XLA_FLAGS"]


@pytest.mark.exhaustive
def test_xla_writes_into_a_cache_whose_path_has_a_space(tmp_path):
    script = (
        "import tfagents_lite as rl; rl.schedules; import tensorflow as tf;"
        "tf.function(lambda x: x * x, jit_compile=True, autograph=False)(tf.ones(3))"
    )
    variables = {"TF_XLA_FLAGS": "", "TFAGENTS_LITE_CACHE": str(tmp_path / "my cache")}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert [x.suffix for x in (tmp_path / "my cache" / "xla").iterdir()] == [".pb"]
