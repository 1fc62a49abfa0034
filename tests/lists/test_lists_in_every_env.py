"""Lists and candidates in each kind of env that `fit`, `evaluate` and `compare` take."""

import functools
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from list_envs import History, Neighbour, Queue, Shelf
from pettingzoo import AECEnv, ParallelEnv
from scripted import quick_agent, quick_fit

import tfagents_lite as rl
from tfagents_lite.acting.players import RandomPlayer
from tfagents_lite.core import spaces
from tfagents_lite.envs.opening import open_one

NUMBERS = Sequence(Box(0, 99, (1,)), stack=True)


class Countdown(gym.Env):
    """Its list and its mask shrink at each step, in arrays that it reuses. It is cut with one item left."""

    observation_space, action_space = Dict(left=NUMBERS), Discrete(9)

    def __init__(self, count):
        self.count, self.items, self.legal = count, np.zeros((count, 1), np.float32), np.zeros(count, bool)

    def reset(self, *, seed=None, options=None):
        return self._show(self.count)

    def step(self, place):
        observation, info = self._show(self.length - 1)
        return observation, 0.0, False, self.length == 1, info

    def _show(self, length):
        self.length, self.items[:], self.legal[:] = length, length, np.arange(self.count) == length - 1
        return {"left": self.items[:length]}, {"action_mask": self.legal[:length]}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, functools.partial(AsyncVectorEnv, shared_memory=False)])
def test_a_vector_env_gives_each_list_and_mask_as_its_env_did(kind, mode):
    counts = np.array([4, 2, 3])
    env = kind([functools.partial(Countdown, count) for count in counts], autoreset_mode=mode)
    with closing(env), closing(open_one(env, True, "left")) as envs:
        envs.reset(0)
        lengths = counts
        for _ in range(5):
            outcome, final = envs.step(np.zeros(3, np.int64)), lengths - 1
            lengths = np.where(final == 1, counts, final)
            for view, expected in ((outcome.final, final), (outcome.next, lengths)):
                shown = [x["left"].tolist() for x in spaces.rows(Countdown.observation_space, view.observation)]
                assert shown == [[[length]] * length for length in expected]
                np.testing.assert_array_equal(view.action_mask, np.eye(9, dtype=bool)[expected - 1])


