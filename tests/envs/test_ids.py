"""An id runs as `gym.make` would have it, whatever is registered under it."""

import dataclasses
from contextlib import closing

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import WrapperSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from scripted import quick_agent

from tfagents_lite.envs import ids
from tfagents_lite.envs.builtin.classic_control import TWINS
from tfagents_lite.envs.opening import open_stepper

DOUBLED = (WrapperSpec("TransformReward", "gymnasium.wrappers:TransformReward", {"func": lambda reward: 2 * reward}),)
gym.register_envs(ale_py)


@pytest.fixture
def register(monkeypatch):
    def again(env_id, kwargs=(), **changes):
        spec = gym.spec(env_id)
        monkeypatch.setitem(
            gym.registry, env_id, dataclasses.replace(spec, kwargs=spec.kwargs | dict(kwargs), **changes)
        )
        return gym.spec(env_id)

    return again


@pytest.mark.parametrize("env_id", TWINS)
def test_a_stock_id_has_its_twin(env_id):
    assert isinstance(ids.twin_of(gym.spec(env_id)), TWINS[env_id])


@pytest.mark.parametrize(
    ("env_id", "changes", "returned"),
    [
        ("CartPole-v1", {"max_episode_steps": 3}, 3),
        ("CartPole-v1", {"max_episode_steps": 3, "additional_wrappers": DOUBLED}, 6),
        ("MountainCar-v0", {"additional_wrappers": DOUBLED}, -400),
    ],
)
def test_an_id_that_is_registered_again_trains_as_it_is_now(register, env_id, changes, returned):
    assert ids.twin_of(gym.spec(env_id))  # It must not be remembered.
    register(env_id, **changes)
    logs = quick_agent(rollout_steps=abs(returned) // 2 + 3).fit(env_id, 1, num_envs=1, verbose=0).history
    assert logs["episode_return"] == [returned]


def test_our_own_ids_follow_the_registry_too(register):
    env_id = "tfagents_lite/DeepSea-v0"
    stock = ids.twin_of(gym.spec(env_id))
    smaller = ids.twin_of(register(env_id, {"size": 3}))
    assert smaller.observation_space == gym.make(env_id).observation_space != stock.observation_space
    assert ids.twin_of(register(env_id, max_episode_steps=2)) is None
    assert ids.twin_of(register("CartPole-v1", entry_point=gym.spec("Acrobot-v1").entry_point)) is None


def test_every_id_of_ale_is_a_stock_game():
    specs = [spec for spec in gym.registry.values() if str(spec.entry_point).startswith("ale_py.")]
    assert len(specs) > 100 and all(map(ids.is_stock_game, specs))


@pytest.mark.parametrize(
    ("changes", "stock"),
    [
        ({"kwargs": {"mode": 1}}, False),
        ({"kwargs": {"difficulty": 1}}, False),
        ({"kwargs": {"frameskip": 2}}, False),
        ({"kwargs": {"obs_type": "ram"}}, False),
        ({"additional_wrappers": DOUBLED}, False),
        ({"kwargs": {"repeat_action_probability": 0.0, "full_action_space": True}}, True),
        ({"max_episode_steps": 27_000}, True),
    ],
)
def test_only_a_stock_game_runs_on_ales_vector_env(register, changes, stock):
    assert ids.is_stock_game(register("ALE/Pong-v5", **changes)) == stock


def test_a_changed_game_is_what_gym_make_gives(register):
    register("ALE/Pong-v5", {"continuous": True}, max_episode_steps=2)
    with closing(open_stepper("ALE/Pong-v5", 1, None, masked=False)) as envs:
        assert envs.env_spaces.is_atari and envs.env_spaces.action.shape == (3,)
        envs.reset(0)
        assert [envs.step(np.zeros((1, 3), np.float32)).truncated.item() for _ in range(2)] == [False, True]


def test_a_game_is_known_in_any_form_and_leaves_other_vector_envs_alone():
    shared = dict(VectorEnv.metadata)
    for env, expected in [
        ("ALE/Pong-v5", True),
        (SyncVectorEnv([lambda: gym.make("ALE/Pong-v5", obs_type="ram")]), True),
        ("tfagents_lite/PixelGrid-v0", False),
    ]:
        with closing(open_stepper(env, 1, None, masked=False)) as envs:
            assert envs.env_spaces.is_atari == expected
    assert VectorEnv.metadata == shared


def test_ales_asynchronous_mode_and_a_borrowed_autoreset_mode_are_named(monkeypatch):
    class NextStep(VectorEnv):
        num_envs, single_observation_space, single_action_space = 1, gym.spaces.Discrete(2), gym.spaces.Discrete(2)

        def reset(self, **options):
            return [0], {}

        def step(self, actions):
            return [0], [0], [True], [False], {}

    monkeypatch.setattr(VectorEnv, "metadata", {})
    games = AtariVectorEnv("pong", 2, batch_size=1, autoreset_mode=AutoresetMode.SAME_STEP)
    with closing(games), pytest.raises(ValueError, match=r"only 1 of its 2 games.*batch_size"):
        quick_agent().fit(games, verbose=0)
    with pytest.raises(ValueError, match=r"SAME_STEP, but an episode ended with no info"):
        quick_agent().fit(NextStep(), verbose=0)
