"""Lists and candidates in a loop that the user owns."""

import itertools

import catalog
import internals
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import data_equivalence
from list_envs import History, Neighbour, Queue, Shelf

import tfagents_lite as rl
from tfagents_lite.core import spaces


def eager(name, env, online=None, **arguments):
    agent = catalog.small(name, None, run_eagerly=True, item_units=(4,), **arguments)
    return agent, agent.online(env.observation_space, env.action_space, **online or {})


def play(live, env, steps):
    """Returns each step's observation, mask and action."""
    played, (observation, info), episode = [], env.reset(seed=0), 0
    for _ in range(steps):
        action, ticket = live.act(observation, episode, info.get("action_mask"))
        played.append((observation, info.get("action_mask"), action))
        observation, reward, terminated, _, info = env.step(action)
        live.observe(ticket, reward, observation, terminated)
        if terminated:
            (observation, info), episode = env.reset(), episode + 1
    return played


def jobs(count):
    return {"jobs": np.full((count, 2), count, np.float32)}


def lengths(column):
    return [len(data) // 8 for data in np.ravel(column)]


@pytest.fixture
def rollouts(monkeypatch):
    seen = []
    internals.intercept_rollouts(monkeypatch, lambda policy, rollout, learn: seen.append(rollout.trajectory))
    return seen


@pytest.mark.parametrize(
    ("name", "arguments", "steps"),
    [
        ("PPO", {"rollout_size": 128, "update_epochs": 4}, 1536),
        pytest.param("DQN", {"warmup_steps": 100, "train_every": 4}, 1500, marks=pytest.mark.exhaustive),
    ],
)
def test_it_learns_to_pick_for_the_customer(name, arguments, steps):
    agent, env = getattr(rl, name)(seed=0, candidates="items", learning_rate=0.003, **arguments), Shelf()
    with agent.online(env.observation_space, env.action_space, steps=steps) as live:
        play(live, env, steps)
    best = rl.evaluate(env.best, env, 100, seed=0).mean
    assert agent.evaluate(Shelf(), 100, seed=0).mean > 0.6 * best  # Picking at random earns 0.


@pytest.mark.parametrize(
    ("name", "env", "arguments"),
    [
        ("PPO", Queue(), {"candidates": "jobs", "memory": "gru", "memory_units": 2, "rollout_steps": 2}),
        ("A2C", Shelf(picks=3, form="rows", mask="observation"), {"candidates": "items", "action_mask": True}),
        ("DQN", Neighbour(), {"candidates": True, "memory": "gru", "memory_units": 2, "train_every": 128}),
        ("DQN", Shelf(mask="info"), {"candidates": "items", "action_mask": True}),
        ("SAC", History(box=True), {}),
    ],
)
def test_every_kind_of_list_is_learnt_from_and_logged(name, env, arguments):
    agent, live = eager(name, env, **arguments)
    with live:
        played = play(live, env, 18)
    assert agent.env_steps == 18 and int(agent.optimizer.iterations) > 0
    log = live.to_log()
    np.testing.assert_array_equal(log.actions, [action for *_, action in played])
    logged = spaces.rows(env.observation_space, log.in_space("observations", agent.policy.env_spaces))
    assert data_equivalence(logged, [observation for observation, *_ in played])
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())


def test_the_propensities_of_slates_are_their_chances(rollouts):
    env = Shelf(4, picks=2)
    agent, live = eager("PPO", env, candidates="items", action_mask=True, rollout_steps=8)
    observation = {"items": np.float32([[1, 0], [0, 1], [-1, 1], [1, 1]]), "taste": np.float32([1, -1])}
    for _ in range(100):
        live.observe(live.act(observation, action_mask=[1, 1, 0, 1])[1], 0.0, terminated=True)
    log, first = live.to_log(), agent.estimates(observation, action_mask=[1, 1, 0, 1])["probabilities"]
    chances = dict(zip(map(tuple, log.actions.tolist()), log.propensities, strict=True))
    assert chances.keys() == set(itertools.permutations([0, 1, 3], 2))
    for place in (0, 1, 3):
        assert sum(x for slate, x in chances.items() if slate[0] == place) == pytest.approx(first[place], rel=1e-5)
    live.close()


@pytest.mark.parametrize("warmup_steps", [0, 100])
def test_the_propensity_of_a_pick_counts_only_the_legal_items(warmup_steps, rollouts):
    exploration, env = rl.EpsilonGreedy(0.5), Shelf(mask="info")
    arguments = {"candidates": "items", "action_mask": True, "exploration": exploration, "warmup_steps": warmup_steps}
    agent, live = eager("DQN", env, **arguments)
    with live:
        played = play(live, env, 12)
    greedy = np.array([agent.predict(observation, action_mask=mask) == action for observation, mask, action in played])
    uniform = 1 / np.array([mask.sum() for _, mask, _ in played])
    np.testing.assert_allclose(live.to_log().propensities, uniform if warmup_steps else (uniform + greedy) / 2, 1e-5)