def vector(make, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([make] * 3, autoreset_mode=mode)


MASKED = {"candidates": "items", "action_mask": True}
KINDS = {
    "an instance": (Neighbour, {"candidates": True}),
    "a checked env": (lambda: gym.make(gym.envs.registration.EnvSpec("Queue-v0", Queue)), {"candidates": "jobs"}),
    "graphs": (lambda: vector(Neighbour, AutoresetMode.SAME_STEP), {"candidates": True}),
    "unstacked items": (lambda: vector(History), {}),
    "a lagging vector env": (lambda: gym.vector.VectorWrapper(vector(lambda: Queue(2))), {"candidates": "jobs"}),
    "masks of rows": (lambda: vector(lambda: Shelf(picks=2, form="rows", mask="info")), MASKED),
    "masks in the observation": (lambda: vector(lambda: Shelf(picks=2, mask="observation")), MASKED),
}


@pytest.mark.parametrize(("make", "arguments"), KINDS.values(), ids=KINDS)
def test_an_agent_and_random_play_take_only_legal_actions(make, arguments):
    with closing(make()) as env:
        agent = quick_fit(env, **arguments)
        assert np.isfinite(agent.evaluate(env, 3).mean)
        assert np.isfinite(rl.evaluate("random", env, 20, candidates=arguments.get("candidates")).mean)


def test_an_id_and_a_second_fit_that_goes_on_with_its_episodes(monkeypatch):
    monkeypatch.setitem(gym.registry, "Queue-v0", gym.envs.registration.EnvSpec("Queue-v0", Queue))
    agent = quick_agent(candidates="jobs")
    logs = [agent.fit("Queue-v0", 8, num_envs=2, verbose=0).history for _ in range(2)]
    assert logs[1]["episode_length"][-1] == 6


def test_other_processes_are_tried_with_legal_slates():
    agent = quick_agent(**MASKED)
    agent.fit(functools.partial(Shelf, picks=3, mask="info"), 8, num_envs=2, processes=2, verbose=0)
    assert agent.env_steps == 8


class SharedQueue(Queue):
    jobs = np.zeros((0, 2), np.float32)

    def __setattr__(self, name, value):
        setattr(SharedQueue, name, value) if name == "jobs" else super().__setattr__(name, value)


def test_copies_that_share_their_list_are_found():
    with pytest.raises(ValueError, match="share one state"):
        quick_agent(candidates="jobs").fit(lambda: SharedQueue(400), 200, num_envs=2, verbose=0)


def test_scoring_takes_other_rows_and_places_but_training_does_not():
    few, many = (functools.partial(Shelf, count, 2, "rows", "observation") for count in (4, 30))
    agent = quick_agent(**MASKED)
    logs = agent.fit(few, 4, num_envs=1, validation_env=many, validation_episodes=2, verbose=0).history
    assert np.isfinite(logs["val_episode_return"]).all()
    observation, _ = (env := many()).reset(seed=rl.envs.opening.first_seed(0))
    assert agent.evaluate(many, 1, seed=0).mean == pytest.approx(env.step(agent.predict(observation))[1])
    with pytest.raises(ValueError, match="can act on these spaces, but not learn from them"):
        agent.fit(many, 4, verbose=0)


class Highest(rl.envs.GraphEnv):
    """Five rows, of which the first is illegal. Picking that, or one twice, pays -100."""

    observation_space, action_space = Box(0, 1, (5, 1)), MultiDiscrete([5, 5])

    def reset(self, count, seed):
        return tf.random.stateless_uniform([count, 5, 1], seed)

    def step(self, state, action, seed):
        is_legal = tf.reduce_all((action > 0) & (action < 5), axis=1) & (action[:, 0] != action[:, 1])
        return state, tf.where(is_legal, 1.0, -100.0), tf.ones_like(is_legal)

    def observe(self, state):
        return state

    def action_mask(self, state):
        return tf.tile([tf.range(5) > 0], [state.shape[0], 1])


def test_a_graph_env_gives_rows_and_one_mask_for_a_slate():
    agent = rl.A2C(candidates=True, action_mask=True, rollout_steps=4)
    assert agent.fit(Highest, 64, epochs=1, verbose=0).history["episode_return"] == [1]
    assert agent.evaluate(Highest).mean == rl.evaluate("random", Highest, candidates=True).mean == 1
    env = Highest()
    env.observation_space = NUMBERS
    with pytest.raises(ValueError, match="give the items as the rows of a Box"):
        quick_fit(env)


class Pile:
    """Two players take numbers from a pile. The last of them is never legal while there are others."""

    possible_agents = ("a", "b")
    metadata = {"name": "pile"}

    def __init__(self, dtype=np.float32):
        self.space = Sequence(Box(0, 99, (1,), dtype), stack=True)

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return Discrete(50)

    def observe(self, agent):
        return np.float32(self.pile)[:, None]

    def info(self):
        return {"action_mask": np.arange(len(self.pile)) < max(1, len(self.pile) - 1)}

    def worth(self, place):
        assert self.info()["action_mask"][place]
        return self.pile[place]


class Turns(Pile, AECEnv):
    def reset(self, seed=None, options=None):
        self.pile, self.agents, self.agent_selection = [1, 2, 3, 4], ["a", "b"], "a"
        self.rewards, self._cumulative_rewards, self.truncations = (dict.fromkeys("ab", 0) for _ in range(3))
        self.terminations, self.infos = dict.fromkeys("ab", False), dict.fromkeys("ab", self.info())

    def step(self, place):
        if self.terminations[player := self.agent_selection]:
            return self._was_dead_step(place)
        self.rewards = dict.fromkeys("ab", 0) | {player: self.worth(place)}
        del self.pile[place]
        self.terminations, self.infos = dict.fromkeys("ab", not self.pile), dict.fromkeys("ab", self.info())
        self.agent_selection = "b" if player == "a" else "a"
        return None


class AtOnce(Pile, ParallelEnv):
    """Player b leaves after one step."""

    def reset(self, seed=None, options=None):
        self.pile, self.agents = [1, 2, 3], ["a", "b"]
        return dict.fromkeys("ab", self.observe("a")), dict.fromkeys("ab", self.info())

    def step(self, actions):
        rewards = {player: self.worth(place) for player, place in actions.items()}
        del self.pile[actions["a"]]
        self.agents = ["a"] if self.pile else []
        ended = {player: player not in self.agents for player in actions}
        return dict.fromkeys(actions, self.observe("a")), rewards, ended, {}, dict.fromkeys(actions, self.info())


def highest_legal(pile):
    return np.argmax(pile[: max(1, len(pile) - 1)])


@pytest.mark.parametrize(("game", "best"), [(Turns, (4 + 6) / 2), (AtOnce, (6 + 2) / 2)])
def test_games(game, best):
    agent = rl.A2C(candidates=True, seed=0, rollout_steps=4)
    agent.fit(game, 64, num_envs=4, verbose=0)
    assert agent.settings.action_mask and agent.evaluate(game, 4, opponent="random").mean > 0
    assert rl.evaluate("random", game, 4, opponent=agent).mean > 0
    opponent = highest_legal if game is Turns else None
    assert rl.evaluate(highest_legal, game, 2, opponent=opponent, candidates=True).mean == best
    with pytest.raises(ValueError, match="the items' dtypes must be the same"):
        rl.evaluate("random", lambda: game(np.float64), 1, opponent=agent)


def test_random_play_is_uniform_over_the_slates_that_a_list_and_its_mask_allow():
    env = Countdown(4)
    env.action_space = MultiDiscrete([9, 9], start=[1, 1])
    with closing(open_one(env, False, "left")) as envs:
        view = tf.nest.map_structure(lambda x: np.repeat(x, 6000, axis=0), envs.reset(0))
    view = view._replace(action_mask=np.tile(np.arange(9) != 1, (6000, 2)))
    slates = RandomPlayer(envs.env_spaces).act(view, None, np.zeros(6000), np.random.default_rng(0))[0]
    found, counts = np.unique(slates, axis=0, return_counts=True)
    assert found.tolist() == [[1, 3], [1, 4], [3, 1], [3, 4], [4, 1], [4, 3]]
    np.testing.assert_allclose(counts, 1000, rtol=0.15)


def test_random_play_that_was_not_told_says_so_when_it_fails():
    with pytest.raises(IndexError, match="pass candidates="):
        rl.evaluate("random", Queue, seed=0)


def test_a_function_gets_lists_as_the_env_gives_them():
    assert rl.evaluate(lambda seen: next(x["kind"] for x in seen["events"] if x["kind"]) - 1, History).mean == 1

    def follow(graph):
        return graph.edge_links[(graph.nodes[graph.edge_links[:, 0], 0] == 1) & (graph.edges == 1)][0, 1]

    assert rl.evaluate(follow, Neighbour, candidates=True).mean == 1


def test_a_functions_picks_are_checked():
    with pytest.raises(ValueError, match=r"gave 3, past the end of the 3 items of observation\['jobs'\]"):
        rl.evaluate(lambda _: 3, Queue, candidates="jobs")
    with pytest.raises(ValueError, match="must be different ones"):
        rl.evaluate(lambda _: [1, 1], Shelf(picks=2), candidates="items")


def test_compare_tells_random_play_the_agents_candidates():
    entrants = {"agent": quick_agent(candidates="jobs"), "random": "random", "best": Queue.best}
    result = rl.compare(entrants, Queue(), 8, seeds=1, episodes=5, verbose=False)
    assert not result.failures and result.chance("best", "random") == 1
    told = rl.compare({"random": "random"}, Queue, seeds=1, episodes=5, picks_from="jobs", verbose=False)
    assert told.returns["random"] == result.returns["random"]
    with pytest.raises(ValueError, match="picks from one list"):
        rl.compare(entrants, Queue, picks_from="tasks")


@pytest.mark.exhaustive
def test_compare_trains_in_other_processes(capsys):
    result = rl.compare({"agent": quick_agent(candidates="jobs")}, Queue, 8, seeds=1, episodes=2)
    assert not result.failures and "take turns" not in capsys.readouterr().out
