"""`episodic_life`: returns stop at a lost life, while the episode and its score go on."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from probes import AnySpaces

import tfagents_lite as rl
from tfagents_lite.envs.host.info_metrics import LOST_LIFE
from tfagents_lite.envs.opening import open_stepper


class Lives(gym.Env):
    """Pays 1 at each of its four steps, and takes a life at the second."""

    observation_space, action_space = Discrete(5), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return 0, {"lives": 2}

    def step(self, action):
        self.elapsed += 1
        return self.elapsed, 1.0, self.elapsed == 4, False, {"lives": 2 - self.elapsed // 2}


def same_step():
    return gym.vector.SyncVectorEnv([Lives] * 4, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


@pytest.mark.parametrize(
    ("make", "episodic_life", "values"),
    [(lambda: Lives, True, [2, 1, 2, 1]), (same_step, True, [2, 1, 2, 1]), (lambda: Lives, False, [4, 3, 2, 1])],
)
def test_values_stop_at_a_lost_life_in_each_fit_and_scores_do_not(make, episodic_life, values):
    agent = rl.A2C(seed=0, gamma=1.0, episodic_life=episodic_life, hidden_units=(), learning_rate=0.03, rollout_size=32)
    for steps in (64, 4000):
        history = agent.fit(make(), steps, keep="last", verbose=0).history
    np.testing.assert_allclose(agent.estimates(np.arange(4))["value"], values, atol=0.2)
    assert history["episode_return"][-1] == 4


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: AnySpaces(Discrete(5), Discrete(2))])
def test_an_env_with_no_lives_is_refused(env):
    with pytest.raises(ValueError, match=r'episodic_life=True .*info\["lives"\]'):
        rl.A2C(episodic_life=True, run_eagerly=True).fit(env, 64, verbose=0)


def test_memory_is_refused():
    with pytest.raises(ValueError, match="episodic_life would clear the memory"):
        rl.PPO(episodic_life=True, memory="lstm")


@pytest.mark.parametrize("engine", ["ale-py", "envpool"])
def test_a_game_of_breakout_shows_each_lost_life(engine):
    env = "ALE/Breakout-v5" if engine == "ale-py" else pytest.importorskip("envpool").make_gymnasium("Breakout-v5")
    with closing(open_stepper(env, 1, None, False)) as stepper:
        stepper.tally.watch_lives()
        stepper.reset(0)
        lost = 0
        while not stepper.step(np.array([1])).terminated[0]:  # It serves, and stands still.
            lost += stepper.tally.of_last_step[LOST_LIFE][0]
    assert lost == 4
