"""What users forget, and the forms in which they hold their items."""

import warnings

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
from internals import build
from list_envs import Queue, Shelf

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces


@pytest.mark.parametrize("candidates", ["items", None])
def test_both_masks_are_obeyed(candidates):
    env_spaces = EnvSpaces(Dict(items=Box(0, 1, (4, 2)), action_mask=MultiBinary(4)), Discrete(4))
    agent = build(rl.A2C(seed=0, candidates=candidates, action_mask=True), env_spaces)
    seen = {"items": np.eye(4, 2), "action_mask": [0, 1, 1, 0]}
    assert agent.estimates(seen, action_mask=[1, 0, 1, 1])["probabilities"].tolist() == [0, 0, 1, 0]
    with pytest.raises(ValueError, match="allows no action that the observation's mask allows"):
        agent.predict(seen, action_mask=[1, 0, 0, 1])


def test_a_data_frame_of_items_goes_by_its_columns_names():
    item = Dict(price=Box(0, 9, ()), size=Box(0, 9, (2,)), kind=Discrete(3))
    agent = build(rl.A2C(seed=0, candidates=True), EnvSpaces(Sequence(item), Discrete(9)))
    items = [{"size": [1.0, x], "name": "a", "kind": x, "price": x / 2} for x in range(3)]
    expected = agent.estimates(items)["probabilities"]
    np.testing.assert_array_equal(agent.estimates(pd.DataFrame(items))["probabilities"], expected)
    batch = agent.estimates([pd.DataFrame(items[:1]), pd.DataFrame(items)])["probabilities"]
    np.testing.assert_allclose(batch[1], expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"observation\[1\]\['kind'\] is missing"):
        agent.predict([items[0], {"size": [1, 1], "price": 1}])


def test_a_log_does_not_guess_what_an_item_holds():
    def log_of(*prices):
        return rl.Log.from_arrays([pd.DataFrame({"price": prices[:count]}) for count in (1, 2, 3)], [0, 1, 1])

    assert log_of(3.0, 137.0, 50.0).observation_space.feature_space["price"].dtype == np.float32
    with pytest.raises(ValueError, match=r"item\['price'\] holds whole numbers that may be amounts or codes"):
        log_of(3, 137, 50)
    with pytest.raises(ValueError, match="must hold only numbers"):
        log_of("low", "high", "low")


def test_an_env_that_needs_candidates_says_so():
    hint = r"a place in observation\['(jobs|items)'\], name that in candidates"
    with pytest.raises(IndexError, match=hint):
        rl.A2C(seed=0, run_eagerly=True).fit(Queue(), 8, verbose=0)
    with pytest.raises(ValueError, match=hint):
        rl.A2C(seed=0, run_eagerly=True, action_mask=True).fit(Shelf(40, mask="info"), 8, verbose=0)


@pytest.mark.parametrize("form", ["rows", "sequence"])
def test_a_log_of_picks_warns_an_agent_without_candidates(form):
    generator, env = np.random.default_rng(0), Shelf(picks=3, form=form)
    seen = [env.reset(seed=seed)[0] for seed in range(200)]
    observations = {key: [x[key] for x in seen] for key in seen[0]}

    def fit(actions):
        rl.BC(seed=0, run_eagerly=True, action_modes=0).fit(rl.Log.from_arrays(observations, actions), 1, verbose=0)

    with pytest.warns(UserWarning, match=r"look like picks from observation\['items'\]"):
        fit(np.array([env.best(x) for x in seen]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*look like picks")
        fit(generator.integers(8, size=(200, 3)))
