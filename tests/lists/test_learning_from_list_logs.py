"""Agents that learn from logs with lists, and estimates from such logs."""

import functools

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete
from list_envs import History, Queue, Shelf

import tfagents_lite as rl
from tfagents_lite.algorithms.gail_learners import ListSteps
from tfagents_lite.logs.picks import spaces_with

SMALL = {"seed": 0, "item_units": (32,), "batch_size": 64}


def shelf_log(env, rows, seed=0, allows=None, propensity_factor=1.0, **options):
    """Uniform legal picks, among the items that `allows`. Its spaces are inferred, unless `options` give them."""
    generator, steps = np.random.default_rng(seed), []
    env.reset(seed=seed)
    for _ in range(rows):
        seen, _ = env.reset()
        free = np.flatnonzero(env.legal & (allows(seen) if allows else True))
        action = generator.choice(free, env.picks, replace=False)
        chance = propensity_factor / np.prod(len(free) - np.arange(env.picks))
        steps.append((seen, action, env.step(action)[1], min(chance, 1), env.legal))
    seen, actions, rewards, chances, masks = map(list, zip(*steps, strict=True))
    observations = {key: [x[key] for x in seen] for key in seen[0]}
    masks = masks if env.mask == "info" else None
    return rl.Log.from_arrays(
        observations, actions, rewards=rewards, propensities=chances, action_masks=masks, **options
    )


def share_of_best(agent, env):
    """Random picks earn about 0."""
    return agent.evaluate(env, 200, seed=1).mean / rl.evaluate(env.best, env, 200, seed=1).mean


@pytest.fixture(scope="module")
def log():
    return shelf_log(Shelf(), 4000)


@pytest.fixture(scope="module")
def iql(log):
    agent = rl.IQL(candidates="items", **SMALL)
    agent.fit(log, 600, epochs=1, verbose=0)
    return agent


def test_iql_improves_on_a_random_log_and_acts_on_longer_lists(iql):
    assert share_of_best(iql, Shelf()) > 0.7
    assert share_of_best(iql, Shelf(50)) > 0.7
    items = np.zeros((300, 2))
    items[250] = 1
    assert iql.predict({"items": items, "taste": [1, 1]}) == 250


def test_an_agent_goes_on_from_a_log_with_no_spaces_to_the_env(iql, log, tmp_path):
    iql.save(tmp_path / "iql.keras")
    agent = rl.load(tmp_path / "iql.keras", log=log)
    assert agent.has_learnt_from(log)
    assert agent.fit(functools.partial(Shelf, 20), 64, epochs=1, verbose=0).history["loss"][0] > 0
    assert share_of_best(agent, Shelf(20)) > 0.7


def test_bc_copies_slates_of_rows_and_acts_on_more_rows():
    recorded = rl.Log.record(Shelf(6, 2, "rows").best, Shelf(6, 2, "rows"), 1000, seed=0)
    agent = rl.BC(candidates="items", **SMALL)
    agent.fit(rl.Log.from_arrays(recorded.observations, recorded.actions), 400, epochs=1, verbose=0)
    assert share_of_best(agent, Shelf(30, 2, "rows")) > 0.7
    assert rl.Log.record(agent, Shelf(30, 2, "rows"), 3).observations["items"].shape == (3, 30, 2)


def test_cql_learns_with_masks_as_long_as_the_lists():
    env = Shelf(mask="info")
    masked = shelf_log(env, 2000, action_space=env.action_space)
    agent = rl.CQL(candidates="items", **SMALL)
    agent.fit(masked, 400, epochs=1, verbose=0)
    recorded = rl.Log.record(agent, env, 200, seed=1)  # The env refuses an item that is sold out.
    assert recorded.rewards.mean() > masked.rewards.mean() + 0.12


def test_a_data_set_of_lists_mixes_with_a_replay_that_has_memory():
    log = rl.Log.record(Queue.best, Queue, 5, seed=0)

    class Learner(rl.DQN.learner):
        def experience(self):
            return rl.Mix(super().experience(), rl.DataSet(self, log))

        def loss(self, batch):
            self.log(logged_share=np.isin(batch.trajectory.reward, np.float32(log.rewards)).mean())
            return super().loss(batch)

    options = {"memory": "gru", "sequence_steps": 2, "burn_in": 1, "warmup_steps": 12, "batch_size": 8}
    agent = type("Mixed", (rl.DQN,), {"learner": Learner})(candidates="jobs", run_eagerly=True, **SMALL | options)
    assert agent.fit(Queue, 14, num_envs=1, epochs=1, verbose=0).history["logged_share"] == [0.5]


# GAIL


def test_gail_imitates_picks_and_saves_its_lists(tmp_path):
    demonstrations = rl.Log.record(Shelf().best, Shelf, 1000, seed=0)
    agent = rl.GAIL(demonstrations=demonstrations, candidates="items", rollout_size=256, **SMALL)
    agent.fit(Shelf, 5000, epochs=1, verbose=0)
    assert share_of_best(agent, Shelf(30)) > 0.6
    agent.save(tmp_path / "gail.keras", replay=True)
    loaded = rl.load(tmp_path / "gail.keras").demonstrations
    np.testing.assert_equal(loaded.observations, demonstrations.observations)


