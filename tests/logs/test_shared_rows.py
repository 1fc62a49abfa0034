"""Logs that share rows, and logs that only look alike."""

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.logs.overlap import shares_rows, sketches


def day(seed, states):
    """The same customers come each day, in the same order. Most get the usual offer, and few click."""
    random = np.random.default_rng(seed)
    offer = random.choice(["usual", "gift", "none"], len(states), p=[0.9, 0.05, 0.05])
    return pd.DataFrame({"x": states, "offer": offer, "click": 1 * (random.random(len(states)) < 0.03)})


def overlaps(learnt, later):
    first = rl.Log.from_frame(learnt, state="x", action="offer", reward="click")
    second = rl.Log.from_frame(later.assign(more=0.5), state=["more", "x"], action="offer", reward="click")
    return shares_rows(second, first.columns, sketches(first, first.columns))


@pytest.mark.parametrize("states", [np.random.default_rng(0).normal(size=5000), np.resize(["north", "south"], 5000)])
def test_a_part_of_a_log_is_found_and_another_day_is_not(states):
    days = [day(seed, states) for seed in range(6)]
    assert overlaps(days[0], pd.concat(days[:2])) and overlaps(days[0], days[0][4000:])
    assert overlaps(pd.concat(days[:2]), pd.concat(days[1:3]))
    assert not any(overlaps(days[0], other) for other in days[1:])


def test_shuffled_rows_are_found_and_the_other_part_of_a_split_is_not():
    shuffled = (whole := day(0, np.arange(5000) / 7)).sample(frac=1, random_state=0)
    assert overlaps(shuffled[:4000], whole) and not overlaps(shuffled[:4000], shuffled[4000:])


def test_arrays_and_lists_are_found_too():
    random = np.random.default_rng(0)
    lists, rewards = [random.random((2 + row % 3, 2)) for row in range(200)], random.random(200)
    first, second, third = (
        rl.Log.from_arrays(lists[part], np.arange(200)[part] % 2, rewards=rewards[part])
        for part in (slice(100), slice(80, 200), slice(100, 200))
    )
    assert shares_rows(second, None, sketches(first, None)) and not shares_rows(third, None, sketches(first, None))


def test_an_agent_knows_the_log_of_its_own_loop():
    random, agent = np.random.default_rng(0), rl.PPO(seed=0, hidden_units=(4,), run_eagerly=True)
    with agent.online(Box(0, 1, (1,)), Discrete(2)) as live:
        for _ in range(20):
            live.observe(live.act(random.random(1))[1], random.random(), terminated=True)
    assert agent.has_learnt_from(live.to_log())
