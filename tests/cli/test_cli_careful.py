"""`--start-from`, `--constraints` and XQC on the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from cli_envs import Guess
from cli_runs import cli, command, logged, quick, refusal, same_weights  # noqa: F401

import tfagents_lite as rl
from tfagents_lite.cli import plot

BITS = np.float32([[0], [1]])


@pytest.fixture(autouse=True)
def short_cloning(monkeypatch):
    monkeypatch.setattr("tfagents_lite.learning.guidance.cloning._MOST_UPDATES_IN_A_CALL", 1)
    monkeypatch.setattr("tfagents_lite.learning.guidance.cloning._LAST_RATE", 5e-3)
    monkeypatch.setattr("tfagents_lite.learning.guidance.teacher._UPDATES", 10)
    monkeypatch.setattr("tfagents_lite.agents.starting.LOG_UPDATES", (10, 10))


def test_a_run_starts_from_a_function_and_resumes_and_another_starts_from_that_run():
    assert cli(*command("run", "--start-from", "cli_envs:contrary", steps=32, epochs=1)) == 0
    assert cli("train", "--out", "run", "--resume", "--steps", 64) == 0
    assert cli(*command("next", "--start-from", "run", agent="dqn", steps=32, epochs=1)) == 0
    for run in map(Path, ("run", "next")):
        assert set(logged(run, "episode_return")) == {0} == set(logged(run, "freedom"))
        assert rl.load(run / "agent.keras").predict(BITS).tolist() == [1, 0]


def test_a_run_starts_from_a_table():
    Path("past.csv").write_text("bit,said,paid\n" + "0,1,0\n1,0,0\n" * 20)
    roles = ["--state", "bit", "--action", "said", "--reward", "paid"]
    assert cli(*command("run", "--start-from", "past.csv", *roles, steps=32, epochs=1)) == 0
    assert rl.load("run/agent.keras").predict(BITS).tolist() == [1, 0]


def test_limits_are_in_the_log_the_best_file_the_plot_and_the_scores(capsys, monkeypatch):
    limits = ["--constraints", "ones=1", "bit=AtLeast(0.1, mean)"]
    run = Path("run")
    assert cli(*command(run, *limits, env="cli_envs:Counted", steps=160, epochs=2)) == 0
    assert logged(run, "ones_limit") == [1, 1] and logged(run, "trial_episodes")[-1] > 0
    assert same_weights(run / "best.keras", run / "agent.keras")

    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda x, path, **_: figures.append(x) or path.touch())
    plot.draw([run], Path("curve.png"))
    lines = {axes.get_ylabel(): axes.lines[-1].get_ydata()[0] for axes in figures[0].axes}
    assert (lines["ones"], lines["bit"]) == (1, 0.1)

    capsys.readouterr()
    assert cli("evaluate", run, "--json") == 0
    assert json.loads(capsys.readouterr().out)["limits"] == {"bit": "at least 0.1", "ones": "at most 1"}


def test_the_best_row_is_within_the_limits_whatever_its_return():
    from tfagents_lite.cli.run_folder import RunFolder

    folder = RunFolder(Path("run"))
    rows = [{"episode_return": x, "over_limits": over} for x, over in [(1, 0), (2, 0), (9, 0.1), (0, 0)]]
    assert folder._best_of(rows) is rows[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--constraints", "ones<=1"], "KEY=LIMIT"),
        (["--constraints", "once=1"], "Did you mean 'ones'"),
        (["--start-from", "cli_envs:nothing"], "nothing"),
        (["--start-from", "nowhere"], "nowhere"),
    ],
)
def test_mistakes_get_one_line(words, message, capsys):
    assert message in refusal(capsys, *command("run", *words, env="cli_envs:Counted"))
    assert Guess.steps <= 2


def test_xqc():
    words = ["--set", "run_eagerly=true", "hidden_units=8", "actor_units=8", "warmup_steps=15", "batch_size=4"]
    assert cli("train", "xqc", "Pendulum-v1", "--steps", 16, "--epochs", 1, "--out", "run", *words) == 0
    assert rl.load("run/agent.keras").settings.actor_units == (8,)
