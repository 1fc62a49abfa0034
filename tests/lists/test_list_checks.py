"""Lists in `check_env`, `check_agent` and the command line."""

import json

import catalog
import gymnasium as gym
import numpy as np
import pytest
from cli_runs import cli, command, logged, quick, refusal  # noqa: F401
from gymnasium.spaces import Box, Dict, Sequence
from list_envs import History, Neighbour, Queue, Shelf

import tfagents_lite as rl
from tfagents_lite.agents import argument_text
from tfagents_lite.analysis import env_check
from tfagents_lite.cli.parser import build_parser
from tfagents_lite.testing.agent_checks import check_options, sources


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(env_check, "STEPS", 60)
    monkeypatch.setattr(env_check, "MOST_ROUNDS", 1)
    monkeypatch.setattr(env_check, "_SLOW", 0)


def changed(env, change=lambda seen: {}, **parts):
    """With other parts in its observation, which is a new one at each step."""
    space = Dict(env.observation_space.spaces | parts)
    return gym.wrappers.TransformObservation(env, lambda seen: seen | change(seen), space)


def plays_soundly(report):
    """The envs of one step show the same arrays twice, which Gymnasium's checker does not allow."""
    return not [problem for problem in report.problems if "share" not in problem]


@pytest.mark.parametrize(
    ("env", "arguments", "note"),
    [
        (Queue, "candidates='jobs'", "observation['jobs'] held 1 to 6 items."),
        (Neighbour, "candidates=True", "observation held 6 nodes."),
        (History, "", "observation['events'] held 2 to 5 items. Its order is kept"),
        (lambda: Shelf(picks=3, mask="info"), "candidates='items', action_mask=True", "held 4 to 8 items"),
        (lambda: Shelf(form="rows"), "candidates='items'", "The action may be a place in observation['items']"),
    ],
)
def test_it_finds_the_candidates_and_blames_nothing(env, arguments, note):
    report = rl.check_env(env)
    agent = "PPO" if env is Queue else "Bandit"  # The others' episodes have one step.
    assert plays_soundly(report) and note in str(report) and report.suggestion == f"rl.{agent}({arguments})", report


def test_of_two_lists_it_takes_the_longer_that_can_be_played_or_the_one_that_it_is_told():
    jobs = Queue.observation_space["jobs"]
    env = changed(Queue(), lambda x: {"a": x["jobs"][:1], "b": np.tile(x["jobs"], (9, 1))}, a=jobs, b=jobs)
    assert rl.check_env(env).suggestion == "rl.PPO(candidates='jobs')"
    told = rl.check_env(env, candidates="a", sets="b")
    assert told.suggestion == "rl.PPO(candidates='a', sets=['b'])" and "may be a place" not in str(told)
    with pytest.raises(ValueError, match="candidates names 'job'"):
        rl.check_env(env, candidates="job")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda jobs: jobs * np.float32([1, 0]), "observation['jobs'][i][1] is constant"),
        (lambda jobs: jobs * (1 if len(jobs) > 3 else 9), "observation['jobs'][i][0] ranged from"),
        (lambda jobs: jobs * (1 if len(jobs) > 3 else np.nan), "With candidates='jobs': ValueError: The observation"),
        (lambda jobs: jobs[: 0 if len(jobs) == 2 else None], "is empty, so there is no candidate"),
    ],
)
def test_it_looks_inside_the_items(change, problem):
    report = rl.check_env(changed(Queue(), lambda seen: {"jobs": change(seen["jobs"])}))
    assert problem in "".join(report.problems), report


def test_it_finds_a_list_that_is_never_filled():
    env = changed(Queue(), lambda _: {"done": ()}, done=Sequence(Box(0, 1, (1,))))
    assert "observation['done'] is always empty: is it ever filled?" in rl.check_env(env).problems


def test_it_points_out_rows_that_belong_with_the_candidates():
    prices = np.linspace(0, 1, 8, dtype=np.float32)
    env = changed(Shelf(form="rows", mask="observation"), lambda _: {"price": prices}, price=Box(0, 1, (8,)))
    assert "As many rows as observation['items'] are in observation['price'], which" in str(rl.check_env(env))
    space = Dict(size=env.observation_space["items"], price=Box(0, 1, (8,)))
    env = changed(Shelf(form="rows"), lambda seen: {"items": {"size": seen["items"], "price": prices}}, items=space)
    report = rl.check_env(env)
    assert plays_soundly(report) and "As many rows" not in str(report) and "candidates='items'" in report.suggestion


@pytest.mark.parametrize(
    ("name", "source"),
    [
        pytest.param(name, source, marks=[] if name == "A2C" else pytest.mark.exhaustive)
        for name in catalog.AGENTS
        for source in sources(getattr(rl, name))
    ],
)
def test_check_agent_passes_our_agents_with_lists(name, source):
    check_options(getattr(rl, name), {}, source, has_lists=True)


@pytest.mark.parametrize(
    ("word", "value"),
    [("jobs", "jobs"), ("true", True), ("0", 0), ("a/1", ["a", 1]), ("my-jobs", ["my-jobs"]), ("none", ["none"])],
)
def test_a_key_on_the_command_line_survives_the_config(word, value):
    options = build_parser().parse_args(["check", "Env", "--candidates", word, "--sets", word, "b"])
    given = json.loads(json.dumps({"candidates": options.candidates, "sets": options.sets}))
    assert argument_text.build(given) == {"candidates": value, "sets": [value, "b"]}


class Drawn(Queue):
    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((4, 4, 3), len(self.jobs), np.uint8)


def test_the_commands_take_candidates(tmp_path, capsys):
    run, env = tmp_path / "run", f"{__name__}:Drawn"
    assert cli("check", env, "--candidates", "jobs") == 0 and "may be a place" not in capsys.readouterr().out
    train = command(run, "--candidates", "jobs", env=env, steps=16, epochs=1)
    assert cli(*train) == 0 and cli(*train, "--resume", "--steps", 32) == 0 and logged(run) == [16, 32]
    assert "cannot change" in refusal(capsys, *train, "--resume", "--candidates", "true")
    assert "given twice" in refusal(capsys, *train, "--set", "candidates=jobs")
    assert cli("evaluate", run, "--episodes", 2) == cli("play", run, "--out", "play.gif") == 0
    few = "--seeds", 1, "--episodes", 2
    assert cli("compare", "random", run, env, *few) == cli("compare", "random", env, "--candidates", "jobs", *few) == 0
    assert "failed" not in capsys.readouterr().out
