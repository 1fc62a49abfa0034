"""Logs whose observations hold lists: what goes in, what comes back, and what is refused."""

import copy

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence
from list_envs import History, Neighbour, Queue, Shelf

import tfagents_lite as rl
from tfagents_lite.logs.arrays import chunks
from tfagents_lite.logs.picks import spaces_with
from tfagents_lite.logs.transitions import Transitions, fingerprint

JOBS = Sequence(Box(0, 10, (2,)), stack=True)


def jobs(*lengths):
    """The last number is 0, whose bytes NumPy's own strings would drop."""
    return [np.float32(np.arange(2 * n)[::-1]).reshape(n, 2) for n in lengths]


def steps_of(log, candidates=True):
    return Transitions.of(log, spaces_with(log, candidates))


def graph(nodes, *links):
    return GraphInstance(np.ones((nodes, 1)), np.arange(len(links)), np.reshape(links, (-1, 2)).astype(int))


@pytest.mark.parametrize("env", [Queue(), Shelf(), Neighbour(), History()], ids=lambda env: type(env).__name__)
def test_a_recorded_log_gives_lists_back_as_the_env_gave_them(env, tmp_path):
    seen = []
    log = rl.Log.record(lambda observation: seen.append(observation) or 0, env, 3, seed=0)
    wanted = {key: [x[key] for x in seen] for key in seen[0]} if isinstance(seen[0], dict) else seen
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        log.store(file)
        loaded = rl.Log.from_config(log.get_config())
        loaded.restore(file)
    given = rl.Log.from_arrays(log.observations, log.actions, observation_space=env.observation_space)
    inferred = rl.Log.from_arrays(log.observations, log.actions, rewards=log.rewards)
    for same in (log, loaded, given, copy.deepcopy(log)):
        np.testing.assert_equal(same.observations, wanted)
    np.testing.assert_equal(loaded.next_observations, log.next_observations)
    assert fingerprint(loaded) == fingerprint(inferred) == fingerprint(log)
    assert len(Transitions.of(inferred, log.env_spaces).rewards) == len(seen)


def test_lists_follow_their_episodes_and_fill_one_cell_each():
    log = rl.Log.from_arrays({"jobs": jobs(3, 5, 2, 4)}, [0, 1, 1, 3], episodes=list("abab"))
    assert repr(log) == "Log(4 steps in 2 episodes)"
    np.testing.assert_equal(log.to_frame()["observation_jobs"].tolist(), jobs(3, 2, 5, 4))
    steps, leaf = steps_of(log, "jobs"), spaces_with(log, "jobs").lists[0]
    assert leaf.space.lengths(steps.next_observations["jobs"]).tolist() == [2, 2, 4, 4]
    assert steps.has_successor.tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("extra", "name"), [({"discount": 0.5}, "discount"), ({"size": {"w": 1.0, "h": 2.0}}, "size.h")]
)
def test_a_feature_that_the_first_item_lacks_is_not_dropped(extra, name):
    item = {"price": 1.0, "size": {"w": 1.0}}
    with pytest.raises(ValueError, match=f"have '{name}', which the first lacks"):
        rl.Log.from_arrays([[item], [item, item | extra]], [0, 1])


def test_next_observations_show_the_episodes():
    log = rl.Log.from_arrays(jobs(2, 1, 2), [0, 0, 1], next_observations=jobs(1, 0, 1), terminated=[0, 1, 0])
    assert steps_of(log).goes_on.tolist() == [True, False, False]


