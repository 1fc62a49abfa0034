"""The recipes, and the text in which they and `--set` write arguments."""

import json
from pathlib import Path

import catalog
import pytest
from cli_runs import cli, quick  # noqa: F401

import tfagents_lite as rl
from tfagents_lite.agents import argument_text, recipes
from tfagents_lite.envs.opening import find_spec

ENTRIES = [(agent, env.replace("*", "Pong")) for agent, envs in recipes.table().items() for env in envs]


@pytest.mark.parametrize(("agent", "env"), ENTRIES)
@pytest.mark.parametrize("steps", [None, 1])
def test_every_recipe_names_a_real_env_and_arguments_that_its_agent_takes(agent, env, steps):
    recipe = rl.recipe(agent, env, steps)
    settings = getattr(rl, agent)(**recipe.arguments).settings
    assert find_spec(env).id == env
    rate = settings.learning_rate
    assert float(rate(2 * recipe.steps) if callable(rate) else rate) > 0


def test_every_entry_says_whether_it_was_run():
    for envs in recipes.table().values():
        for entry in envs.values():
            assert {"steps", "scores"} <= set(entry) <= {"steps", "scores", "num_envs", "arguments"}


def test_the_command_line_knows_every_agent():
    assert sorted(catalog.EVERY_AGENT) == sorted(argument_text.AGENTS)
    assert argument_text.agent_name("qr-DQN") == "QRDQN"


@pytest.fixture
def one_recipe(monkeypatch):
    arguments = {"gamma": 0.5, "gae_lambda": 0.25, "learning_rate": "Linear(1e-2, 1e-3, steps=0.5 * steps)"}
    arguments |= {"run_eagerly": True, "rollout_steps": 4, "hidden_units": [4]}
    entry = {"steps": 1000, "num_envs": 2, "arguments": arguments, "scores": [1, 3]}
    monkeypatch.setattr(recipes, "table", lambda: {"A2C": {"cli_envs:G*": entry}})


def test_python_can_ask_by_name_or_class_and_for_another_length(one_recipe):
    whole, short = rl.recipe("a2c", "cli_envs:Guess"), rl.recipe(rl.A2C, "cli_envs:Guess", steps=100)
    assert (whole.steps, whole.arguments["learning_rate"].steps, whole.scores) == (1000, 500, (1, 3))
    assert (short.steps, short.arguments["learning_rate"].steps, short.scores) == (100, 50, ())
    with pytest.raises(ValueError, match="no recipe for PPO on cli_envs:Guess: A2C"):
        rl.recipe("ppo", "cli_envs:Guess")


def test_train_says_that_it_uses_a_recipe_and_the_users_options_win(one_recipe, capsys):
    assert cli("train", "a2c", "cli_envs:Guess", "--steps", 16, "--set", "gamma=0.75", "--out", "run") == 0
    line = capsys.readouterr().out.splitlines()[0]
    assert line.startswith("Using the recipe for A2C on cli_envs:Guess (not measured") and "gamma" not in line
    agent = rl.load("run/agent.keras")
    settings = agent.settings
    assert (agent.env_steps, settings.gamma, settings.gae_lambda, settings.learning_rate.steps) == (16, 0.75, 0.25, 8)


def test_the_users_optimiser_keeps_its_own_rate(one_recipe):
    assert cli("train", "a2c", "cli_envs:Guess", "--steps", 8, "--set", "optimizer=SGD(0.25)", "--out", "run") == 0
    assert float(rl.load("run/agent.keras").optimizer.learning_rate) == 0.25


def test_no_recipe(one_recipe, capsys):
    words = ["--no-recipe", "--steps", 2, "--out", "run", "--set", "run_eagerly=true", "rollout_steps=1"]
    assert cli("train", "a2c", "cli_envs:Guess", *words) == 0
    assert "recipe" not in capsys.readouterr().out
    assert json.loads(Path("run/config.json").read_text())["arguments"] == {"run_eagerly": True, "rollout_steps": 1}


@pytest.mark.parametrize(
    ("text", "value"),
    [("3e-4", 3e-4), ("-1", -1), ("true", True), ("None", None), ("lstm", "lstm"), ("'td'", "td"), ("8,8", [8, 8])],
)
def test_values_mean_the_same_after_a_trip_through_config_json(text, value):
    stored = json.loads(json.dumps(argument_text.plain("x", text)))
    assert stored == value and argument_text.build({"x": stored}) == {"x": value}


def test_parts_are_built_but_no_other_code_is_run():
    text = argument_text.plain("auxiliary", "[rl.RewardPrediction(weight=2)]")
    (task,) = argument_text.build({"auxiliary": text})["auxiliary"]
    assert isinstance(task, rl.RewardPrediction) and task.weight == 2
    for text in ("open('made', 'w')", "load('made')", "(lambda: 1)()", "2 ** 3", "PPO()"):
        with pytest.raises(ValueError, match=r"^x "):
            argument_text.build({"x": text})
    assert not Path("made").exists()
