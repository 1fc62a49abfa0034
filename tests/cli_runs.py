"""Small runs of the command line, inside the test's process."""

import numpy as np
import pytest
from cli_envs import Guess

import tfagents_lite as rl
from tfagents_lite.cli import main
from tfagents_lite.cli.run_folder import read_log

SMALL = {
    "ppo": ["hidden_units=8", "rollout_steps=8", "batch_size=16", "update_epochs=1"],
    "dqn": ["hidden_units=8", "warmup_steps=8", "batch_size=8", "replay_capacity=256", "train_every=8"],
}
SMALL["gail"] = SMALL["ppo"]


def command(out, *more, agent="ppo", env="cli_envs:Guess", steps=48, epochs=3):
    """16 steps an epoch. Eager, since for so few steps compiling takes longer."""
    words = ["train", agent, env, "--steps", steps, "--epochs", epochs, "--num-envs", 2, "--seed", 0]
    words += ["--set", "run_eagerly=true", *SMALL[agent.lower()], *more, *(["--out", out] if out else [])]
    return [str(word) for word in words]


def cli(*words):
    return main([str(word) for word in words])


def logged(run, column="env_steps"):
    return [row[column] for row in read_log(run / "log.csv")]


def same_weights(first, second):
    pairs = zip(rl.load(first).get_weights(), rl.load(second).get_weights(), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    """Works in an empty folder. Exports and curves take seconds, so only module fixtures make real ones."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Guess, "steps", 0)
    monkeypatch.setattr(Guess, "on_step", None)
    monkeypatch.setattr("tfagents_lite.system.stopping.GRACE_SECONDS", 600)  # Never exit pytest itself.
    monkeypatch.setattr("tfagents_lite.cli.train._finish", lambda *_: None)


def refusal(capsys, *words):
    """The one line that the command fails with."""
    capsys.readouterr()
    assert cli(*words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    return line
