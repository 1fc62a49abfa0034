"""No stop loses a finished update, and no command destroys a result unasked."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
from cli_envs import Guess
from cli_runs import cli, command, logged, quick, refusal  # noqa: F401
from internals import learner_of

import tfagents_lite as rl
from tfagents_lite.sources import shared_simulator
from tfagents_lite.system import stopping

RUN = Path("run")
RESUME = ("train", "--resume", "--out", RUN)


@pytest.fixture(autouse=True)
def only_training_steps(monkeypatch):
    """The env counts its steps on its class, so it would be tried for a shared simulator, and signal in that trial."""
    monkeypatch.setattr(shared_simulator, "check", lambda *_: None)


def contents():
    return {path.name: path.read_bytes() for path in RUN.iterdir() if path.name != ".lock"}


def progress(name="agent.keras"):
    agent = rl.load(RUN / name)
    return agent.env_steps, int(agent.optimizer.iterations)


def signal_at(step, number=signal.SIGTERM):
    Guess.on_step = lambda steps: steps == step and signal.raise_signal(number)


@pytest.mark.parametrize(
    ("number", "step", "more", "saved"),
    [
        (signal.SIGTERM, 4, [], (0, 0)),
        (signal.SIGTERM, 40, ["run_eagerly=false"], (32, 2)),
        (signal.SIGINT, 20, ["--validation-episodes", 3], (16, 1)),
        (signal.SIGHUP, 20, [], (16, 1)),
    ],
)
def test_a_signal_stops_at_the_envs_next_step_and_saves_every_update(number, step, more, saved, capsys):
    signal_at(step, number)
    before = signal.signal(number, signal.SIG_DFL)  # The tests may be running under nohup.
    try:
        assert cli(*command(RUN, *more, steps=64, epochs=1)) == 128 + number
    finally:
        signal.signal(number, before)
    assert (Guess.steps, progress()) == (step, saved)
    assert "--resume" in capsys.readouterr().err
    if not more:
        assert cli(*RESUME) == 0
        assert progress() == (64, 4)


def test_a_stop_with_no_validation_score_does_not_take_the_best_agents_place():
    signal_at(32 + 4 + 20)  # An epoch, its validation episode, and into the second rollout after that.
    assert cli(*command(RUN, "--validation-episodes", 1, steps=64, epochs=2)) == 143
    assert (logged(RUN), progress(), progress("best.keras")) == ([32, 48], (48, 3), (32, 2))


def test_the_checkpoint_holds_the_weights_that_fit_ends_with(monkeypatch):
    finished = []
    monkeypatch.setattr("tfagents_lite.cli.train._finish", lambda agent, *_: finished.append(agent))
    assert cli(*command(RUN, "optimizer=Adam(0.1, use_ema=True)", epochs=1)) == 0
    for ours, saved in zip(finished[0].get_weights(), rl.load(RUN / "agent.keras").get_weights(), strict=True):
        assert (ours == saved).all()


@pytest.mark.parametrize(("keep", "actions"), [([], [0, 1]), (["--keep", "last"], [1, 0])])
def test_a_resumed_run_goes_back_to_a_policy_from_before_its_stop(keep, actions):
    signal_at(3000)
    words = ["--steps", 4096, "--epochs", 8, "--seed", 0, "--out", RUN, *keep]
    assert cli("train", "ppo", "cli_envs:Guess", *words, "--set", "learning_rate=0.002") == 143
    collapsed = rl.load(RUN / "agent.keras", learning_rate=1e-9)
    last_layer = collapsed.policy.actor.layers[-1]
    last_layer.set_weights([-10 * x for x in last_layer.get_weights()])
    learner_of(collapsed).context.env_steps.assign_add(512)  # As if the rollout after the best one had done it.
    collapsed.save(RUN / "agent.keras")
    assert cli(*RESUME) == 0
    assert rl.load(RUN / "agent.keras").predict([[0], [1]]).tolist() == actions


def test_a_slow_update_is_waited_for_and_a_slow_env_is_not(monkeypatch, capsys):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0)
    asked, left, answers = threading.Semaphore(0), threading.Event(), []
    monkeypatch.setattr(os, "_exit", lambda code: left.set())

    def save():
        answers.append(stopping.between_updates)
        asked.release()
        return answers[-1]

    with stopping.Interruption(save, lambda: "Goodbye"):
        signal.raise_signal(signal.SIGTERM)
        assert all(asked.acquire(timeout=60) for _ in range(3)) and not left.is_set()
        with pytest.raises(stopping.Stopped):
            stopping.stop_point(updates_follow=True)
        assert left.wait(60) and answers[-1]
    said = capsys.readouterr().err
    assert "Finishing the update" in said and said.endswith("Goodbye\n")


def test_the_clock_saves_within_an_epoch_and_an_envs_error_saves_the_rest(monkeypatch):
    monkeypatch.setattr("tfagents_lite.cli.checkpoints.monotonic", lambda: Guess.steps)
    monkeypatch.setattr("tfagents_lite.agents.fitting.SECONDS_PER_CALL", 0)

    def fail(steps):
        if steps == 52:
            assert progress() == (32, 2) and not (RUN / "log.csv").exists()
            raise KeyError("my own bug")

    Guess.on_step = fail
    with pytest.raises(KeyError, match="my own bug"):
        cli(*command(RUN, "--save-every", 30, steps=64, epochs=1))
    assert progress() == (48, 3)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Checkpoints at steps 16, 32 and 48. The first is the best."""
    run, step = tmp_path_factory.mktemp("runs") / "run", Guess.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfagents_lite.cli.train._finish", lambda *_: None)
        patch.setattr(Guess, "steps", 0)
        patch.setattr(Guess, "step", lambda *given: ((x := step(*given))[0], -Guess.steps, *x[2:]))
        assert cli(*command(run)) == 0
    return run


