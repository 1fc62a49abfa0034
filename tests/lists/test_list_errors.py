"""What the readers make of lists: exact values for good ones, and for bad ones an error that names the cause."""

import collections
import re
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)
from gymnasium.vector.utils import concatenate, create_empty_array
from list_envs import Queue, Shelf
from scripted import quick_agent, quick_fit

import tfagents_lite as rl
from tfagents_lite.core import nests
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.items import items_of
from tfagents_lite.core.lists import MOST_EDGES, MOST_ITEMS
from tfagents_lite.envs.opening import open_one
from tfagents_lite.reading.reader import AnyLengthReader

PAIRS = Sequence(Box(0, 9, (2,)), stack=True)
SINGLES = Sequence(Box(0, 9, (1,)), stack=True)
CODES = Sequence(Discrete(3), stack=True)
JOBS = Sequence(Dict(kind=Discrete(3), size=Box(0, 9, (2,))), stack=True)
TUPLES = Sequence(Tuple([Discrete(9), Discrete(9)]), stack=True)
LOOSE_TUPLES = Sequence(TUPLES.feature_space)
GRAPH = Graph(Box(0, 9, (1,)), Discrete(2))
NODES, PLACES, SLATE = np.ones((3, 1), np.float32), Discrete(4), MultiDiscrete([4, 4])
THREE = np.ones((3, 2), np.float32)


class Shows(gym.Env):
    """A good list of two items, and then the one that a test gives."""

    def __init__(self, space, given, actions=PLACES, mask=None, ends=False):
        self.observation_space, self.action_space = Dict(x=space), actions
        self.second = {"x": given}, 0.0, ends, False, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        packed = nests.Packed(self.observation_space["x"])
        return {"x": packed.unpack([bytes(2 * x.record.itemsize) for x in packed.tables])}, {"action_mask": [1, 1]}

    def step(self, action):
        return self.second


def in_an_env(space, given, actions=PLACES, mask=None, ends=False):
    with closing(open_one(Shows(space, given, actions, mask, ends), mask is not None, "x")) as envs:
        envs.reset(0)
        return envs.step(np.zeros((1, *actions.shape), np.int64))


def from_a_caller(space, given, actions=PLACES, mask=None):
    """The lists as an env would give them, whether there was only one, and the masks."""
    reader = AnyLengthReader(EnvSpaces(Dict(x=space), actions).with_roles("x", ()), mask is not None)
    arrays, single = reader.observations({"x": given}, only_one=False)
    return list(map(reader.leaves[0].leaf.space.unpack, arrays[0])), single, reader.masks(arrays, mask, True)


