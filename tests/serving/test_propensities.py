"""A propensity is how often that action is taken: in the `sample` signature, and online."""

import functools
import itertools
import json
from pathlib import Path

import catalog
import internals
import numpy as np
import pandas as pd
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from list_envs import Shelf
from scipy import stats

import tfagents_lite as rl
from tfagents_lite.models.sampling import for_sampling, within_modes
from tfagents_lite.serving.list_signature import ListSignature
from tfagents_lite.serving.servable import Servable
from tfagents_lite.serving.signature import Signature

DRAWS = 8000
SEEN = Box(-1, 1, (2,))
ROW = {"observation": np.float32([0.3, -0.6])}
MASK = {"action_mask": np.array([True, False, True, True, True])}
ITEMS = {
    "observation_items": np.float32([[1, 0], [0, 1], [-1, 1], [1, 1], [0, 0]]),
    "observation_taste": np.float32([1, -1]),
    "length_items": np.int32(4),
}


@pytest.fixture(autouse=True)
def no_learning_online(monkeypatch):
    internals.intercept_rollouts(monkeypatch, lambda policy, rollout, learn: None)


def opinionated(name, action_space, observation_space=SEEN, spread=1.0, **arguments):
    """An agent with random weights, since a new one finds all actions alike."""
    agent = catalog.small(name, None, run_eagerly=True, **arguments)
    agent.online(observation_space, action_space).close()
    generator = np.random.default_rng(0)
    for weight in agent.policy.trainable_weights:
        weight.assign_add(generator.normal(0, spread * np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
    return agent


def picker(name, picks=1, **arguments):
    env = Shelf(6, picks)
    return opinionated(name, env.action_space, env.observation_space, candidates="items", item_units=(8,), **arguments)


def repeated(row, count=DRAWS):
    return {name: np.repeat(np.asarray(value)[None], count, axis=0) for name, value in row.items()}


def sampled(agent, row=ROW, floor=None):
    """What an export's `sample` would answer, without the cost of writing it."""
    policy = for_sampling(within_modes(internals.learner_of(agent).acting_policy()), floor)
    signature = (ListSignature if policy.env_spaces.lists else Signature)(policy)
    noise = np.random.default_rng(0).random((DRAWS, policy.noise_size), np.float32)
    outputs = signature._step({name: tf.constant(x) for name, x in repeated(row).items()}, tf.constant(noise))
    return {name: np.asarray(x) for name, x in outputs.items()}


def assert_as_often(happened, probability):
    """Fails by chance once in 10^8."""
    count, total = happened.sum(), len(happened)
    assert min(stats.binom.cdf(count, total, probability), stats.binom.sf(count - 1, total, probability)) > 5e-9


def chances(outputs, names=("action",)):
    """Each action's propensity, once it has been checked against the action's frequency."""
    propensities = outputs["propensity"]
    actions = np.column_stack([outputs[name].reshape(len(propensities), -1) for name in names])
    found = {}
    for action in np.unique(actions, axis=0):
        taken = (actions == action).all(axis=1)
        found[tuple(action.tolist())] = chance = propensities[taken][0]
        np.testing.assert_allclose(propensities[taken], chance, rtol=1e-4)
        assert_as_often(taken, chance)
    assert 0.995 < sum(found.values()) < 1.0001
    return found


def assert_measures(propensities, region, size):
    """With true propensities, the inverses of those within a region average its size: a length, or a count."""
    weights = region / propensities
    error = weights.std() / len(weights) ** 0.5
    assert error < 0.1 * size and weights.mean() == pytest.approx(size, abs=5 * error + 1e-4 * size)


def assert_densities(values, propensities, low=-np.inf, high=np.inf):
    inside = (values > low) & (values < high)
    for first, last in itertools.pairwise(np.quantile(values[inside], [0.1, 0.3, 0.5, 0.7, 0.9])):
        assert_measures(propensities, (values > first) & (values < last), last - first)
    for at_bound in (values == low, values == high):
        if at_bound.any():
            np.testing.assert_allclose(propensities[at_bound], propensities[at_bound][0], rtol=1e-3)
            assert_as_often(at_bound, propensities[at_bound][0])


def epsilon(value):
    return {"exploration": rl.EpsilonGreedy(value), "action_mask": True}


QUOTA = {"quantiles": 4, "options": 4, "termination_probability": 0.4, "option_epsilon": 0.6}
CHOICES = {
    "PPO": ("PPO", {"action_mask": True}, {}),
    "IQL": ("IQL", {"action_mask": True}, {}),
    "DQN": ("DQN", epsilon(0.2), {}),
    "greedy DQN": ("DQN", epsilon(0.0), {}),
    "noisy DQN": ("DQN", epsilon(0.0) | {"noisy": True}, {}),
    "QUOTA at the start": ("QUOTA", epsilon(0.1) | QUOTA, {"state": np.float32([0, 0])}),
    "noisy QUOTA in an option": ("QUOTA", epsilon(0.0) | QUOTA | {"noisy": True}, {"state": np.float32([2, 5])}),
}


@pytest.mark.parametrize("case", CHOICES)
def test_choices_with_and_without_a_floor(case):
    name, arguments, state = CHOICES[case]
    agent = opinionated(name, Discrete(5, start=1), **arguments)
    plain, floored = (chances(sampled(agent, ROW | MASK | state, floor)) for floor in (None, 0.15))
    assert (len(plain) == 1) == (case == "greedy DQN")
    assert min(plain.values()) < 0.15 or len(plain) < 4
    assert floored.keys() == {(1,), (3,), (4,), (5,)} and min(floored.values()) >= 0.15


def test_a_floor_takes_only_what_it_needs():
    agent = opinionated("DQN", Discrete(5), **epsilon(0.2))
    for floor, least in [(0.04, 0.05), (0.1, 0.1)]:
        found = sorted(chances(sampled(agent, ROW | MASK, floor)).values())
        np.testing.assert_allclose(found, [least, least, least, 1 - 3 * least], rtol=1e-4)


def test_each_part_of_an_action_has_the_floor():
    agent = opinionated("PPO", Dict(bits=MultiBinary(1), dice=MultiDiscrete([2, 3])), spread=4.0)
    assert len(chances(sampled(agent), ["action_bits", "action_dice"])) < 12
    found = pd.Series(chances(sampled(agent, floor=0.2), ["action_bits", "action_dice"]))
    assert len(found) == 12 and all(found.groupby(level=part).sum().min() >= 0.2 for part in range(3))


@pytest.mark.parametrize("arguments", [{}, {"noisy": True}])
def test_candidates_beyond_what_a_floor_allows_are_picked_uniformly(arguments):
    agent = picker("DQN", exploration=rl.EpsilonGreedy(0.0), **arguments)
    found = chances(sampled(agent, ITEMS, 0.1))
    assert len(found) == 4 and min(found.values()) == pytest.approx(0.1, rel=1e-4)
    np.testing.assert_allclose(list(chances(sampled(agent, ITEMS, 0.3)).values()), 0.25, rtol=1e-5)
    with pytest.warns(UserWarning, match="at most 3 candidates, and a list may have 6"):
        agent.online(min_probability=0.3).close()


def decided(bandit, scale=1.0):
    policy = bandit.policy
    policy.mean.assign(np.random.default_rng(0).normal(size=policy.mean.shape))
    policy.sharpness.assign(10.0)
    policy.scale.assign(scale)
    return bandit


def test_the_arms_of_a_bandit_with_and_without_a_floor():
    agent = decided(opinionated("Bandit", Discrete(5), action_mask=True))
    plain, floored = (chances(sampled(agent, ROW | MASK, floor)) for floor in (None, 0.15))
    assert min(plain.values()) < 0.1 and len(floored) == 4 and min(floored.values()) == pytest.approx(0.15, rel=1e-4)


@pytest.mark.parametrize("name", ["PPO", "Bandit"])
def test_a_slate_has_the_floor_at_each_pick(name):
    agent = picker(name, picks=2, spread=2.0) if name == "PPO" else decided(picker(name, picks=2), 1e-30)
    plain = chances(sampled(agent, ITEMS))
    assert len(plain) < 12 or min(plain.values()) < 0.15**2
    found = pd.Series(chances(sampled(agent, ITEMS, 0.15)))
    firsts = found.groupby(level=0).transform("sum")
    assert set(found.index) == set(itertools.permutations(range(4), 2))
    assert firsts.min() >= 0.15 and (found / firsts).min() >= 0.15


def test_a_propensity_too_small_for_float32_is_kept():
    agent = opinionated("PPO", MultiBinary(200), spread=0.0)
    np.testing.assert_allclose(np.log2(sampled(agent)["propensity"]), -200, atol=1)


BOXES = {"PPO": {}, "SAC": {}, "TD3": {"exploration_noise": 0.8}}


@pytest.mark.parametrize("name", BOXES)
@pytest.mark.parametrize(("low", "high"), [(100, 100.5), (-3, np.inf), (-np.inf, 2), (-np.inf, np.inf)])
def test_a_number_has_a_density_in_the_units_of_the_env_and_a_bound_a_probability(name, low, high):
    outputs = sampled(opinionated(name, Box(np.float32([low, 7]), np.float32([high, 7])), spread=0.4, **BOXES[name]))
    assert_densities(outputs["action"][:, 0], outputs["propensity"], low, high)


def test_a_saturated_squashing_gives_the_probability_of_the_bound():
    agent = opinionated("SAC", Box(0, 10, (1,)), spread=0.0)
    agent.policy.actor.layers[-1].bias.assign([5.0, 1.0])
    outputs = sampled(agent)
    assert 0.2 < np.mean(outputs["action"] == 10) < 0.5
    assert_densities(outputs["action"][:, 0], outputs["propensity"], 0, 10)


@pytest.mark.parametrize("name", BOXES)
def test_whole_numbers_have_probabilities(name):
    space = Box(np.array([-2, 0]), np.array([4, 1]), dtype=np.int32)
    assert len(chances(sampled(opinionated(name, space, spread=0.3, **BOXES[name])))) == 14


def guided(name, action_space, **arguments):
    agent = opinionated(name, action_space, spread=0.4, **arguments)
    agent.online(start_from=lambda _: action_space.sample()).close()
    guide = internals.learner_of(agent).guide
    guide.clone.linear.bias.assign(np.linspace(0.8, 0, guide.clone.codec.width))
    guide.freedom.assign(0.3)
    return agent


@pytest.mark.parametrize("name", BOXES)
def test_a_number_near_a_guide(name):
    outputs = sampled(guided(name, Box(0, 10, (1,)), **BOXES[name]))
    assert np.median(outputs["action"]) > 6
    assert_densities(outputs["action"][:, 0], outputs["propensity"], *((6, 10) if name == "TD3" else (0, 10)))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_choice_that_is_mostly_a_guides(name):
    agent = guided(name, Discrete(5), **({"exploration": rl.EpsilonGreedy(0.5)} if name == "DQN" else {}))
    plain, floored = (chances(sampled(agent, floor=floor)) for floor in (None, 0.1))
    assert plain[0,] > 0.7 and len(plain) == 5 and min(floored.values()) >= 0.1


def test_without_noise_a_number_is_certain():
    assert (sampled(opinionated("TD3", Box(0, 5, (2,)), exploration_noise=0))["propensity"] == 1).all()


def test_a_choice_with_a_number_has_the_product():
    outputs = sampled(opinionated("PPO", Dict(kind=Discrete(3), size=Box(0, 0.2, ())), spread=0.3))
    for kind in range(3):
        is_kind, size = outputs["action_kind"] == kind, outputs["action_size"]
        assert_measures(outputs["propensity"], is_kind & (size > 0.05) & (size < 0.15), 0.1)
        assert_measures(outputs["propensity"], is_kind & (size == 0), 1)


def with_two_modes(name, action_space, centres):
    """As after a log whose actions are near one of two `centres`."""
    agent = opinionated(name, action_space, spread=0.0, action_modes=2)
    modes = agent.policy.modes
    rows = [[0.0, *centre, *[-2.0] * agent.policy.codec.continuous_size] for centre in centres]
    modes.network.layers[-1].bias.assign(np.ravel(rows))
    modes.starts.assign(np.zeros(modes.starts.shape))
    modes.applies.assign(1)
    return agent


@pytest.mark.parametrize("name", ["IQL", "TD3", "CQL"])
def test_numbers_that_keep_to_a_log_stay_in_its_mode(name):
    agent = with_two_modes(name, Box(0, 10, (1,)), [[-0.6], [0.6]])
    outputs = sampled(agent)
    assert np.abs(outputs["action"] - agent.predict(ROW["observation"])).max() < 1.6
    assert np.abs(outputs["action"] - 5).min() > 1.4
    assert_densities(outputs["action"][:, 0], outputs["propensity"], 0, 10)


def test_choices_that_keep_to_a_log_go_together_unless_there_is_a_floor():
    agent = with_two_modes("IQL", Dict(a=Discrete(2), b=MultiBinary(1)), [[3, -3, -5], [-3, 3, 5]])
    assert chances(sampled(agent), ["action_a", "action_b"]).keys() == {(0, 0), (1, 1)}
    assert len(chances(sampled(agent, floor=0.1), ["action_a", "action_b"])) == 4


def test_an_export_has_the_floor_in_sample_alone_and_remembers_the_action_taken(tmp_path):
    arguments = {"memory": "gru", "memory_units": 2, "previous_action_reward": True, "noisy": True}
    agent = catalog.fitted("DQN", lambda: probes.AnySpaces(Dict(x=SEEN), Discrete(5)), 8, **arguments)
    agent.policy.epsilon.assign(0.0)
    weights, row = agent.get_weights(), {"observation_x": ROW["observation"], "reward": np.float32(0)}
    row["state"] = np.zeros(agent.policy.state_size, np.float32)
    path = Path(agent.export(tmp_path, min_probability=0.1))
    servable = Servable(path)
    outputs = servable.method("sample")(repeated(row, 4000))
    found = chances(outputs)
    assert len(found) == 5 and min(found.values()) >= 0.1
    np.testing.assert_array_equal(outputs["next_state"][:, -5:].argmax(axis=1), outputs["action"])
    greedy = servable.method("serving_default")(repeated(row, 50))
    assert "propensity" not in greedy and (greedy["action"] == agent.actor()({"x": ROW["observation"]})).all()
    np.testing.assert_equal(agent.get_weights(), weights)
    description = json.loads((path / "assets.extra/policy.json").read_text())
    assert description["min_probability"] == 0.1
    assert description["sample_outputs"] == {"propensity": {"dtype": "float64", "shape": [-1]}}


def test_a_policy_with_no_propensity_exports_and_a_later_version_may_add_it(tmp_path, monkeypatch):
    agent = opinionated("TD3", Box(0, 1, (1,)))
    with monkeypatch.context() as patch:
        patch.delattr(type(agent.policy), "sampling_distribution")
        assert "propensity" not in Servable(agent.export(tmp_path)).method("sample").outputs
    outputs = Servable(agent.export(tmp_path)).method("sample")(repeated(ROW))
    assert_densities(outputs["action"][:, 0], outputs["propensity"], 0, 1)


def test_a_table_may_have_columns_named_as_the_outputs(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"uncertainty": generator.random(40), "propensity": generator.choice(["a", "b"], 40)})
    frame["dose"], frame["paid"] = generator.choice([1.5, 2.5, 7.0], 40), generator.random(40)
    log = rl.Log.from_frame(frame, state="uncertainty", action=["propensity", "dose"], reward="paid")
    agent = rl.IQL(seed=0, hidden_units=(4,), batch_size=8, run_eagerly=True)
    agent.fit(log, 2, epochs=1, verbose=0)
    outputs = Servable(agent.export(tmp_path / "m")).method("sample")(repeated({"uncertainty": np.float32(0.5)}))
    outputs["propensity_2"] = outputs["propensity_2"] == b"a"
    assert len(chances(outputs, ["propensity_2", "dose"])) == 6
    with (
        rl.serving.Server(tmp_path / "m", port=0, grpc_port=0) as server,
        rl.serving.Client(server.url, "m", deterministic=False) as client,
    ):
        assert client({"uncertainty": 0.5}).keys() == {"propensity_2", "dose"}


@pytest.mark.parametrize(
    ("space", "floor", "message"),
    [
        (Dict(kind=Discrete(2), size=Box(0, 9, (), int)), 0.1, "a Box has none"),
        (MultiDiscrete([2, 5]), 0.21, "cannot hold for each of 5 choices"),
        (MultiBinary(3), 0.6, "cannot hold for each of 2 choices"),
        (Discrete(2), -0.1, "min_probability must"),
    ],
)
def test_a_floor_that_cannot_hold_is_refused(space, floor, message, tmp_path):
    agent = opinionated("PPO", space)
    for verb in (agent.online, functools.partial(agent.export, tmp_path)):
        with pytest.raises(ValueError, match=message):
            verb(min_probability=floor)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_a_greedy_format_refuses_a_floor(format, tmp_path):
    with pytest.raises(ValueError, match=f"{format} holds only the greedy policy"):
        opinionated("PPO", Discrete(2)).export(tmp_path, format, min_probability=0.1)


def logged(agent, count, min_probability=None, episode=None, **mask):
    with agent.online(min_probability=min_probability) as live:
        for _ in range(count):
            ticket = live.act(ROW["observation"], episode, **mask)[1]
            live.observe(ticket, 0.0, ROW["observation"], terminated=episode is None)
    log = live.to_log()
    return {"action": log.actions, "propensity": log.propensities}


@pytest.mark.parametrize(
    ("name", "arguments"), [("QUOTA", QUOTA | {"noisy": True}), ("DQN", {"correlated_noise": True})]
)
def test_online_choices_have_the_floor(name, arguments):
    agent = opinionated(name, Discrete(5), warmup_steps=0, **epsilon(0.0) | arguments)
    found = chances(logged(agent, 400, 0.1, **MASK))
    assert len(found) == 4 and 0.1 <= min(found.values()) < 0.2


@pytest.mark.parametrize(("action_space", "floor"), [(Discrete(3), 0.3), (Box(0, 0.1, (1,)), None)])
def test_the_learner_compares_with_the_behaviour(action_space, floor, monkeypatch):
    agent, rollouts = opinionated("PPO", action_space, rollout_steps=2), []
    internals.intercept_rollouts(monkeypatch, lambda policy, rollout, learn: rollouts.append(rollout))
    log = logged(agent, 16, floor)
    steps, seen = rl.fold_batch(rollouts[0].trajectory), np.ravel(rollouts[0].log_propensity)
    if floor:
        np.testing.assert_allclose(np.sort(np.exp(seen)), np.sort(log["propensity"]), rtol=1e-5)
        assert np.exp(seen).min() >= floor > agent.estimates(ROW["observation"])["probabilities"].min()
    else:  # Of the sample before it was scaled and clipped, as in the loss.
        own = agent.policy.distribution(agent.policy.features(steps.inputs), steps.inputs).log_prob(steps.action)
        np.testing.assert_allclose(seen, own, atol=1e-5)


@pytest.mark.parametrize(("name", "warmup_steps"), [("SAC", 0), ("TD3", 0), ("TD3", 10**6)])
def test_online_densities_are_given_the_drift_of_the_noise(name, warmup_steps):
    agent = opinionated(name, Box(0, 0.5, (1,)), spread=0.0, warmup_steps=warmup_steps, **BOXES[name])
    outputs = logged(agent, 2000, episode="one")
    values, propensities = outputs["action"][:, 0], outputs["propensity"]
    assert propensities.max() > 1
    # After a low action another is more likely than white noise would make it.
    after_low = np.flatnonzero(values[:-1] < 0.12) + 1
    assert_measures(propensities[after_low], (values[after_low] > 0.02) & (values[after_low] < 0.15), 0.13)


def test_logs_take_densities_for_real_numbers_alone_and_estimates_do_not_weight_by_them(tmp_path):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 9), "dose": np.linspace(0, 0.1, 9), "kind": [*"abc"] * 3, "p": 10.0})
    frame.assign(paid=1.0).to_csv(tmp_path / "log.csv")
    table = functools.partial(rl.Log.from_csv, tmp_path / "log.csv", state="x", reward="paid", propensity="p")
    arrays = functools.partial(rl.Log.from_arrays, frame[["x"]], rewards=frame.x, propensities=frame.p)
    for log in (table(action="dose"), table(action=["dose", "kind"]), arrays(frame[["dose"]])):
        assert (log.propensities == 10).all()
        with pytest.raises(ValueError, match="choices or whole numbers"):
            rl.estimate_value("random", log, method="ips")
    for read in (
        lambda: table(action="kind"),
        lambda: arrays(np.arange(9)),
        lambda: arrays(np.arange(9.0), action_space=Discrete(9)),
    ):
        with pytest.raises(ValueError, match="not a probability above 0 and at most 1"):
            read()
    with pytest.raises(ValueError, match="not a density above 0"):
        arrays(frame[["dose"]], propensities=frame.x)


def test_places_given_as_floats_do_not_make_propensities_densities():
    log = rl.Log.from_arrays(np.zeros((4, 3, 2)), np.float32([0, 1, 2, 0]), rewards=np.ones(4), propensities=[25] * 4)
    with pytest.raises(ValueError, match="propensities are probabilities"):
        rl.estimate_value("random", log, candidates=True)