@pytest.fixture
def trained(original):
    shutil.copytree(original, RUN)
    return contents()


@pytest.mark.parametrize("lost", [["agent"], ["agent", "previous"], ["agent", "previous", "best"]])
def test_resume_refuses_a_trained_run_whose_checkpoint_is_gone(trained, lost, capsys):
    for name in lost:
        (RUN / f"{name}.keras").unlink()
    before, line = contents(), refusal(capsys, *RESUME)
    assert "best.keras" in line and "--overwrite" in line and contents() == before


def flip_a_byte(data):
    return data[:-2000] + bytes([data[-2000] ^ 1]) + data[-1999:]


@pytest.mark.parametrize(
    ("damage", "damaged", "step"),
    [(lambda data: data[:999], ["agent"], 32), (flip_a_byte, ["agent", "previous"], 16)],
)
def test_a_damaged_checkpoint_resumes_from_the_last_good_one_and_nothing_is_lost(
    trained, damage, damaged, step, capsys
):
    for name in damaged:
        (RUN / f"{name}.keras").write_bytes(damage(trained[f"{name}.keras"]))
    assert cli(*RESUME) == 0
    assert "agent.keras is damaged" in capsys.readouterr().err
    assert (Guess.steps, progress(), logged(RUN)) == (48 - step, (48, 3), [16, 32, 48])
    assert (contents()["log.1.csv"], contents()["agent.1.keras"]) == (
        trained["log.csv"],
        damage(trained["agent.keras"]),
    )


def test_resume_with_no_good_checkpoint_changes_nothing(trained, capsys):
    for path in RUN.glob("*.keras"):
        path.write_bytes(b"")
    before = contents()
    assert "--overwrite" in refusal(capsys, *RESUME) and contents() == before


def test_a_best_agent_whose_log_is_gone_is_kept(trained):
    (RUN / "log.csv").unlink()
    assert cli(*RESUME, "--steps", 64) == 0
    assert (contents()["best.1.keras"], logged(RUN)) == (trained["best.keras"], [64])


def test_checkpoints_keep_a_files_mode_and_link(trained):
    (RUN / "agent.keras").rename(store := Path("store.keras"))
    (RUN / "agent.keras").symlink_to(store.absolute())
    store.chmod(0o600)
    assert cli(*RESUME, "--steps", 64) == 0
    assert (RUN / "agent.keras").is_symlink() and rl.load(store).env_steps == 64
    assert progress("previous.keras") == (48, 3)
    assert [path.stat().st_mode & 0o777 for path in (store, RUN / "previous.keras")] == [0o600] * 2