BAD = {
    "empty": ((PAIRS, []), "observation['x'] is empty, so there is no candidate to pick"),
    "ragged": ((PAIRS, [[1, 2], [3]]), "observation['x'][1] has shape (1,), but must have (2,)"),
    "ragged singles": ((SINGLES, [[1], [2, 3]]), "observation['x'][1] has shape (2,), but must have (1,)"),
    "one bare item": ((PAIRS, [1, 2]), "observation['x'][0] has shape (), but must have (2,)"),
    "text": ((PAIRS, [[1, 2], [3, "many"]]), "observation['x'][1] is not numbers"),
    "a set": ((CODES, {0, 1}), "observation['x'] is not a list of items"),
    "None": ((PAIRS, None), "observation['x'] is not a list of items"),
    "NaN": ((SINGLES, [[1], [np.nan]]), "observation['x'][1] is not finite"),
    "overflow": ((PAIRS, [[1, 2], [1e300, 0]]), "observation['x'][1] holds 1e+300"),
    "category": ((CODES, [0, 2, 3]), "observation['x'][2] is 3, outside Discrete(3)"),
    "fraction": ((CODES, [0, 0.5]), "observation['x'][1] holds 0.5"),
    "inner category": ((JOBS, {"kind": [0, 7, 1], "size": THREE}), "observation['x'][1]['kind'] is 7"),
    "uneven parts": ((JOBS, {"kind": [0, 1], "size": THREE}), "observation['x'] has parts of different lengths"),
    "missing part": ((JOBS, [{"kind": 0}]), "observation['x'][0]['size'] is missing"),
    "no parts": ((JOBS, {}), "observation['x']['kind'] is missing"),
    "not stacked": ((TUPLES, ((1, 2), (3, 4), (5, 6))), "observation['x'] must be a tuple of 2 arrays"),
    "stacked": ((LOOSE_TUPLES, ([1, 2, 3], [4, 5, 6])), "observation['x'][0] must be a tuple of 2 parts"),
    "past the action": (
        (PAIRS, np.ones((5, 2))),
        "5 candidates, but the action space Discrete(4) has places for 4",
    ),
    "past the limit": ((CODES, np.zeros(MOST_ITEMS + 1, int)), "has 100,001 entries, and the limit is 100,000"),
    "far past it": ((CODES, range(10**12)), "the limit is 100,000"),
    "no such node": ((GRAPH, GraphInstance(NODES, [0, 1], [[0, 1], [1, 3]])), "edge_links[1] is [1, 3], an edge to no"),
    "negative node": ((GRAPH, GraphInstance(NODES, [0], [[-1, 0]])), "edge_links[0] is [-1, 0], an edge to no node"),
    "no links": ((GRAPH, GraphInstance(NODES, [0, 1], None)), "has 0 edge_links, but 2 edges"),
    "no edges": ((GRAPH, GraphInstance(NODES, None, [[0, 1]])), "has 1 edge_links, but 0 edges"),
    "no edge space": ((Graph(GRAPH.node_space, None), GraphInstance(NODES, [0], [[0, 1]])), "has no edge_space"),
    "links by column": ((GRAPH, GraphInstance(NODES, [0] * 3, [[0, 1, 2]] * 2)), "edge_links[0] has shape (3,)"),
    "many edges": ((GRAPH, GraphInstance(NODES, None, np.zeros((MOST_EDGES + 1, 2), np.int8))), "limit is 1,000,000"),
    "no graph": ((GRAPH, NODES), "observation['x'] must be a GraphInstance"),
    "short mask": ((PAIRS, THREE, PLACES, [1, 1]), "action_mask has 2 entries, for 3 candidates"),
    "nothing legal": ((PAIRS, THREE, PLACES, [0, 0, 0]), "action_mask allows no action"),
    "legal past the end": ((PAIRS, THREE, PLACES, [0, 0, 0, 1]), "action_mask allows no action"),
    "short for a slate": ((CODES, [1], SLATE), "has 1 candidates, too few for a slate of 2"),
    "masked for a slate": ((PAIRS, THREE, SLATE, [0, 1, 0]), "too few items for a slate of 2"),
}