def test_only_a_last_list_may_be_empty_and_a_refusal_loses_nothing(rollouts, monkeypatch):
    _, live = eager("DQN", Queue, candidates="jobs", action_mask=True)
    with live:
        with pytest.raises(ValueError, match=r"observation\['jobs'\] is empty"):
            live.act(jobs(0), action_mask=[])
        tickets = [live.act(jobs(2), action_mask=[1, 1])[1] for _ in range(3)]
        for wrong, message in [(jobs(0), r"observation\['jobs'\] is empty"), (jobs(501), "has 501 candidates")]:
            with pytest.raises(ValueError, match=message):
                live.observe(tickets[0], 1.0, wrong, next_action_mask=np.ones(len(wrong["jobs"])))
        live.observe(tickets[0], 1.0, jobs(0), truncated=True, next_action_mask=[])
        live.observe(tickets[1], 1.0, jobs(0), terminated=True)
        live.observe(tickets[2], 1.0, terminated=True)
    assert len(live.to_log()) == 3 and live.pending == live.expired == 0
    monkeypatch.undo()
    offline = catalog.small("IQL", None, run_eagerly=True, item_units=(4,), candidates="jobs", action_mask=True)
    assert np.isfinite(offline.fit(live.to_log(), 1, verbose=0).history["loss"]).all()
    assert set(np.ravel(rollouts[0].next_observation["jobs"])) == {b""}


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_mask_from_the_next_act_comes_with_its_own_list(name, rollouts):
    _, live = eager(name, Queue, candidates="jobs", action_mask=True)
    with live:
        first = live.act(jobs(1), "night", [1])[1]
        live.observe(first, 0.0, jobs(2))
        second = live.act(jobs(3), "night", [0, 0, 1])[1]
        third = live.act(jobs(5), "night", [0, 0, 0, 0, 1])[1]
        live.observe(second, 0.0, jobs(4))
        live.observe(third, 0.0, terminated=True)
    steps = rollouts[0]
    assert lengths(steps.next_observation["jobs"][:3, 0]) == [3, 5, 0]
    assert np.argwhere(steps.successor.action_mask[:2, 0]).tolist() == [[0, 2], [1, 4]]


def test_a_loop_takes_the_sizes_of_training():
    env = Shelf(form="rows")
    agent, live = eager("A2C", env, candidates="items")
    with live, pytest.raises(ValueError, match=r"observation\['items'\] has shape \(9, 2\)"):
        live.act(Shelf(9, form="rows").reset()[0])
    with pytest.raises(ValueError, match="can act on these spaces, but not learn"):
        agent.online(Shelf(9, form="rows").observation_space, Discrete(9))


def test_the_log_and_the_waiting_steps_take_what_their_lists_really_need(rollouts, monkeypatch):
    monkeypatch.setattr("tfagents_lite.sources.live.latest.USUAL_BYTES", 20_000)
    monkeypatch.setattr("tfagents_lite.system.limits.free_memory", lambda: 4 * 41_000)
    agent, live = eager("A2C", Queue, candidates="jobs")
    with live:
        for count, kept in [(1, 12), (500, 4)]:
            for _ in range(12):
                live.observe(live.act(jobs(count))[1], 0.0, terminated=True)
            assert len(live.to_log()) == kept
        with pytest.warns(UserWarning, match="The lists of the 10 tickets that wait"):
            tickets = [live.act(jobs(500), episode)[1] for episode in range(12)]
        assert (live.pending, live.expired) == (9, 3)
        assert live._episodes[0].last["observation0"] == b""
        with pytest.raises(ValueError, match="has expired"):
            live.observe(tickets[2], 0.0, terminated=True)
    with agent.online(log_capacity=12) as live:
        for _ in range(12):
            live.observe(live.act(jobs(500))[1], 0.0, terminated=True)
    with pytest.warns(UserWarning, match="9 steps, and not log_capacity=12"):
        live.to_log()


def test_a_loop_with_no_plan_needs_room_for_a_full_replay(monkeypatch):
    monkeypatch.setattr("tfagents_lite.compiling.devices.free_bytes", lambda device: 20_000_000)
    agent, live = eager("DQN", Queue, {"steps": 100}, candidates="jobs", replay_capacity=10_000, warmup_steps=999)
    with live:
        play(live, Queue(500), 2)
    with pytest.raises(ValueError, match="lower replay_capacity"), agent.online() as live:
        play(live, Queue(500), 2)
