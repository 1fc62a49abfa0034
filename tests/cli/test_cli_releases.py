"""What a training run publishes, and what it must not."""

import json
import shutil

import pytest
from cli_runs import cli, command, refusal

import tfagents_lite as rl
from tfagents_lite.serving.versions import versions_in


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run that was finished, trained further and finished again: versions 1 and 2."""
    run = tmp_path_factory.mktemp("runs") / "run"
    assert cli(*command(run, steps=16, epochs=1)) == cli(*command(run, "--resume", steps=32, epochs=1)) == 0
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def published(run):
    return sorted(versions_in(run / "export"))


def test_a_restart_does_not_undo_a_rollback(run):
    restart = command(run, "--resume", steps=32, epochs=1)
    assert (cli(*restart), published(run)) == (0, [1, 2])
    assert cli("rollback", run) == 0
    assert (cli(*restart), published(run)) == (0, [1, 2, 3])
    for number in "23":  # Deleting a version withdraws it too.
        shutil.rmtree(run / "export" / number)
    assert (cli(*restart), published(run)) == (0, [1])


def test_a_finished_run_folder_of_version_0_1_resumes_and_publishes_nothing(run):
    (run / ".version_at_checkpoint").unlink()
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"processes": None}))
    assert (cli("train", "--resume", "--out", run), published(run)) == (0, [1, 2])


def test_a_run_whose_export_is_refused_keeps_its_work_and_a_restart_can_publish_it(run, capsys):
    line = refusal(capsys, *command(run, "--overwrite", env="CartPole-v1", steps=16, epochs=1))
    assert "would break the clients of version 2" in line and "--no-compatible" in line and "agent.keras" in line
    assert rl.load(run / "agent.keras").predict([0, 0, 0, 0]) in (0, 1)
    assert "would break" in refusal(capsys, "export", run) and published(run) == [1, 2]
    assert (cli("train", "--resume", "--out", run, "--no-compatible"), published(run)) == (0, [1, 2, 3])
