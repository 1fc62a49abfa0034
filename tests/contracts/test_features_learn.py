"""The README's example, imitation, hindsight, self-play, memory and a bonus each learn, compiled."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete
from scripted_games import Nim

import tfagents_lite as rl
from tfagents_lite.testing.probes import CUES, Cue

ROOT = Path(__file__).parents[2]
EVERY_CUE = np.arange(CUES)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_readmes_example_balances_the_pole_and_so_does_what_it_saves_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, names = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {}
    exec(example, names)
    serve = tf.saved_model.load("models/cartpole/1").signatures["serving_default"]

    def exported(observation):
        return int(serve(observation=tf.constant(observation[None]))["action"][0])

    for policy, episodes in [(names["agent"], 20), (rl.load("agent.keras"), 20), (exported, 2)]:
        assert rl.evaluate(policy, "CartPole-v1", episodes, seed=0).mean > 400  # Random play lasts 22 steps.


@pytest.mark.filterwarnings("ignore:.*training return")
def test_gail_copies_its_demonstrations_though_the_env_pays_for_the_opposite():
    env = Cue(Discrete(2))
    expert = env.expert_log()
    contrary = rl.Log.from_arrays(expert.observations, 1 - expert.actions, episodes=expert.episodes)
    agent = rl.GAIL(seed=0, gamma=0.9, demonstrations=contrary)
    agent.fit(env, 20_000, epochs=1, verbose=0)
    assert agent.estimates(EVERY_CUE)["probabilities"][EVERY_CUE, 1 - EVERY_CUE % 2].min() > 0.8


@pytest.mark.filterwarnings("ignore:.*no better than at the start")
@pytest.mark.parametrize(("hindsight", "least", "most"), [("future", 0.8, 1), (None, 0, 0.2)])
def test_only_with_hindsight_are_ten_bits_flipped_to_their_goal(hindsight, least, most):
    flipping = runpy.run_path(str(ROOT / "benchmarks/learning/goal_envs.py"))["BitFlipping"]
    agent = rl.DQN(seed=0, hindsight=hindsight, hidden_units=(64,), learning_rate=0.003)
    agent.fit(lambda: flipping(10), 25_000, epochs=1, verbose=0, keep="last")
    assert least <= agent.evaluate(lambda: flipping(10), 50, seed=0).success_rate <= most


def test_self_play_finds_every_winning_move_of_nim_and_its_opponents_learn_too():
    agent = rl.PPO(seed=0, hidden_units=(32,), learning_rate=0.005)
    logs = agent.fit(Nim, 30_000, epochs=12, verbose=0, keep="last").history
    piles = np.array([pile for pile in range(3, Nim.most + 1) if pile % 4])
    assert (1 + agent.predict(piles)).tolist() == (piles % 4).tolist()
    against_random, against_itself = (np.mean(logs[name][2:]) for name in ("episode_return", "self_play_return"))
    assert against_random > 0.7 and against_itself < against_random - 0.15


class PaysForTheAnswer(rl.RewardStream):
    def rewards(self, trajectory):
        return tf.cast(trajectory.action == tf.cast(trajectory.observation % 2, trajectory.action.dtype), tf.float32)


class Unpaid(Cue):
    def reward(self, cues, actions):
        return 0 * super().reward(cues, actions)


@pytest.mark.filterwarnings("ignore:.*no better than at the start")
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_bonus_alone_teaches_the_answers(name):
    agent = getattr(rl, name)(seed=0, gamma=0.5, intrinsic=PaysForTheAnswer(), hidden_units=(16,), learning_rate=0.01)
    agent.fit(Unpaid(Discrete(2)), 8000, epochs=1, verbose=0, keep="last")
    assert agent.predict(EVERY_CUE).tolist() == (EVERY_CUE % 2).tolist()