def test_gail_s_discriminator_knows_a_pick_by_its_item():
    items = np.random.default_rng(0).random((4, 2))
    lists, slates = [items, items[::-1], items], [[1, 2], [4, 3], [4, 3]]
    log = rl.Log.from_arrays(np.array(lists), slates, action_space=MultiDiscrete([4, 4], start=[1, 1]))
    env_spaces = spaces_with(log, True)
    examples = log.in_space("observations", env_spaces), log.actions
    first, reversed_, other = ListSteps(env_spaces, (8,)).encode(examples).numpy()
    np.testing.assert_allclose(first, reversed_, atol=1e-5)
    assert not np.allclose(first, other, atol=1e-3)


def test_gail_takes_a_list_that_it_does_not_pick_from():
    agent = rl.GAIL(demonstrations=rl.Log.record(lambda _: 1, History, 50, seed=0), rollout_size=128, **SMALL)
    agent.fit(History, 1500, epochs=1, verbose=0)
    assert rl.Log.record(agent, History, 20).actions.all()


def test_gail_refuses_to_simulate_lists_and_to_copy_a_bad_pick():
    log = rl.Log.record(Queue.best, Queue, 1)
    rows = rl.Log.from_arrays((np.ones((2, 3, 2)),), [0, 1], episodes=[0, 0])
    with pytest.raises(ValueError, match="cannot predict a Sequence or a Graph"):
        rl.GAIL(demonstrations=log).fit()
    for name, value in {"candidates": 0, "sets": [0]}.items():
        with pytest.raises(ValueError, match=f"cannot use {name} when it learns from a log alone"):
            rl.GAIL(demonstrations=rows, **{name: value}).fit()
    with pytest.raises(ValueError, match="row 3 of the log, the action 3 picks past the end"):
        rl.GAIL(demonstrations=rl.Log.from_arrays(log.observations, [3] * 6), candidates="jobs").fit(Queue)


# Estimates


def assert_near(estimate, truth):
    """At twice the interval's reach, so that no seed is needed to pass."""
    assert estimate.reliable, estimate.problems
    assert abs(estimate.mean - truth) < estimate.high - estimate.low < 0.25 * max(abs(truth), 1)


def test_an_estimate_holds_what_an_agent_or_a_rule_earns(iql, log):
    unseen = shelf_log(Shelf(12), 5000, seed=1)
    for policy in (iql, Shelf().best):
        assert_near(rl.estimate_value(policy, unseen), rl.evaluate(policy, Shelf(12), 1000, seed=0).mean)
    with pytest.warns(UserWarning, match="the agent learnt from this log"):
        assert not rl.estimate_value(iql, log).reliable


@pytest.mark.parametrize(
    "env", [Shelf(), Shelf(picks=2), Shelf(picks=2, mask="info"), Shelf(4, 2, "rows", "observation")]
)
def test_random_picks_weigh_a_random_log_evenly(env):
    log = shelf_log(env, 300, action_space=env.action_space)
    estimate = rl.estimate_value("random", log, method="ips", candidates="items")
    assert (estimate.mean, estimate.coverage) == pytest.approx((log.rewards.mean(), 1))


def test_an_estimate_follows_episodes_of_several_picks():
    generator = np.random.default_rng(0)
    played = rl.Log.record(lambda seen: generator.integers(len(seen["jobs"])), Queue(3), 2000, seed=0)
    chances = [1 / len(jobs) for jobs in played.observations["jobs"]]
    log = rl.Log.from_arrays(
        played.observations, played.actions, rewards=played.rewards, propensities=chances, terminated=played.terminated
    )
    assert_near(rl.estimate_value(Queue.best, log), rl.evaluate(Queue.best, Queue(3), 1000, seed=1).mean)


@pytest.mark.parametrize(
    ("policy", "options", "problem"),
    [
        (Shelf().best, {"propensity_factor": 2}, "weights average 0.[45]"),
        (lambda seen: 7, {}, "could not have taken the policy's action"),
        (
            lambda seen: np.argmax(seen["items"][:, 0]),
            {"allows": lambda seen: (seen["items"][:, 0] < 0.97) | (seen["items"][:, 0].min() > 0.97)},
            r"in a group of rows that is marked by the policy's item\[0\]",
        ),
    ],
)
def test_an_estimate_says_what_the_log_does_not_show(policy, options, problem):
    with pytest.warns(UserWarning, match=problem):
        estimate = rl.estimate_value(policy, shelf_log(Shelf(), 4000, **options), candidates="items")
    assert not estimate.reliable
    assert estimate.coverage < 1


def test_an_estimate_refuses_what_needs_a_model_of_lists(iql, log):
    rows = shelf_log(Shelf(4, form="rows"), 20, action_space=Discrete(4))
    for policy, given, options, message in [
        (Shelf().best, log, {"method": "doubly_robust"}, "for one-step episodes with candidates"),
        (Shelf().best, rows, {"method": "model", "candidates": "items"}, "needs a model of the log"),
        (iql, rl.Log.record(iql, Shelf, 3), {}, "pass propensities"),
        (iql, log, {"candidates": "taste"}, "was not made with candidates='taste'"),
        ("random", log, {}, "must know whether the action is a place"),
    ]:
        with pytest.raises(ValueError, match=message):
            rl.estimate_value(policy, given, **options)