@pytest.mark.parametrize(("arguments", "message"), BAD.values(), ids=BAD)
def test_a_bad_list_is_named_in_an_env_and_from_a_caller(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_a_caller(*arguments)
    with pytest.raises(ValueError, match=" of env 0 at step 1") as caught:
        in_an_env(*arguments)
    assert message in str(caught.value).replace(" of env 0 at step 1", "")


def test_the_last_step_may_have_no_candidates_and_any_mask():
    outcome = in_an_env(PAIRS, [], mask=[0, 0], ends=True)
    assert outcome.final.observation["x"].tolist() == [[b""]]
    assert outcome.next.action_mask.tolist() == [[True, True, False, False]]


def test_fit_and_predict_use_these_readers_and_the_agent_stays_usable():
    agent = quick_fit(Shows(PAIRS, THREE), candidates="x")
    for arguments, message in (BAD["empty"], BAD["ragged"], BAD["past the action"]):
        with pytest.raises(ValueError, match=re.escape(message[-25:])):
            agent.fit(Shows(*arguments), 4, verbose=0)
        with pytest.raises(ValueError, match=re.escape(message)):
            agent.predict({"x": arguments[1]})
    with pytest.raises(ValueError, match="takes one observation, not a batch"):
        agent.actor()({"x": [THREE, THREE]})
    assert agent.predict({"x": THREE[:1]}) == 0


def test_a_compiled_fit_refuses_the_first_step_of_its_first_envs():
    with pytest.raises(ValueError, match=r"observation\['jobs'\] of env 0 at step 0 has 501 candidates"):
        rl.A2C(candidates="jobs").fit(lambda: Queue(501), 8, verbose=0)


@pytest.mark.parametrize(
    ("space", "given", "lengths"),
    [
        (PAIRS, [[1, 2], [3, 4]], 2),
        (PAIRS, collections.deque(THREE), 3),
        (PAIRS, tf.ones([3, 2]), 3),
        (PAIRS, [[[1, 2]]], [1]),
        (PAIRS, np.ones((2, 3, 2)), [3, 3]),
        (PAIRS, (THREE, THREE[:1]), [3, 1]),
        (SINGLES, [1, 2, 3], 3),
        (SINGLES, [[1], [2]], 2),
        (SINGLES, [[[1]], [[2]]], [1, 1]),
        (CODES, [1, 2], 2),
        (CODES, [[1], [2]], [1, 1]),
        (Sequence(Box(0, 9, ()), stack=True), np.fromiter([np.ones(1), np.ones(1)], object), [1, 1]),
        (JOBS, [{"kind": 1, "size": [1, 2]}] * 2, 2),
        (JOBS, [{"kind": [1], "size": [[1, 2]]}] * 2, [1, 1]),
        (JOBS, {"kind": np.ones((2, 3)), "size": np.ones((2, 3, 2))}, [3, 3]),
        (GRAPH, {"nodes": NODES}, 3),
        (GRAPH, [GraphInstance(NODES, None, None)] * 3, [3, 3, 3]),
    ],
)
def test_one_list_is_told_from_a_batch(space, given, lengths):
    lists, single, _ = from_a_caller(space, given)
    found = [len(tf.nest.flatten(x)[0]) for x in lists]
    assert (found[0] if single else found) == lengths


def test_a_batch_of_tuples_is_read_alike_in_each_form():
    first, second = np.array([[1, 2], [3, 4]]), np.array([[5, 6], [7, 8]])
    lists = [(first[0], second[0]), (first[1], second[1])]
    for batch in ((first, second), (first.tolist(), second.tolist()), lists, tuple(lists)):
        np.testing.assert_array_equal(from_a_caller(TUPLES, batch)[0], lists)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PAIRS, [[[1, np.nan]], THREE]), "observation['x'][0] is not finite"),
        ((PAIRS, [THREE, [[1, 2], [3]]]), "observation['x'][1] (row 1) has shape (1,)"),
        ((PAIRS, [[], THREE]), "observation['x'] is empty"),
        ((SINGLES, [[1, 2], [3, 4]]), "observation['x'][0] has shape (2,), but must have (1,)"),
        ((GRAPH, [GraphInstance(NODES, [0], [[0, 9]])]), "an edge to no node"),
        ((PAIRS, THREE[:2], PLACES, np.ones((2, 2))), "a batch of 2 masks, for one observation"),
        ((PAIRS, [THREE[:2]] * 3, PLACES, np.ones((2, 2))), "a batch of 2 masks, for a batch of 3"),
        ((PAIRS, [THREE, THREE[:2]], PLACES, [1, 1, 1]), "action_mask (row 1) has 3 entries, for 2 candidates"),
        ((Box(0, 9, (4, 2)), np.ones((129, 2)), Discrete(4, dtype=np.int8)), "an action of int8 has places for 128"),
    ],
)
def test_a_callers_mistakes(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_a_caller(*arguments)


def test_one_list_does_not_go_with_a_batch_of_the_rest_nor_the_reverse():
    reader = AnyLengthReader(EnvSpaces(Dict(x=PAIRS, y=Box(0, 9, (2,))), PLACES), False)
    with pytest.raises(ValueError, match=r"\['x'\] is one list, observation\['y'\] has \(3, 2\)"):
        reader.observations({"x": THREE, "y": THREE}, False)
    with pytest.raises(ValueError, match=r"\['x'\] is a batch of 2 lists, observation\['y'\] has \(2,\)"):
        reader.observations({"x": [THREE, THREE], "y": THREE[0]}, False)


@pytest.mark.parametrize(
    ("observations", "actions", "arguments", "message"),
    [
        (Dict(jobs=PAIRS), PLACES, {"candidates": "job"}, "not among the observation's keys.*jobs"),
        (Dict(jobs=PAIRS), PLACES, {"sets": ["job"]}, "sets names 'job'"),
        (Dict(jobs=PAIRS), PLACES, {"candidates": True}, "as in candidates='jobs'"),
        (PAIRS, PLACES, {"candidates": "jobs"}, "pass candidates=True"),
        (Dict(jobs=PAIRS, day=Discrete(7)), PLACES, {"candidates": "day"}, "which is no list"),
        (Dict(jobs=PAIRS), PLACES, {"candidates": 1.5}, "candidates must be a key"),
        (Dict(jobs=PAIRS), PLACES, {"sets": [None]}, "Each of sets must be a key"),
        (PAIRS, Box(0, 1), {"candidates": True}, "the action is a place in the list"),
        (PAIRS, MultiDiscrete([3, 4]), {"candidates": True}, "MultiDiscrete of equal parts"),
        (PAIRS, MultiDiscrete([2] * 3), {"candidates": True}, "at most 2 different items"),
        (PAIRS, MultiDiscrete([99] * 65), {"candidates": True}, "at most 64 different items"),
        (Box(0, 1, (5, 4)), PLACES, {"candidates": True}, "has 5 rows"),
        (Dict(jobs=PAIRS, action_mask=CODES), PLACES, {"candidates": "jobs"}, "cannot be a list"),
        (Sequence(PAIRS), PLACES, {}, "items of observation hold Sequence"),
        (Graph(Dict(stops=PAIRS), None), PLACES, {}, "items of observation hold Sequence"),
        (Sequence(Text(4)), PLACES, {}, "give text as a Box of token ids"),
        (Sequence(Box(0, 1, (0,))), PLACES, {}, "items of observation are empty"),
        (PAIRS, CODES, {}, "action is a Sequence space"),
    ],
)
def test_bad_roles_and_spaces_are_refused_before_a_step(observations, actions, arguments, message):
    env = Shelf()
    env.observation_space, env.action_space = observations, actions
    with pytest.raises((TypeError, ValueError), match=message):
        quick_agent(**arguments).fit(env, 4, verbose=0)


def random_space(random, depth=0):
    kind, shape = random.integers(6 if depth < 2 else 4), tuple(random.integers(1, 4, random.integers(3)).tolist())
    if kind > 3:
        parts = [random_space(random, depth + 1) for _ in range(random.integers(1, 4))]
        return Tuple(parts) if kind == 4 else Dict(list(zip("zab", parts, strict=False)))
    if kind == 0:
        return [Discrete(3, start=-1), MultiDiscrete([2, 3]), MultiBinary(shape or 1)][random.integers(3)]
    dtype = random.choice(["bool", "float16", "float32", "float64", "int64", "int16", "uint8"])
    return Box(*{"bool": (0, 1), "uint8": (0, 255), "int64": (-(2**62), 2**62)}.get(dtype, (-99, 99)), shape, dtype)


def stacked(space, items):
    return concatenate(space, items, create_empty_array(space, len(items))) if items else create_empty_array(space, 0)


def assert_same(first, second):
    tf.nest.map_structure(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), first, second)