def test_a_log_must_say_whether_its_shortest_lists_end_the_episodes():
    log = rl.Log.from_arrays(jobs(3, 2, 1) * 6, [0] * 18, rewards=np.ones(18), episodes=np.arange(18) // 3)
    with pytest.raises(ValueError, match="last rows have states that no other row has"):
        rl.IQL(candidates=True).fit(log)


@pytest.mark.parametrize(
    ("observations", "space"),
    [
        (jobs(2, 3), Sequence(Box(-np.inf, np.inf, (2,)), stack=True)),
        ([[], [[0.5, 1]]], Sequence(Box(-np.inf, np.inf, (2,)), stack=True)),
        ([[{"kind": 2}], [{"kind": 0}]], Sequence(Dict(kind=Discrete(3)))),
        ([graph(2), graph(3, [0, 2], [2, 1])], Graph(Box(-np.inf, np.inf, (1,)), Discrete(2))),
        (jobs(3, 3), Box(-np.inf, np.inf, (3, 2))),
    ],
)
def test_a_space_is_inferred_for_what_can_only_be_a_list(observations, space):
    log = rl.Log.from_arrays(observations, [0, 1])
    assert log.observation_space == space
    assert rl.Log.from_config(log.get_config()).inferred == ("observation", "action")


def test_lists_are_laid_out_again_for_an_env_with_other_dtypes():
    env_spaces = rl.Log.from_arrays(jobs(1), [0], observation_space=JOBS, action_space=Discrete(9)).env_spaces
    for given in (jobs(2, 3), jobs(3, 3)):
        packed = rl.Log.from_arrays([np.int64(x) for x in given], [0, 1]).in_space("observations", env_spaces)
        np.testing.assert_equal([env_spaces.lists[0].space.unpack(x) for x in packed], given)
    with pytest.raises(ValueError, match="has no list there"):
        rl.Log.from_arrays(jobs(2, 3), [0, 1]).in_space("observations", rl.Log.from_arrays([[0.5]], [0]).env_spaces)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": [[[1.0, 2]], [[1.0, 2], [3]]]}, r"row 1 of the log, observation\[1\] has shape \(1,\)"),
        ({"observations": [np.ones((1, 2)), np.ones((2, 3))]}, r"row 1 of the log, observation\[0\] has shape \(3,\)"),
        ({"observations": [[[1.0, 2]], [[1, 2], [3, np.nan]]]}, r"row 1 of the log, observation\[1\] is not finite"),
        ({"observations": [graph(2), graph(3, [0, 3])]}, r"row 1 of the log, observation.edge_links\[0\].*no node"),
        ({"observations": [[1.0, 2], [1.0, 2, 3]]}, "pass an observation_space that has a Sequence"),
        ({"observations": jobs(2, 3, 4)}, "actions has 2 rows, but there are 3 steps"),
        ({"observations": [], "observation_space": JOBS}, "observations is empty"),
        ({"observations": np.ma.masked_equal(jobs(2, 2), 0), "observation_space": JOBS}, "row 0 of the log"),
        ({"next_observations": [[], [[1.0]]]}, r"row 1 of the log, next_observation\[0\] has shape \(1,\)"),
        ({"actions": [[0, 1], [0, 1, 2]]}, "join the episodes end to end"),
        ({"action_masks": [[1, 1], [1, 2, 0]]}, "row 1 of the log, action_mask cannot be used"),
    ],
)
def test_a_bad_list_is_refused_by_its_row(arguments, message):
    with pytest.raises(ValueError, match=message):
        rl.Log.from_arrays(**{"observations": jobs(2, 3), "actions": [0, 1]} | arguments)


FIVE = {"action_space": Discrete(5)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": [1, 3]}, "row 1 of the log, the action 3 picks past the end of observation, which has 3 items"),
        ({"actions": [1, 4], "action_space": Discrete(5, start=1)}, "row 1 of the log, the action 4 picks past"),
        ({"actions": [0, -1]}, r"actions\[1\] holds -1"),
        ({"actions": [0, 0.5]}, r"actions\[1\] holds 0.5"),
        ({"actions": {"job": [0, 1]}}, "actions are places in the list"),
        ({"actions": [[0, 1], [2, 2]]}, r"row 1 of the log, the action \[2, 2\] picks an item twice"),
        ({"actions": [[0, 1, 2]] * 2}, "row 0 of the log, observation has 2 candidates, too few for a slate of 3"),
        ({"observations": jobs(2, 0)}, "row 1 of the log, observation is empty"),
        ({"observations": jobs(2, 6), **FIVE}, "row 1 of the log, observation has 6 candidates, but"),
        ({"next_observations": jobs(0, 6), **FIVE}, "row 1 of the log, next_observation has 6 candidates, but"),
        ({"action_masks": [[1, 1], [1, 0, 1]], **FIVE}, r"actions\[1\] is not allowed"),
        ({"action_masks": [[1, 1], [0, 0, 0]], **FIVE}, "row 1 of the log, action_mask allows no action"),
        ({"action_masks": [[1, 1], [1, 1]], **FIVE}, "row 1 of the log, action_mask has 2 entries, for 3"),
        ({"action_masks": [[1, 1], [1, 1, 1]]}, r"pass action_space=Discrete\(n\)"),
        ({"action_masks": np.ones((2, 5)), "next_observations": jobs(4, 4), **FIVE}, "candidates have no masks"),
    ],
)
def test_a_bad_pick_is_refused_before_the_agent_is_built(arguments, message):
    agent = rl.IQL(candidates=True)
    with pytest.raises(ValueError, match=message):
        agent.fit(rl.Log.from_arrays(**{"observations": jobs(2, 3), "actions": [0, 1], "rewards": [0, 1]} | arguments))
    assert not agent.built


def test_masks_of_a_list_s_length_or_of_the_places_mean_the_same():
    slate = {"actions": [[0, 1], [2, 0]], "action_space": MultiDiscrete([4, 4]), "episodes": [0, 0]}
    for masks in ([[1, 1], [1, 0, 1]], [[1, 1, 1, 1], [1, 0, 1, 0]], [[1, 1, 0, 0] * 2, [1, 0, 1, 1] * 2]):
        steps = steps_of(rl.Log.from_arrays(jobs(2, 3), action_masks=masks, **slate))
        assert steps.masks.tolist() == [[1, 1, 0, 0] * 2, [1, 0, 1, 0] * 2]
        assert steps.next_masks[0].tolist() == steps.masks[1].tolist()
    with pytest.raises(ValueError, match="masks differ in length"):
        rl.BC().fit(rl.Log.from_arrays(jobs(2, 3), [0, 1], action_masks=[[1, 1], [1, 1, 1]]))


def test_chunks_follow_the_lists_real_bytes():
    packed = rl.Log.from_arrays(jobs(1, 1, 2, 9, 1, 3), [0] * 6).batch("observations")
    assert list(chunks(packed, np.arange(6), most_bytes=32)) == [slice(0, 3), slice(3, 4), slice(4, 6)]
