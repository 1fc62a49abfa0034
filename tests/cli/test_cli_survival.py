"""Runs that are killed, starved of disk or given a bad path."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from cli_envs import Guess
from cli_runs import cli, command, logged, quick, refusal  # noqa: F401

import tfagents_lite as rl
from tfagents_lite.cli.run_folder import RunFolder
from tfagents_lite.system.stopping import Interruption

RUN = Path("run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_resume_goes_on_with_the_schedule_the_optimiser_and_the_log():
    words = command(RUN, "learning_rate=Linear(0.1, 0, 100)", "--resume")
    Guess.on_step = lambda steps: steps == 20 and signal.raise_signal(signal.SIGTERM)
    assert cli(*words) == 128 + signal.SIGTERM
    assert (logged(RUN), Guess.steps) == ([16], 20)
    assert cli(*words) == 0
    agent = rl.load(RUN / "agent.keras")
    assert (logged(RUN), logged(RUN, "epoch"), logged(RUN, "episodes")) == ([16, 32, 48], [0, 1, 2], [4, 8, 12])
    assert (Guess.steps, int(agent.optimizer.iterations)) == (52, 3)
    assert float(agent.optimizer.learning_rate) == pytest.approx(0.052)

    before = contents(RUN)
    assert cli(*words) == 0
    assert Guess.steps == 52 and contents(RUN)["log.csv"] == before["log.csv"]


def test_resume_keeps_the_replay():
    assert cli(*command(RUN, "warmup_steps=32", agent="dqn", steps=24, epochs=1)) == 0
    assert int(rl.load(RUN / "agent.keras").optimizer.iterations) == 0
    assert cli("train", "--resume", "--out", RUN, "--steps", 48) == 0
    # 24 new steps alone would not fill the warm-up.
    assert int(rl.load(RUN / "agent.keras").optimizer.iterations) > 0
    assert (RUN / "best.keras").stat().st_size < (RUN / "agent.keras").stat().st_size


class Killed(BaseException):
    pass


@pytest.mark.parametrize("renames", range(1, 7))
def test_a_kill_between_any_two_writes_leaves_no_gap_and_no_repeated_row(renames, monkeypatch):
    replace, done = Path.replace, []

    def dying(*paths):
        if len(done) == renames:
            raise Killed
        done.append(replace(*paths))

    words = command(RUN, "--validation-episodes", 1, "--resume", "--set", "learning_rate=0", steps=32, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("tfagents_lite.cli.checkpoints.Checkpoints.on_epoch_end", _epoch_end_with_rising_scores())
        patch.setattr(Path, "replace", dying)
        cli(*words)
    monkeypatch.setattr("tfagents_lite.cli.checkpoints.Checkpoints.on_epoch_end", _epoch_end_with_rising_scores())
    assert cli(*words) == 0
    assert (logged(RUN), logged(RUN, "epoch")) == ([16, 32], [0, 1])
    assert rl.load(RUN / "best.keras").env_steps == 32


def _epoch_end_with_rising_scores():
    from tfagents_lite.cli.checkpoints import Checkpoints

    real = Checkpoints.on_epoch_end
    return lambda self, epoch, logs: real(self, epoch, logs | {"val_episode_return": logs["env_steps"]})


def test_the_best_agent_is_kept_beside_the_latest(monkeypatch):
    step = Guess.step
    bonus = lambda: 10 if 16 < Guess.steps <= 32 else -50 * (Guess.steps > 32)  # noqa: E731
    monkeypatch.setattr(Guess, "step", lambda *given: ((x := step(*given))[0], x[1] + bonus(), *x[2:]))
    assert cli(*command(RUN)) == 0
    assert np.argmax(logged(RUN, "episode_return")) == 1
    assert (rl.load(RUN / "best.keras").env_steps, rl.load(RUN / "agent.keras").env_steps) == (32, 48)


def test_a_run_is_only_replaced_on_request_and_by_a_command_that_works(capsys):
    assert cli(*command(RUN, steps=32)) == 0
    (RUN / "notes.txt").write_text("mine")
    before = contents(RUN)
    assert "--resume or --overwrite" in refusal(capsys, *command(RUN))
    assert "gamma = its default" in refusal(capsys, *command(RUN, "gamma=0.5", "--resume"))
    assert "env = cli_envs:Guess" in refusal(capsys, *command(RUN, "--resume", env="cli_envs:Blind"))
    assert "time limit" in refusal(capsys, *command(RUN, "append_time=true", "--overwrite"))
    with RunFolder(RUN).locked():
        assert "Another process" in refusal(capsys, *command(RUN, "--resume"))
    assert contents(RUN) == before
    assert cli(*command(RUN, "--overwrite", steps=16)) == 0
    assert logged(RUN) == [16] and (RUN / "notes.txt").exists()


def test_a_bad_path_is_reported_before_training(capsys):
    Path("file").touch()
    assert "Cannot use file/run as a run folder" in refusal(capsys, *command("file/run"))
    assert "Cannot use file as a run folder" in refusal(capsys, *command("file"))
    assert "not a local path" in refusal(capsys, *command("gs://bucket/run"))
    Path("linked").mkdir()
    Path("linked/export").symlink_to("nowhere")
    assert "does not exist" in refusal(capsys, *command("linked"))
    assert "too long" in refusal(capsys, *command("/".join(["a" * 199] * 20)))
    assert Guess.steps == 0


def test_a_disk_that_fills_up_leaves_the_last_checkpoint(capsys):
    limits, good = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fill_disk(steps):
        if steps == 17:
            good.append((RUN / "agent.keras").read_bytes())
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(good[0]) // 2, limits[1]))

    Guess.on_step = fill_disk
    try:
        line = refusal(capsys, *command(RUN))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot save in run" in line and "--resume" in line
    assert [(RUN / "agent.keras").read_bytes()] == good and not list(RUN.glob(".saving*"))
    assert cli(*command(RUN, "--resume")) == 0
    assert logged(RUN) == [16, 32, 48]


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_loss_that_is_not_finite_stops_the_run_with_a_finite_checkpoint(epochs, capsys):
    assert "lower learning_rate" in refusal(capsys, *command(RUN, "learning_rate=1e30", epochs=epochs))
    agent = rl.load(RUN / "agent.keras")
    assert all(np.isfinite(weight).all() for weight in [*agent.get_weights(), *agent.optimizer.variables])
    assert logged(RUN)[-1] == agent.env_steps


def test_an_envs_subprocess_can_still_be_terminated_without_stopping_the_run():
    fork = multiprocessing.get_context("fork")
    ready = fork.Event()
    with Interruption(lambda: True, str) as interruption:
        child = fork.Process(target=lambda: (ready.set(), time.sleep(30)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
    assert (child.exitcode, interruption.exit_code) == (-signal.SIGTERM, 0)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


EXIT_CODES = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 143, signal.SIGINT: 130}
EVERY_SIGNAL = pytest.param(list(EXIT_CODES), marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("signals", [[signal.SIGTERM], EVERY_SIGNAL], ids=["SIGTERM", "every signal"])
def test_real_processes_survive_signals_even_inside_a_compiled_call(signals):
    words = command(RUN, "--resume", env="cli_envs:Stuck", steps=32_000, epochs=1000)
    paths = [str(Path(__file__).parents[1]), str(Path(rl.__file__).parents[1])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "STUCK_FLAG": "stuck"}
    for number in signals:
        wanted = len(logged(RUN)) + 2 if RUN.exists() else 2
        process = subprocess.Popen(
            [sys.executable, "-m", "tfagents_lite", *words],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            wait_for(lambda wanted=wanted: (RUN / "log.csv").exists() and len(logged(RUN)) >= wanted, process)
            if number == signal.SIGTERM:
                Path("stuck").touch()
                wait_for(lambda: not Path("stuck").exists(), process)
                time.sleep(1)
                saved = logged(RUN)[-1]
            process.send_signal(number)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
        assert process.returncode == EXIT_CODES[number]
        if number == signal.SIGTERM:  # The env was stuck in the second of an epoch's two rollouts.
            assert rl.load(RUN / "agent.keras").env_steps == saved + 16
        # Nothing else: no traceback, and none of TensorFlow's start-up lines.
        farewell = "Stopped. To go on from the last checkpoint: tfagents-lite train --resume --out run"
        lines = [line for line in errors.strip().splitlines() if "log.1.csv" not in line]  # The kill may cut a row.
        assert "".join(lines) == ("" if number == signal.SIGKILL else farewell)
    assert set(np.diff([0, *logged(RUN)])) == {16, 32} and logged(RUN)[-1] == rl.load(RUN / "agent.keras").env_steps
