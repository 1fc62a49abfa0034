"""Agents learn from lists, and act on longer ones than they have seen."""

import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from list_envs import History, Neighbour, Queue, Shelf

import tfagents_lite as rl

pytestmark = pytest.mark.filterwarnings("ignore:.*were a warm-up")
SMALL = {"seed": 0, "item_units": (32,)}
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def score(policy, env, episodes=200):
    return rl.evaluate(policy, env, episodes, seed=1).mean


@pytest.mark.parametrize(("kind", "steps"), [("PPO", 10_000), ("DQN", 6000)])
def test_it_learns_on_6_jobs_to_order_60(kind, steps):
    agent = getattr(rl, kind)(candidates="jobs", **SMALL)
    agent.fit(Queue, steps, verbose=0)
    first_come, best = (score(rule, partial(Queue, 60), 10) for rule in (lambda _: 0, Queue.best))
    assert first_come / best > 1.4
    assert score(agent, partial(Queue, 60), 10) / best < 1.05


@pytest.mark.parametrize(
    ("kind", "picks", "options"),
    [
        ("PPO", 3, {}),
        ("Rainbow", 1, {}),
        exhaustive("A2C", 3, {}),
        exhaustive("IQL", 3, {}),
        exhaustive("RANDAL", 1, {}),
        exhaustive("UNREAL", 1, {}),
        exhaustive("SyncDQN", 1, {}),
        exhaustive("QRDQN", 1, {}),
        exhaustive("QUOTA", 1, {}),
        exhaustive("CQL", 1, {}),
        exhaustive("DQN", 1, {"exploration": rl.ParameterNoise(), "dueling": False, "intrinsic": rl.RND()}),
        exhaustive("DQN", 1, {"auxiliary": [rl.ValueReplay(), rl.RewardPrediction()], "prioritized": True}),
    ],
)
def test_the_best_item_depends_on_the_rest_of_the_observation(kind, picks, options):
    """The env itself fails on a repeat. Random picks earn 0."""
    agent, larger = getattr(rl, kind)(candidates="items", **SMALL, **options), partial(Shelf, 30, picks)
    agent.fit(partial(Shelf, 8, picks), {"Rainbow": 5000, "A2C": 60_000, "UNREAL": 60_000}.get(kind, 15_000), verbose=0)
    assert score(agent, larger) > 0.85 * score(larger().best, larger)


def test_it_follows_the_edges_of_a_graph():
    agent = rl.PPO(candidates=True, **SMALL)
    agent.fit(Neighbour, 6000, verbose=0)
    assert score(agent, partial(Neighbour, 40)) > 0.95


@pytest.mark.parametrize("kind", ["PPO", exhaustive("DQN"), exhaustive("SAC"), exhaustive("TD3"), exhaustive("TDL")])
def test_a_list_keeps_its_order_unless_it_is_a_set(kind):
    env = partial(History, box=kind not in ("PPO", "DQN"))
    ordered, as_set = (getattr(rl, kind)(sets=sets, **SMALL) for sets in ([], ["events"]))
    ordered.fit(env, 20_000 if kind == "TDL" else 5000, verbose=0)
    assert score(ordered, env) > 0.95
    if kind == "PPO":
        with warnings.catch_warnings(action="ignore"):  # It may say that it has learnt nothing.
            as_set.fit(env, 5000, verbose=0)
        assert score(as_set, env) < 0.65


class Forgetful(Shelf):
    """Shows the taste for one step, in which picks earn nothing, and then asks."""

    def __init__(self):
        super().__init__(mask="info")
        self.observation_space = Dict(items=self.observation_space["items"], taste=Box(-1, 1, (2,)))

    def reset(self, **options):
        self.has_shown = False
        return super().reset(**options)

    def step(self, action):
        seen, reward, _, _, info = super().step(action)
        is_last, self.has_shown = self.has_shown, True
        return seen | {"taste": np.zeros(2, np.float32)}, reward * is_last, is_last, False, info


@pytest.mark.parametrize(("kind", "steps"), [("PPO", 20_000), exhaustive("DQN", 12_000)])
def test_candidates_are_scored_by_what_the_memory_holds(kind, steps):
    """Without the taste no pick earns more than 0, and the best legal one earns about 0.4."""
    agent = getattr(rl, kind)(candidates="items", action_mask=True, memory="gru", **SMALL)
    agent.fit(Forgetful, steps, verbose=0)
    assert score(agent, Forgetful, 500) > 0.3