@pytest.mark.parametrize("form", ["stacked", "one by one", "graph"])
def test_any_nest_of_items_comes_back_exactly(form):
    random = np.random.default_rng(0)
    for seed in range(60):
        item = random_space(random)
        item.seed(seed)
        zero = tf.nest.map_structure(np.zeros_like, item.sample())  # So that the bytes end in zeros.
        lists = [[item.sample() for _ in range(random.integers(4))] + [zero], [], [zero], [item.sample()]]
        space = Graph(item, item) if form == "graph" else Sequence(item, stack=form == "stacked")
        given = [tuple(x) if form == "one by one" else stacked(item, x) for x in lists]
        if form == "graph":
            links = [np.int32(random.integers(len(x) or 1, size=(len(x), 2))) for x in lists]
            given = [GraphInstance(x, x, own) for x, own in zip(given, links, strict=True)]
        env_spaces = EnvSpaces(space, PLACES)
        reader, leaf = AnyLengthReader(env_spaces, False), env_spaces.lists[0]
        (batch,), single = reader.observations(given, False)
        assert not single
        for one, packed in zip(given, batch, strict=True):
            (alone,), single = reader.observations(one, False)
            assert single and alone.tolist() == [packed.tolist()]
            assert_same(leaf.space.unpack(packed), one)
        items, everything = items_of(leaf, tf.constant(batch)), stacked(item, [x for own in lists for x in own])
        assert_same(items.values, everything)
        assert items.lengths.numpy().tolist() == leaf.lengths(batch).tolist() == list(map(len, lists))
        if form == "graph":
            assert_same(items.edges.values, {"edge_links": np.concatenate(links), "edges": everything})
