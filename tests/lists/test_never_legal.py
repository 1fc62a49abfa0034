"""An agent without candidates warns when a mask offers what its training never did."""

import copy
import warnings

import catalog
import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.ever_legal import EverLegal

pytestmark = pytest.mark.filterwarnings("error:The mask offers")
SEEN, FOUR = np.float32([0]), np.arange(6) < 4
NEVER = "offers action 3, which was never legal.*candidates="


class Padded(gym.Env):
    """Episodes differ in length, and their last masks allow everything."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(6)

    def __init__(self, count=3):
        self.legal = np.arange(6) < count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return SEEN, {"action_mask": self.legal}

    def step(self, action):
        ends = bool(self.np_random.random() < 0.5)
        return SEEN, float(action), ends, False, {"action_mask": self.legal | ends}


@pytest.fixture(scope="module")
def trained():
    """Compiled, and validated on more than it trains on."""
    agent = catalog.small("A2C", None, action_mask=True)
    scoring = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: agent.predict(SEEN, action_mask=FOUR))
    with warnings.catch_warnings(action="error", category=UserWarning):
        agent.fit(Padded, 32, num_envs=2, validation_env=lambda: Padded(5), callbacks=[scoring], verbose=0)
    return agent


@pytest.fixture
def agent(trained, tmp_path):
    trained.save(tmp_path / "agent.keras")
    return rl.load(tmp_path / "agent.keras", run_eagerly=True)


def act_online(agent):
    with agent.online() as live:
        live.act(SEEN, action_mask=FOUR)


@pytest.mark.parametrize(
    "offer",
    [
        lambda agent: agent.predict([SEEN, SEEN], action_mask=[np.arange(6) < 2, FOUR]),
        lambda agent: agent.actor()(SEEN, action_mask=FOUR),
        lambda agent: agent.estimates(SEEN, action_mask=FOUR),
        lambda agent: agent.evaluate(lambda: Padded(4), 1),
        act_online,
    ],
)
def test_it_warns_once_and_names_the_action(agent, offer):
    agent.estimates(SEEN)
    agent.evaluate(Padded, 3, seed=0)
    with pytest.warns(UserWarning, match=NEVER):
        offer(agent)
    offer(agent)


def test_the_envs_of_a_wave_that_have_ended_offer_nothing(agent):
    envs = gym.vector.SyncVectorEnv([Padded] * 8)
    assert np.ptp(agent.evaluate(envs, 8, seed=0).lengths) > 0


def test_later_training_counts_even_if_earlier_weights_come_back(agent, tmp_path):
    agent.save_weights(tmp_path / "earlier.weights.h5")
    earlier = agent.get_weights()
    agent.fit(lambda: Padded(4), 32, num_envs=2, verbose=0)
    agent.set_weights(earlier)
    agent.load_weights(tmp_path / "earlier.weights.h5")
    agent.predict(SEEN, action_mask=FOUR)
    with pytest.warns(UserWarning, match=r"action 4 \(and 1 more\)"):
        copy.deepcopy(agent).predict(SEEN, action_mask=np.ones(6))


def test_a_file_that_does_not_say_counts_every_action_as_trained(agent):
    agent.save_own_variables(stored := {})
    del stored["ever_legal"]
    agent.load_own_variables({name: np.asarray(value) for name, value in stored.items()})
    assert agent.predict(SEEN, action_mask=np.arange(6) == 5) == 5


def test_a_log_and_a_live_loop_are_training_too():
    masks = np.tile(np.arange(6) < 3, (8, 1))
    log = rl.Log.from_arrays(
        np.zeros((8, 1), np.float32), np.arange(8) % 3, action_masks=masks, action_space=Discrete(6)
    )
    cloned, looped = (catalog.small(name, None, run_eagerly=True, action_mask=True) for name in ("BC", "A2C"))
    cloned.fit(log, 1, verbose=0)
    with looped.online(Padded.observation_space, Padded.action_space) as live:
        for count in (1, 2, 3):
            live.observe(live.act(SEEN, action_mask=np.arange(6) < count)[1], 1.0, terminated=True)
            live.catch_up()
    for agent in (cloned, looped):
        with pytest.warns(UserWarning, match=NEVER):
            agent.predict(SEEN, action_mask=FOUR)


def test_a_part_of_an_action_is_named_by_its_own_values():
    action = Dict(fire=MultiBinary(2), gear=Discrete(2), move=MultiDiscrete([2, 3], start=[0, 10]))
    ever_legal = EverLegal(EnvSpaces(Padded.observation_space, action), masked=True)
    ever_legal.add(np.arange(7) != 5)
    with pytest.warns(UserWarning, match=r"offers action\['move'\]\[1\] = 11, which"):
        ever_legal.check(np.ones((1, 7), bool))
