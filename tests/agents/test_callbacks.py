"""Keras's own callbacks, unchanged, on an on-policy and a replay agent; and ours."""

import csv
import io
import math
import sys

import catalog
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf
from keras import callbacks

import tfagents_lite as rl
from tfagents_lite.agents import fitting
from tfagents_lite.cli import main

EPOCH = 16


def late_episodes():
    """No episode ends in the first epoch, and one ends in each env in the second."""
    return probes.time_limited(12)


def small(name, **arguments):
    sizes = {"PPO": {"rollout_steps": 8}, "DQN": {"train_every": 16, "warmup_steps": 20, "n_step": 1}}
    return catalog.small(name, late_episodes, **sizes[name] | arguments)


def fit(agent, *used, epochs=4, **options):
    options = {"num_envs": 2, "verbose": 0} | options
    return agent.fit(late_episodes, EPOCH * epochs, epochs=epochs, callbacks=list(used), **options).history


def raising(error, epoch):
    def on_epoch_begin(now, logs):
        if now == epoch:
            raise error

    return callbacks.LambdaCallback(on_epoch_begin=on_epoch_begin)


@pytest.fixture(scope="module", params=["PPO", "DQN"])
def compiled(request, tmp_path_factory):
    """One compiled program for each kind of agent, and the file of its first state."""
    agent, start = small(request.param), tmp_path_factory.mktemp("start") / "start.weights.h5"
    with pytest.raises(InterruptedError):
        fit(agent, raising(InterruptedError, 0))
    agent.save_weights(start)
    return agent, start


@pytest.fixture
def agent(compiled):
    agent, start = compiled
    agent.load_weights(start)
    return agent


def test_the_first_epoch_has_every_key_though_no_episode_has_ended(agent, tmp_path):
    history = fit(agent, callbacks.CSVLogger(tmp_path / "log.csv"))
    assert {"env_steps", "episode_return", "episode_length", "loss", "steps_per_second"} <= set(history)
    assert {len(values) for values in history.values()} == {4}
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [row["episode_return"] for row in rows] == ["nan", "12.0", "12.0", "12.0"]
    assert all(math.isfinite(float(row["loss"])) for row in rows)
    assert main(["plot", str(tmp_path / "log.csv"), "--out", str(tmp_path / "curve.png")]) == 0


def test_early_stopping_maximises_the_return_and_restores_weights_but_not_the_clock(agent):
    weights = []
    keep = callbacks.LambdaCallback(on_epoch_end=lambda *_: weights.append(agent.get_weights()))
    stopping = callbacks.EarlyStopping("episode_return", patience=2, restore_best_weights=True)
    fit(agent, keep, stopping, epochs=8)
    assert (stopping.best, stopping.best_epoch, stopping.stopped_epoch, agent.env_steps) == (12, 1, 3, 4 * EPOCH)
    assert all(map(np.array_equal, agent.get_weights(), weights[1]))
    assert not all(map(np.array_equal, agent.get_weights(), weights[3]))


def test_model_checkpoint_keeps_the_best_and_not_the_nan(agent, tmp_path):
    fit(agent, callbacks.ModelCheckpoint(tmp_path / "best.keras", "episode_return", save_best_only=True))
    assert rl.load(tmp_path / "best.keras").env_steps == 2 * EPOCH


def test_tensorboard_gets_training_and_validation_curves(agent, tmp_path):
    board = callbacks.TensorBoard(tmp_path, histogram_freq=3, update_freq="batch")
    fit(agent, board, epochs=2, validation_env=late_episodes, validation_episodes=1)

    def curve(folder):
        events = [x for path in (tmp_path / folder).iterdir() for x in tf.compat.v1.train.summary_iterator(str(path))]
        return [tf.make_ndarray(x.tensor) for e in events for x in e.summary.value if x.tag == "epoch_episode_return"]

    np.testing.assert_array_equal(curve("train"), [np.nan, 12])
    np.testing.assert_array_equal(curve("validation"), [12, 12])


@pytest.mark.parametrize("new_process", [False, True])
def test_backup_and_restore_finishes_the_same_budget(agent, tmp_path, new_process):
    with pytest.raises(InterruptedError):
        fit(agent, callbacks.BackupAndRestore(tmp_path / "backup"), raising(InterruptedError, 3), epochs=5)
    weights, updates, restored = agent.get_weights(), int(agent.optimizer.iterations), []
    agent = small(agent.name, run_eagerly=True) if new_process else agent
    look = callbacks.LambdaCallback(on_train_begin=lambda _: restored.extend(agent.get_weights()))
    history = fit(agent, callbacks.BackupAndRestore(tmp_path / "backup"), look, epochs=5)
    assert history["env_steps"] == [4 * EPOCH, 5 * EPOCH]
    assert all(map(np.array_equal, restored, weights)) and int(agent.optimizer.iterations) > updates
    assert not (tmp_path / "backup").exists()


