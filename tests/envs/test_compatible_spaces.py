"""An agent runs on any env that differs only in what its policy does not use."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import SyncVectorEnv
from scripted import Scripted, quick_fit

import tfagents_lite as rl
from tfagents_lite.core.space_differences import difference


@pytest.mark.parametrize("other", [Box(0, 1.5, (2,)), Box(-np.inf, np.inf, (2,), np.float64), Box(0, 9, (2,), int)])
def test_other_bounds_and_dtypes_of_observations_work(other):
    agent = quick_fit(Scripted(Box(0, 1, (2,))))
    assert agent.evaluate(Scripted(other), 1).mean == 3
    logs = agent.fit(lambda: Scripted(other), 8, num_envs=2, validation_env=Scripted(other), verbose=0).history
    assert logs["env_steps"] == [12] and logs["val_episode_return"] == [3]


def test_each_copy_may_have_bounds_from_its_own_data():
    highs = iter(range(1, 9))
    assert quick_fit(lambda: Scripted(Box(0, next(highs), (2,))), 32).env_steps == 32


def test_demonstrations_may_have_other_bounds():
    shown = rl.Log.record(lambda _: 0, Scripted(Box(0, 1, (2,))), episodes=2)
    agent = rl.GAIL(demonstrations=shown, rollout_steps=4, update_epochs=1, hidden_units=(), run_eagerly=True)
    agent.fit(Scripted(Box(0, 1.5, (2,))), 4, verbose=0)
    assert agent.env_steps == 4


@pytest.mark.parametrize(("built", "given"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_actions_reach_the_env_in_its_own_dtype_and_bounds(built, given):
    def env(dtype):  # It asserts that its space contains each action, and 0.1 is larger in float32.
        return Scripted(action_space=Box(-0.1, 0.1, (8,), dtype))

    agent = quick_fit(env(built))
    for other in (env(given), SyncVectorEnv([lambda: env(given)])):
        assert agent.evaluate(other, 2, deterministic=False).mean == 3


def test_an_in_graph_env_gets_actions_in_its_own_dtype():
    pendulum = rl.envs.Pendulum()  # Its float32 arithmetic would refuse a float64 tensor.
    agent = quick_fit(Scripted(Box(-9, 9, (3,), np.float64), action_space=Box(-2, 2, (1,), np.float64)))
    assert agent.fit(pendulum, 4, num_envs=1, verbose=0).history["env_steps"] == [8]


def test_a_small_image_that_is_scaled_by_its_bounds_must_keep_them():
    ours, theirs = (Scripted(Box(0, high, (5, 5, 1))) for high in (1, 255))
    assert quick_fit(ours).evaluate(theirs, 1).mean == 3
    with pytest.raises(ValueError, match=r"observation.high\[0, 0, 0\] is 255.0, not 1.0, and the policy scales"):
        quick_fit(ours, normalize_observations=False).evaluate(theirs)


@pytest.mark.parametrize(
    ("role", "ours", "theirs", "message"),
    [
        ("action", Box(0, 1, (40,)), Box(0, np.float32([1] * 39 + [2])), "action.high[39] is 2.0, not 1.0"),
        ("action", Box(0, 3, (1,)), Box(0, 3, (1,), np.int64), "action holds int64, not float32"),
        ("action", Discrete(3), Discrete(3, start=-1), "action.start is -1, not 0"),
        ("observation", MultiDiscrete([2, 3]), MultiDiscrete([2, 4]), "observation.nvec[1] is 4, not 3"),
        ("observation", Box(0, 1, (2,)), Box(0, 1, (3,)), "observation has shape (3,), not (2,)"),
        ("observation", Discrete(2), Box(0, 1, ()), "observation is a Box, not a Discrete"),
        ("observation", Dict(a=Discrete(2)), Dict(b=Discrete(2)), "observation['a'] is missing"),
        ("observation", Dict(a=Discrete(2)), Dict(a=Discrete(2), b=Discrete(2)), "observation['b'] is extra"),
        ("observation", Box(0, 255, (84, 84, 3), np.uint8), Box(0, 1, (84, 84, 3)), "observation.high[0, 0, 0] is 1.0"),
    ],
)
def test_the_first_difference_that_matters_is_shown(role, ours, theirs, message):
    assert difference(role, ours, theirs).startswith(message)