def test_learning_rate_scheduler_reaches_the_compiled_update(agent):
    weights = []
    keep = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weights.append([x.numpy() for x in agent.trainable_weights])
    )
    history = fit(agent, callbacks.LearningRateScheduler(lambda epoch, rate: 0.01 * (epoch == 3)), keep)
    assert history["learning_rate"] == pytest.approx([0, 0, 0, 0.01])
    assert all(map(np.array_equal, weights[0], weights[2])) and not all(map(np.array_equal, weights[2], weights[3]))


def test_learning_rate_scheduler_stands_in_for_a_schedule_for_one_fit():
    agent = small("DQN", learning_rate=rl.schedules.Linear(1e-2, 1e-3, 100), run_eagerly=True)
    fit(agent, callbacks.LearningRateScheduler(lambda epoch, rate: 0.125), epochs=3)
    assert int(agent.optimizer.iterations) > 0 and float(agent.optimizer.learning_rate) == 0.125
    fit(agent, epochs=2)
    assert float(agent.optimizer.learning_rate) == pytest.approx(float(agent.settings.learning_rate(agent.env_steps)))


def test_terminate_on_nan_stops_with_finite_weights_and_without_it_fit_raises(agent):
    history = fit(agent, callbacks.LearningRateScheduler(lambda *_: 3e37), callbacks.TerminateOnNaN(), epochs=8)
    assert math.isnan(history["loss"][-1]) and len(history["loss"]) < 8
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())
    with pytest.raises(FloatingPointError, match="learning_rate"):
        fit(agent)


def test_stop_at_return(agent):
    stop = rl.StopAtReturn(12, min_episodes=3)
    assert fit(agent, stop, epochs=8)["episodes"] == [0, 2, 4] and stop.reached_at == 3 * EPOCH
    fit(agent, stop, validation_env=lambda: probes.time_limited(11), validation_episodes=1)
    assert stop.reached_at is None and agent.env_steps == 7 * EPOCH
    with pytest.raises(TypeError, match="target"):
        rl.StopAtReturn("high")


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_the_users_own_optimiser_is_used_and_saved(name, tmp_path):
    optimizer = keras.optimizers.SGD(0.125, momentum=0.5)
    agent = small(name, optimizer=optimizer, run_eagerly=True)
    assert len(fit(agent, epochs=3)["loss"]) == 3  # Also during an eager warm-up, which logs nothing.
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras").optimizer
    assert agent.optimizer is optimizer and int(optimizer.iterations) > 0
    assert type(loaded) is keras.optimizers.SGD and float(loaded.learning_rate) == 0.125
    assert all(map(np.array_equal, loaded.variables, optimizer.variables))


def test_plain_lines_show_steps_return_speed_and_time_left(agent, capsys):
    fit(agent, epochs=2, verbose="auto")
    headline, first, second, total = capsys.readouterr().out.split("\n")[:-1]
    assert headline.endswith("for 32 steps") and first.startswith("16 steps, no episode yet, ")
    assert second.startswith("32 steps, return 12.0, ") and second.endswith(" steps/s, 00:00 left")
    assert total.startswith("32 steps in ") and "compiling" in total


def test_a_terminal_gets_a_bar_which_an_error_closes(agent, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    with pytest.raises(KeyboardInterrupt) as held:  # Its traceback keeps the bar from being collected.
        fit(agent, raising(KeyboardInterrupt, 2), verbose="auto")
    last = terminal.getvalue().split("\r")[-1]
    assert held and last.startswith(" 50%|") and "32 steps, return 12.0" in last and last.endswith("\n")


def test_calls_stay_short_through_a_warm_up_so_that_ctrl_c_answers_when_updates_begin(monkeypatch):
    monkeypatch.setattr(fitting, "SECONDS_PER_CALL", math.inf)
    monkeypatch.setattr(fitting, "WARMUP_STEPS_PER_CALL", 32)
    steps = [0]
    note = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(logs["env_steps"]))
    small("DQN", warmup_steps=200, run_eagerly=True).fit(late_episodes, 112, epochs=1, callbacks=[note], verbose=0)
    assert np.diff(steps).tolist() == [16, 32, 32, 32]
